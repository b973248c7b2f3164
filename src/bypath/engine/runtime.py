"""The engine in terms of token ids: checked requests in, finished requests out.

It has no thread of its own to drive it. Whichever caller is waiting runs the next step, for everybody's requests.
"""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import psutil

from bypath.checkpoint.source import Source, find_folder, stop_ids
from bypath.engine.formats import FORMATS
from bypath.engine.request import Generation, Request, Scoring
from bypath.engine.runner import Runner
from bypath.engine.scheduler import Scheduler
from bypath.engine.sequence import slot_bytes
from bypath.engine.store import open_packed
from bypath.engine.workers import usable_cores
from bypath.errors import UsageError, check_choice, check_integer
from bypath.shape import threshold_for_share

_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


class Runtime:
    _stepping: bool

    def __init__(
        self,
        source: Source,
        weights: str = "int8",
        threads: int | None = None,
        context: int | None = None,
        cache_bytes: int | None = None,
        share: float | None = None,
        revision: str | None = None,
    ) -> None:
        check_choice("weights", weights, FORMATS)
        for name, value in (("threads", threads), ("context", context), ("cache_bytes", cache_bytes)):
            if value is not None:
                check_integer(name, value)
        self.folder = find_folder(source, revision)
        self.model = open_packed(self.folder, weights)
        header = self.model.header
        self.shape, self.stops = header.shape, frozenset(stop_ids(self.folder))
        self.context = context or header.context
        if self.context > header.context:
            raise UsageError(f"context {context:,} is past this model's limit of {header.context:,} tokens.")
        # More threads than cores could only take turns.
        self.threads = min(threads or usable_cores(), usable_cores())
        runner = Runner(self.model, self._thresholds(share), self.context, self.threads)
        self.scheduler = Scheduler(runner, cache_bytes or psutil.virtual_memory().available // 2)
        self.longest_request = min(self.context, self.scheduler.slots // self.shape.layers)  # that the budget can hold
        self._reset_turn()
        _runtimes.add(self)

    def generation(
        self, prompt: Iterable[int], most: int, sampler: Callable[[np.ndarray], int], stops: Collection[int] = ()
    ) -> Generation:
        check_integer("max_new_tokens", most)
        ids = self._checked("prompt", prompt)
        if len(ids) >= self.context:
            raise UsageError(
                f"The prompt has {len(ids):,} tokens, which fills the context of {self.context:,}. Shorten it."
            )
        request = Generation(ids, min(most, self.context - len(ids)), sampler, stops)
        self._check_budget(request)
        return request

    def scoring(self, context: Iterable[int], continuation: Iterable[int]) -> Scoring:
        request = Scoring(self._checked("context", context), self._checked("continuation", continuation))
        if request.longest > self.context:  # the last token is not fed
            raise UsageError(
                f"{request.longest + 1:,} tokens do not fit a context of {self.context:,}. Score fewer at once."
            )
        self._check_budget(request)
        return request

    def finish(self, requests: Sequence[Request]) -> None:
        with self.submitted(requests):
            for request in requests:
                self.run_until(lambda request=request: request.finish_reason)  # type: ignore[misc]

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        """Whatever is unfinished when the block ends is cancelled."""
        try:
            self.scheduler.waiting.extend(requests)
            yield
        finally:
            for request in requests:
                request.finish_reason = request.finish_reason or "cancelled"
            with self._lock:
                if not self._stepping:
                    self.scheduler.sweep()

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            mine = False
            try:
                with self._lock:
                    if self._stepping:
                        self._turn.wait(timeout=0.1)  # Ctrl-C may keep the stepping thread from notifying
                        continue
                    mine = self._stepping = True
                self.scheduler.step()
            except BaseException:  # Ctrl-C too: the other requests must not be left with half a step
                if mine:
                    self.scheduler.restart()
                raise
            finally:
                if mine:
                    self._stepping = False  # before any call, since Ctrl-C can land in one
                    with self._lock:
                        self._turn.notify_all()

    def usage(self, request: Request) -> dict[str, Any]:
        """What a finished request cost, beside its cost with every block and every expert."""
        fed, shape = len(request.prompt) + request.predicted - 1, self.shape
        return {
            "flops": shape.flops(fed, request.ran, request.predicted, request.prompt_ran),
            "dense_flops": shape.dense_flops(fed, request.predicted),
            "cache_bytes": sum(request.ran) * slot_bytes(self.model),
            "dense_cache_bytes": shape.layers * fed * slot_bytes(self.model),
        }

    def _checked(self, name: str, ids: Iterable[int]) -> list[int]:
        """Native code trusts these."""
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(listed, list | tuple | range):
            raise UsageError(f"The {name} must be text or a list of token ids, not {type(ids).__name__}.")
        if not listed:
            raise UsageError(f"The {name} is empty. Give at least one token.")
        if len(listed) > self.context:
            raise UsageError(
                f"The {name} has {len(listed):,} tokens, past the context of {self.context:,}. Shorten it."
            )
        for token in listed:
            if not isinstance(token, Integral) or not 0 <= int(token) < self.shape.vocab:
                raise UsageError(
                    f"The {name} holds {token!r}, outside the vocabulary's ids of 0 to {self.shape.vocab - 1}."
                )
        return [int(token) for token in listed]

    def _check_budget(self, request: Request) -> None:
        if (slots := request.longest * self.shape.layers) > self.scheduler.slots:
            needed = slots * slot_bytes(self.model)
            raise UsageError(
                f"This request may need {needed:,} bytes of cache. Ask for fewer tokens, or raise cache_bytes."
            )

    def _thresholds(self, share: float | None) -> list[float]:
        header = self.model.header
        if share is None:
            return header.thresholds
        if not any(self.shape.routed):
            raise UsageError("share sets the depth routers, and this model has none.")
        layers = zip(self.shape.routed, header.quantiles)
        return [
            threshold_for_share(np.array(points) if points else None, share) if routed else 0
            for routed, points in layers
        ]

    def _reset_turn(self) -> None:
        # Enter the lock, not the condition, whose Python wrapper Ctrl-C can leave with the lock held.
        self._lock = threading.RLock()
        self._turn, self._stepping = threading.Condition(self._lock), False

    def _after_fork(self) -> None:
        if self._stepping:
            self.scheduler.restart()
        self._reset_turn()
        self.scheduler.runner.forget_threads()


def _after_fork() -> None:
    for runtime in _runtimes:
        runtime._after_fork()


os.register_at_fork(after_in_child=_after_fork)
