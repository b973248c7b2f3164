"""Continuous batching: requests join and leave between steps, within one budget of cache bytes.

The budget counts the slots really in use, so a model that skips more admits more. If the running requests outgrow it,
the youngest loses its cache and runs again later.
"""

import math
import time
from collections import deque

import numpy as np

from bypath.engine.recent import Kept, Recent
from bypath.engine.request import Request
from bypath.engine.runner import STEP_TOKENS, Chunk, Runner
from bypath.engine.sequence import Sequence, slot_bytes

MOST_RUNNING = STEP_TOKENS // 2  # so that a step always has room for prompts
LEAST_PROMPT_TOKENS = 8


class Scheduler:
    def __init__(self, runner: Runner, cache_bytes: int) -> None:
        self.runner, self.model = runner, runner.model
        self.slots = cache_bytes // slot_bytes(self.model)
        self.layers = self.model.header.shape.layers
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.in_hand: Request | None = None  # the one to blame, if a step raises
        self.recent = Recent(0)
        self.pace: float | None = None  # the seconds that a step should stay within while others are decoding
        self._paced_tokens = LEAST_PROMPT_TOKENS

    def step(self) -> None:
        scheduled = self._schedule()
        if scheduled:
            chunks, started = [chunk for _, chunk in scheduled], time.perf_counter()
            logits = self.runner.run(chunks)
            self._adjust_pace(chunks, time.perf_counter() - started)
            self._record(scheduled, logits)

    def restart(self) -> None:
        """Drop every cache, after a step that was cut short."""
        self.in_hand = None
        while self.running:
            self._evict()

    def sweep(self) -> None:
        """Free what finished and cancelled requests hold."""
        for request in self.running:
            if request.finish_reason:
                self._release(request)
        self.running = [request for request in self.running if request.sequence]
        for request in self.waiting.copy():  # other threads may add to it meanwhile
            if request.finish_reason:
                self.waiting.remove(request)

    def _schedule(self) -> list[tuple[Request, Chunk]]:
        self.sweep()
        while len(self.running) > 1 and sum(map(self._claim, self.running)) > self.slots:
            self._evict()
        if self.waiting:
            self._admit()
        self.recent.trim(min(self.slots // 4, self.slots - sum(map(self._claim, self.running))))
        scheduled, room = [], STEP_TOKENS
        if self.pace and (decoding := sum(self._unfed(request) == 1 for request in self.running)):
            room = min(room, decoding + self._paced_tokens)
        # Those that are decoding go first, so that a long prompt slows them but never stops them.
        for request in sorted(self.running, key=lambda request: self._unfed(request) > 1):
            assert request.sequence is not None
            start, pause = request.sequence.fed, request.sequence.pause
            end = min(start + room, pause) if pause and start < pause else start + room
            if ids := request.tokens[start:end]:
                wanted = start + len(ids) - (len(request.prompt) - 1 + request.predicted)
                scheduled.append((request, Chunk(request.sequence, ids, max(0, wanted))))
                room -= len(ids)
        return scheduled

    def _record(self, scheduled: list[tuple[Request, Chunk]], logits: np.ndarray) -> None:
        row = 0
        for request, (sequence, _, predictions) in scheduled:
            if predictions:
                self.in_hand = request
                if not request.predicted:
                    request.first_at = time.perf_counter()
                if reason := request.take(logits[row : row + predictions]):
                    request.ran, request.experts = sequence.lengths.tolist(), sequence.experts.tolist()
                    request.prompt_ran = sequence.prompt_ran or (request.ran if sequence.pause else [])
                    request.finished_at = time.perf_counter()
                    self._release(request)
                    request.finish_reason = reason
                row += predictions
        self.in_hand = None

    def _admit(self) -> None:
        free = self.slots - sum(map(self._claim, self.running))
        # A prompt that this step cannot start would only hold memory.
        room = STEP_TOKENS - sum(map(self._unfed, self.running))
        # A borrowed cache takes little of that room, but copying it takes time.
        deadline = time.perf_counter() + (self.pace / 4 if self.pace else math.inf)
        while self.waiting and len(self.running) < MOST_RUNNING and room > 0:
            request = self.waiting[0]
            if not request.finish_reason:
                if self.running and self._claim(request) > free:
                    break
                self.in_hand = request
                request.sequence = Sequence(self.model, request.prompt, request.longest)
                if self.recent.most:
                    self._reuse(request, request.sequence)
                free, room = free - self._claim(request), room - self._unfed(request)
                self.running.append(request)
            self.waiting.popleft()
            if time.perf_counter() > deadline:
                break
        self.in_hand = None
        if self.running:
            plans = [request.sequence.experts.tolist() for request in self.running if request.sequence]
            self.model.keep_experts({expert for plan in plans for expert in plan})

    def _reuse(self, request: Request, sequence: Sequence) -> None:
        """The prompt's last token always runs, for its logits."""
        running = [Kept(each.prompt, each.tokens, each.sequence) for each in self.running if each.sequence]
        if found := self.recent.best(request.prompt[:-1], sequence, running):
            request.reused, lender = found
            sequence.borrow(lender, request.reused, self.model, self.runner.thresholds)

    def _release(self, request: Request) -> None:
        if request.sequence:
            self.recent.add(Kept(request.prompt, request.tokens, request.sequence))
        request.sequence = None

    def _adjust_pace(self, chunks: list[Chunk], seconds: float) -> None:
        if self.pace and (tokens := sum(len(chunk.ids) for chunk in chunks if len(chunk.ids) > 1)):
            fitting = int(tokens * self.pace / seconds)
            self._paced_tokens = max(LEAST_PROMPT_TOKENS, min(fitting, 2 * self._paced_tokens, STEP_TOKENS))

    def _evict(self) -> None:
        request = self.running.pop()
        request.sequence = None
        if request not in self.waiting:
            self.waiting.appendleft(request)

    def _unfed(self, request: Request) -> int:
        return len(request.tokens) - (request.sequence.fed if request.sequence else 0)

    def _claim(self, request: Request) -> int:
        """The slots it holds, and the most that its known tokens can add."""
        held = sum(request.sequence.lengths.tolist()) if request.sequence else 0
        return held + self._unfed(request) * self.layers
