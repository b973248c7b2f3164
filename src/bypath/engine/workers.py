"""The engine's own threads. Each spins in native code while steps keep coming, and then sleeps."""

import math
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The least of the physical cores, those this process may run on, and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2, and 1
        with suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                limits.append(max(1, math.floor(quota / period)))
    return min(limits)


class Workers:
    def __init__(self, count: int, assist: Callable[[int], None]) -> None:
        """`assist` gets a thread's number, from 1. It must keep alive the memory that it reads."""
        # Not events: Ctrl-C can leave one with its lock held. True wakes a thread, and False ends it.
        self._alarms = [SimpleQueue[bool]() for _ in range(count)]
        threads = [
            threading.Thread(target=_serve, args=(assist, number, alarm), name="bypath-worker", daemon=True)
            for number, alarm in enumerate(self._alarms, 1)
        ]
        for thread in threads:
            thread.start()
        weakref.finalize(self, _dismiss, threads, self._alarms, os.getpid())

    def wake(self) -> None:
        for alarm in self._alarms:
            if alarm.empty():
                alarm.put(True)


def _serve(assist: Callable[[int], None], number: int, alarm: SimpleQueue[bool]) -> None:
    while alarm.get():
        assist(number)


def _dismiss(threads: list[threading.Thread], alarms: list[SimpleQueue[bool]], owner: int) -> None:
    if os.getpid() != owner:  # threads do not survive a fork, but the locks that they held do
        return
    for thread, alarm in zip(threads, alarms):
        alarm.put(False)
        # The collector may call this from the worker itself. The wait keeps native code from outliving the interpreter.
        if thread is not threading.current_thread():
            thread.join(timeout=0.2)
