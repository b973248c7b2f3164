"""Who runs the next step. The engine has no thread of its own: a caller that waits steps for everybody's requests."""

import os
import threading
import weakref
from collections.abc import Callable

from bypath.engine.scheduler import Scheduler

_all_turns: "weakref.WeakSet[Turns]" = weakref.WeakSet()


class Turns:
    _taken: bool

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._reset()
        _all_turns.add(self)

    def run_until(self, done: Callable[[], object], work: Callable[[], None] | None = None) -> None:
        """Do `work`, by default a step, whenever no other thread is using the scheduler."""
        while not done():
            mine = False
            try:
                with self._lock:
                    if self._taken:
                        self._freed.wait(timeout=0.1)  # Ctrl-C may keep the stepping thread from notifying
                        continue
                    mine = self._taken = True
                (work or self.scheduler.step)()
            except BaseException:  # Ctrl-C too: the other requests must not be left with half a step
                if mine:
                    self.scheduler.preempt_all()
                raise
            finally:
                if mine:
                    self._taken = False  # before any call, since Ctrl-C can land in one
                    with self._lock:
                        self._freed.notify_all()

    def sweep_if_idle(self) -> None:
        """A thread that is stepping will sweep by itself."""
        with self._lock:
            if not self._taken:
                self.scheduler.sweep()

    def after_fork(self) -> None:
        if self._taken:
            self.scheduler.preempt_all()
        self._reset()

    def _reset(self) -> None:
        # Callers enter the lock and not the condition, whose Python wrapper Ctrl-C can leave with the lock held.
        self._lock = threading.RLock()
        self._freed, self._taken = threading.Condition(self._lock), False


def _after_fork() -> None:
    for turns in _all_turns:
        turns.after_fork()


if hasattr(os, "register_at_fork"):  # not Windows
    os.register_at_fork(after_in_child=_after_fork)
