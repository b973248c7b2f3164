"""A thread that waits on the engine for callers that cannot, such as an event loop."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from bypath.engine.request import Request
from bypath.engine.runtime import Runtime
from bypath.engine.saved_prefixes import SavedPrefixes

PACE_SECONDS = 0.2  # callers who watch a stream notice a longer stall
IDLE_SECONDS = 20  # before the prefix cache is saved, so that an agent's quick turns are not each written
SHARED_BLOCK = 32  # tokens; were reuse exact, one caller could guess another's prompt a token at a time


class Background:
    def __init__(self, runtime: Runtime, saved: SavedPrefixes | None = None) -> None:
        self.runtime, self.scheduler, self._saved = runtime, runtime.scheduler, saved
        self._work, self._stopped = threading.Event(), False

    @contextmanager
    def running(self, between_steps: Callable[[], None]) -> Iterator[None]:
        """`between_steps` is called on the thread, whenever a request may have moved."""
        self.scheduler.pace, self.scheduler.prefix_cache.block = PACE_SECONDS, SHARED_BLOCK
        thread = threading.Thread(target=self._run, args=(between_steps,), name="bypath-engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopped = True
            self._work.set()
            thread.join()
            if self._saved:
                self.runtime.exclusively(self._saved.save)

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        """As `Runtime.submitted`, but the requests run by themselves."""
        with self.runtime.submitted(requests):
            self._work.set()
            yield

    def _run(self, between_steps: Callable[[], None]) -> None:
        def is_done() -> bool:
            is_idle = not self.scheduler.running and not self.scheduler.waiting
            between_steps()
            return self._stopped or is_idle

        while not self._stopped:  # tested after each clear, which may have swallowed the signal to stop
            if self._saved and not self._work.wait(IDLE_SECONDS):
                self.runtime.exclusively(partial(self._saved.save, self._work.is_set))
            self._work.wait()
            self._work.clear()
            try:
                self.runtime.run_until(is_done)
            except Exception as error:  # no single request is to blame, and nobody must wait for ever
                for request in self.scheduler.waiting.copy():
                    request.fail(error)
                between_steps()
