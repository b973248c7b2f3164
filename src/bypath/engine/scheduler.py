"""Continuous batching: requests join and leave between steps, within one budget for the KV cache.

The budget counts the bytes really in use, so a model that skips more admits more. If the running requests outgrow it,
the youngest is preempted: it loses its state, and is computed again later.

A server sets a `pace`, and its callers then share the time fairly. Steps stay short while anybody is decoding, a short
prompt overtakes a long one, and a caller whose tokens are slow to sample gets fewer of them.
"""

import math
import time
from collections import Counter, defaultdict, deque

import numpy as np

from bypath.engine.backend import Backend, Chunk
from bypath.engine.drafts import DraftCost
from bypath.engine.prefix_cache import PrefixCache
from bypath.engine.request import Request
from bypath.engine.snapshots import CACHED_SHARE

MOST_RUNNING = 64  # well below any backend's step, so that a step always has room for prefill
LEAST_PREFILL_TOKENS = 8
MOST_PACED_TOKENS = 4096  # in a step, since a request that arrives during it must wait for its end
OLDEST_FIRST_PERIOD = 4  # at every such step the oldest prompt goes first, so that short ones cannot starve it
CALLERS_SHARE = 0.25  # of the pace, that one caller may take in a step for its copying, and again for its sampling


Result = tuple[Request, np.ndarray, list[int]]  # with its rows of logits, and the draft that they check


