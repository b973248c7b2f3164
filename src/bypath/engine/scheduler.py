"""Continuous batching: requests join and leave between steps, within one budget for the KV cache.

The budget counts the slots really in use, so a model that skips more admits more. If the running requests outgrow it,
the youngest is preempted: it loses its state, and is computed again later.
"""

import math
import time
from collections import deque

import numpy as np

from bypath.engine.backend import Backend, Chunk
from bypath.engine.drafts import DraftCost
from bypath.engine.prefix_cache import PrefixCache
from bypath.engine.request import Request

MOST_RUNNING = 64  # well below any backend's step, so that a step always has room for prefill
LEAST_PREFILL_TOKENS = 8


class Scheduler:
    def __init__(self, backend: Backend, cached_prefixes: int = 0) -> None:
        self.backend, self.prefix_cache = backend, PrefixCache(backend, cached_prefixes)
        self.slots = backend.cache_bytes // backend.slot_bytes
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.pace: float | None = None  # the seconds that a step should stay within while requests are decoding
        self._paced_tokens, self._draft_cost = LEAST_PREFILL_TOKENS, DraftCost()

    def step(self) -> None:
        """An error fails the requests that it touches, and the others go on."""
        scheduled = self._schedule()
        if not scheduled:
            return
        is_decoding = all(request.predicted and _pending(request) == 1 for request, _ in scheduled)
        drafts = self._drafts(scheduled) if is_decoding else [[] for _ in scheduled]
        chunks = [
            Chunk(each.state, each.ids + draft, each.predictions + len(draft))
            for (_, each), draft in zip(scheduled, drafts)
        ]
        started = time.perf_counter()
        try:
            logits = self.backend.step(chunks)
        except Exception as error:
            for request, _ in scheduled:
                self._drop_state(request)  # it is half written, and a cancelled request's would be cached
                request.fail(error)
        else:
            if is_decoding:
                self._draft_cost.observe(len(chunks), sum(map(len, drafts)), time.perf_counter() - started)
            else:
                self._adjust_pace(chunks, time.perf_counter() - started)
            for (request, _), chunk, draft in zip(scheduled, chunks, drafts):
                rows, logits = logits[: chunk.predictions], logits[chunk.predictions :]
                if draft:
                    self._verify(request, draft, rows)
                elif len(rows):
                    self._deliver(request, rows)
        self._release_finished()

    def preempt_all(self) -> None:
        """For a step that was interrupted, and so may have left any state half written."""
        while self.running:
            self._preempt()

    def sweep(self) -> None:
        """Free what finished and cancelled requests hold."""
        self._release_finished()
        for request in self.waiting.copy():  # other threads may add to it meanwhile
            if request.finish_reason:
                self.waiting.remove(request)

    def _schedule(self) -> list[tuple[Request, Chunk]]:
        self.sweep()
        while len(self.running) > 1 and self._free_slots() < 0:
            self._preempt()
        if self.waiting:
            self._admit()
        self.prefix_cache.trim(min(self.slots // 4, self._free_slots()))
        scheduled, room, predictions = [], self.backend.step_tokens, self.backend.step_predictions
        if self.pace and (decoding := sum(_pending(request) == 1 for request in self.running)):
            room = min(room, decoding + self._paced_tokens)
        # Decoding goes first, so that a long prefill slows it but never stops it.
        for request in sorted(self.running, key=lambda request: _pending(request) > 1):
            if (chunk := _next_chunk(request, room, predictions)).ids:
                scheduled.append((request, chunk))
                room, predictions = room - len(chunk.ids), predictions - chunk.predictions
        return scheduled

    def _admit(self) -> None:
        free = self._free_slots()
        # A prompt that this step cannot start would only hold memory.
        room = self.backend.step_tokens - sum(map(_pending, self.running))
        # A cached prefix takes none of that room, but copying it takes time.
        deadline = time.perf_counter() + (self.pace / 4 if self.pace else math.inf)
        while self.waiting and len(self.running) < MOST_RUNNING and room > 0:
            request = self.waiting[0]
            if not request.finish_reason:
                if self.running and self._slots_needed(request) > free:
                    break
                self.running.append(request)
                self._start(request)
                free, room = free - self._slots_needed(request), room - _pending(request)
            self.waiting.popleft()
            if time.perf_counter() > deadline:
                break
        self._release_finished()

    def _start(self, request: Request) -> None:
        try:
            request.state = self.backend.allocate(request.prompt, request.longest, request.stickiness)
            # The prompt's last token always runs, for its logits.
            request.cached_tokens = self.prefix_cache.fill(request.state, request.prompt[:-1], self.running)
        except Exception as error:
            request.fail(error)

    def _drafts(self, scheduled: list[tuple[Request, Chunk]]) -> list[list[int]]:
        """They get only the room that the step and the KV cache have to spare."""
        room = min(self.backend.step_tokens, self.backend.step_predictions) - len(scheduled)
        room = min(room, (self._free_slots() - self.prefix_cache.slots) // len(self.backend.spec.layers))
        cost, drafts = self._draft_cost.of(len(scheduled)), []
        for request, _ in scheduled:
            most, drafter = min(room, request.longest - len(request.tokens)), request.drafter
            drafts.append(drafter.propose(request.tokens, most, cost) if drafter and not request.wants_routes else [])
            room -= len(drafts[-1])
        return drafts

    def _verify(self, request: Request, draft: list[int], logits: np.ndarray) -> None:
        """A row of logits counts only if the tokens before it are those that the request really took."""
        self._deliver(request, logits[:1])
        for row, guess in enumerate(draft, 1):
            if request.finish_reason or request.tokens[-1] != guess:
                return self._forget_rejected(request)
            request.accepted_draft_tokens += 1
            self._deliver(request, logits[row : row + 1])

    def _forget_rejected(self, request: Request) -> None:
        assert request.state is not None
        if request.state.computed > (tokens := len(request.prompt) + request.predicted - 1):
            self.backend.truncate(request.state, tokens)

    def _deliver(self, request: Request, logits: np.ndarray) -> None:
        if not request.predicted:
            request.first_at = time.perf_counter()
        try:
            if reason := request.take(logits):
                self._forget_rejected(request)
                request.usage = self.backend.stats(request.state)
                request.routes = self.backend.routes(request.state) if request.wants_routes else None
                request.finished_at = time.perf_counter()
                request.finish_reason = reason
        except Exception as error:
            request.fail(error)

    def _release_finished(self) -> None:
        for request in self.running:
            if request.finish_reason and request.state:
                if request.error:
                    self._drop_state(request)
                else:
                    state, request.state = request.state, None
                    self.prefix_cache.add(request, state)
        self.running = [request for request in self.running if request.state]

    def _preempt(self) -> None:
        request = self.running[-1]
        if request not in self.waiting:
            self.waiting.appendleft(request)
        self._drop_state(request)
        self.running.pop()

    def _drop_state(self, request: Request) -> None:
        state, request.state = request.state, None
        if state:
            self.backend.free(state)

    def _adjust_pace(self, chunks: list[Chunk], seconds: float) -> None:
        if self.pace and (tokens := sum(len(chunk.ids) for chunk in chunks if len(chunk.ids) > 1)):
            fitting = min(int(tokens * self.pace / seconds), 2 * self._paced_tokens, self.backend.step_tokens)
            self._paced_tokens = max(LEAST_PREFILL_TOKENS, fitting)

    def _free_slots(self) -> int:
        return self.slots - sum(map(self._slots_needed, self.running))

    def _slots_needed(self, request: Request) -> int:
        """Those that it holds, and the most that its known tokens can add."""
        held = sum(request.state.kv_lengths.tolist()) if request.state else 0
        return held + _pending(request) * len(self.backend.spec.layers)


def _pending(request: Request) -> int:
    """How many of its tokens have yet to run."""
    return len(request.tokens) - (request.state.computed if request.state else 0)


def _next_chunk(request: Request, most_tokens: int, most_predictions: int) -> Chunk:
    assert request.state is not None
    start, boundary = request.state.computed, request.state.boundary
    first_predicting = len(request.prompt) - 1 + request.predicted
    end = min(start + most_tokens, first_predicting + most_predictions, len(request.tokens))
    if boundary and start < boundary:
        end = min(end, boundary)
    return Chunk(request.state, request.tokens[start:end], max(0, end - first_predicting))