class Scheduler:
    def __init__(self, backend: Backend, cached_prefixes: int = 0) -> None:
        self.backend, self.prefix_cache = backend, PrefixCache(backend, cached_prefixes)
        self._cost, self._token_bytes = backend.cache_cost, backend.cache_cost.per_token
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.pace: float | None = None  # the seconds that a step should stay within while requests are decoding
        self._paced_tokens, self._draft_cost = LEAST_PREFILL_TOKENS, DraftCost()
        self._steps = 0

    def step(self) -> None:
        """An error fails the requests that it touches, and the others go on."""
        self._steps += 1
        late = [request for request in self.running if request.undelivered]
        scheduled, started = self._schedule(), time.perf_counter()
        self._deliver_all(
            [(request, *request.undelivered) for request in late if request.undelivered] + self._run(scheduled)
        )
        self._adjust_pace([chunk for _, chunk in scheduled], time.perf_counter() - started)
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
        self._plan_snapshots()
        while len(self.running) > 1 and self._free_bytes() < 0:
            self._preempt()
        if self.waiting:
            self._admit()
            self._plan_snapshots()
        self.prefix_cache.trim(min(int(CACHED_SHARE * self.backend.cache_bytes), free := self._free_bytes()), free)
        self._copy_prefixes()
        scheduled, room, predictions = [], self._step_tokens, self.backend.step_predictions
        if self.pace and (decoding := sum(_pending(request) <= 1 for request in self.running)):
            room = min(room, decoding + self._paced_tokens)
        for request in self._in_turn():
            is_ready = not request.undelivered and not (request.state and request.state.copies)
            if is_ready and (chunk := _next_chunk(request, room, predictions)).ids:
                scheduled.append((request, chunk))
                room, predictions = room - len(chunk.ids), predictions - chunk.predictions
        return scheduled

    def _plan_snapshots(self) -> None:
        """They get what memory the running requests leave, and give it back before anyone is preempted."""
        if not self.prefix_cache.most_entries or not self._cost.snapshot_bytes:
            return
        planner, free = self.prefix_cache.snapshots, self._free_bytes()
        share = max(int(CACHED_SHARE * self.backend.cache_bytes), self._cost.snapshot_bytes)
        for least in (self._cost.snapshot_bytes, 0):  # every request keeps one, for as long as that is possible
            for request in reversed(self.running):
                if request.state and (planner.is_due(request) or (request.state.snapshots and free < 0)):
                    before = self._snapshot_bytes(request)
                    planner.plan(request, min(share, max(before + free, least)))
                    free += before - self._snapshot_bytes(request)

    def _snapshot_bytes(self, request: Request) -> int:
        return self._cost.of_snapshots(request.state.snapshots, len(request.tokens)) if request.state else 0

    def _copy_prefixes(self) -> None:
        """A long prefix takes seconds to copy into new memory."""
        spent = defaultdict[object, float](float)
        for request in self.running:
            while request.state and request.state.copies and spent[request.caller] <= self._callers_seconds:
                started = time.perf_counter()
                request.state.copies[0]()
                request.state.copies.popleft()
                spent[request.caller] += time.perf_counter() - started

    @property
    def _step_tokens(self) -> int:
        return min(self.backend.step_tokens, MOST_PACED_TOKENS) if self.pace else self.backend.step_tokens

    @property
    def _callers_seconds(self) -> float:
        return CALLERS_SHARE * self.pace if self.pace else math.inf

    def _in_turn(self) -> list[Request]:
        """Decoding goes first, so that a long prefill slows it but never stops it."""
        backlog = self._backlog() if self.pace and self._steps % OLDEST_FIRST_PERIOD else Counter()
        return sorted(self.running, key=lambda request: _pending(request) > 1 and 1 + backlog[request.caller])

    def _backlog(self) -> Counter[object]:
        """For each caller, the tokens of its running prompts that have yet to be read."""
        backlog = Counter[object]()
        for request in self.running:
            backlog[request.caller] += _pending(request) * (_pending(request) > 1)
        return backlog

    def _admit(self) -> None:
        # A request's snapshots make way for another request, but for its last one.
        spare = (max(0, self._snapshot_bytes(request) - self._cost.snapshot_bytes) for request in self.running)
        free = self._free_bytes() + sum(spare)
        # A prompt that this step cannot start would only hold memory.
        room = self._step_tokens - sum(map(_pending, self.running))
        # A cached prefix takes none of that room, but finding it takes time.
        deadline = time.perf_counter() + self._callers_seconds
        while len(self.running) < MOST_RUNNING and (request := self._next_waiting(has_room=room > 0)):
            if not request.finish_reason:
                if self.running and (self._bytes_needed(request) > free or not self._has_slot_for(request)):
                    break
                self.running.append(request)
                self._start(request)
                free, room = free - self._bytes_needed(request), room - _pending(request)
            self.waiting.remove(request)
            if time.perf_counter() > deadline:
                break
        self._release_finished()

    def _has_slot_for(self, request: Request) -> bool:
        adapters = {each.expert.adapter for each in (*self.running, request)} - {None}
        return len(adapters) <= self.backend.adapter_slots

    def _next_waiting(self, has_room: bool) -> Request | None:
        """With a pace, a caller takes at most half of the places, and need not wait for another's prompt."""
        if not self.pace:
            return self.waiting[0] if self.waiting and has_room else None
        places, backlog = Counter(request.caller for request in self.running), self._backlog()
        for request in sorted(self.waiting.copy(), key=lambda request: places[request.caller] > 0):
            may_overtake = not backlog[request.caller] and not self._is_being_read(request)
            if places[request.caller] < MOST_RUNNING // 2 and (has_room or may_overtake):
                return request
        return None

    def _is_being_read(self, request: Request) -> bool:
        """Whether a running request is about to put more than a step of this prompt into the prefix cache."""
        for other in self.running if self.prefix_cache.most_entries else ():
            end = len(other.tokens) - _pending(other) + self._step_tokens
            is_long = end < min(len(request.prompt), len(other.prompt))
            if is_long and other.scope == request.scope and other.prompt[:end] == request.prompt[:end]:
                return True
        return False

    def _run(self, scheduled: list[tuple[Request, Chunk]]) -> list[Result]:
        if not scheduled:
            return []
        is_decoding = all(request.predicted and _pending(request) == 1 for request, _ in scheduled)
        drafts = self._drafts(scheduled) if is_decoding else [[] for _ in scheduled]
        chunks = [
            Chunk(each.state, each.ids + draft, each.predictions + len(draft))
            for (_, each), draft in zip(scheduled, drafts)
        ]
        started, results = time.perf_counter(), []
        try:
            logits = self.backend.step(chunks)
        except Exception as error:
            for request, _ in scheduled:
                self._drop_state(request)  # it is half written, and a cancelled request's would be cached
                request.fail(error)
            return []
        if is_decoding:
            self._draft_cost.observe(len(chunks), sum(map(len, drafts)), time.perf_counter() - started)
        for (request, _), chunk, draft in zip(scheduled, chunks, drafts):
            if chunk.predictions:
                results.append((request, logits[: chunk.predictions], draft))
                logits = logits[chunk.predictions :]
        return results

    def _deliver_all(self, results: list[Result]) -> None:
        """Once a caller has used up its time, its other requests keep their logits for a later step."""
        allowed, spent = self._callers_seconds, defaultdict[object, float](float)
        for request, logits, draft in results:
            if spent[request.caller] > allowed:
                request.undelivered = request.undelivered or (logits.copy(), draft)
                continue
            started, request.undelivered = time.perf_counter(), None
            if draft:
                self._verify(request, draft, logits, deadline=started + allowed)
            else:
                self._deliver(request, logits)
            spent[request.caller] += time.perf_counter() - started

    def _start(self, request: Request) -> None:
        try:
            request.state = self.backend.allocate(request.prompt, request.longest, request.stickiness, request.expert)
            request.planned_intervals = None
            request.cached_tokens = self.prefix_cache.fill(request, self.running)
        except Exception as error:
            request.fail(error)

    def _drafts(self, scheduled: list[tuple[Request, Chunk]]) -> list[list[int]]:
        """They get only the room that the step and the KV cache have to spare."""
        room = min(self.backend.step_tokens, self.backend.step_predictions) - len(scheduled)
        room = min(room, (self._free_bytes() - self.prefix_cache.nbytes) // self._token_bytes)
        cost, drafts = self._draft_cost.of(len(scheduled)), []
        for request, _ in scheduled:
            most, drafter = min(room, request.longest - len(request.tokens)), request.drafter
            drafts.append(drafter.propose(request.tokens, most, cost) if drafter and not request.wants_routes else [])
            room -= len(drafts[-1])
        return drafts

    def _verify(self, request: Request, draft: list[int], logits: np.ndarray, deadline: float) -> None:
        """A row of logits counts only if the tokens before it are those that the request really took."""
        self._deliver(request, logits[:1])
        for row, guess in enumerate(draft, 1):
            if request.finish_reason or request.tokens[-1] != guess or time.perf_counter() > deadline:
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
                if request.error or request.state.copies:
                    self._drop_state(request)
                else:
                    state, request.state, request.undelivered = request.state, None, None
                    self.prefix_cache.add(request, state)
        self.running = [request for request in self.running if request.state]

    def _preempt(self) -> None:
        request = self.running[-1]
        if request not in self.waiting:
            self.waiting.appendleft(request)
        self._drop_state(request)
        self.running.pop()

    def _drop_state(self, request: Request) -> None:
        state, request.state, request.undelivered = request.state, None, None
        if state:
            self.backend.free(state)

    def _adjust_pace(self, chunks: list[Chunk], seconds: float) -> None:
        if self.pace and (tokens := sum(len(chunk.ids) for chunk in chunks if len(chunk.ids) > 1)):
            fitting = min(int(tokens * self.pace / seconds), 2 * self._paced_tokens, self.backend.step_tokens)
            self._paced_tokens = max(LEAST_PREFILL_TOKENS, fitting)

    def _free_bytes(self) -> int:
        return self.backend.cache_bytes - sum(map(self._bytes_needed, self.running))

    def _bytes_needed(self, request: Request) -> int:
        """Those that it holds, and the most that its known tokens can add."""
        if not (state := request.state):
            return self._cost.most(len(request.tokens))
        if not self._cost.snapshot_bytes:  # the same, and quicker
            return state.nbytes + _pending(request) * self._token_bytes
        now, then = (
            self._cost.most(tokens) + self._cost.of_snapshots(state.snapshots, tokens)
            for tokens in (state.computed, state.computed + _pending(request))
        )
        return state.nbytes + then - now


def _pending(request: Request) -> int:
    """How many of its tokens have yet to run."""
    return max(0, len(request.tokens) - (request.state.computed if request.state else 0))


def _next_chunk(request: Request, most_tokens: int, most_predictions: int) -> Chunk:
    assert request.state is not None
    start = request.state.computed
    first_predicting = len(request.prompt) - 1 + request.predicted
    end = min(start + most_tokens, first_predicting + most_predictions, len(request.tokens))
    return Chunk(request.state, request.tokens[start:end], max(0, end - first_predicting))
