"""The cores and the memory that this process may use, which in a container are not the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroups 2 and 1: the limit, the usage, and the part of the usage that is only cached files.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),  # past it, the kernel throttles the process
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def usable_cores() -> int:
    """The least of the physical cores, those this process may run on, and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    limits.append(max(1, math.floor(quota / period)))
    return min(limits)


def free_memory() -> int:
    """In bytes. Cached files count as free, since the system gives them up."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroups("memory"):
        for limit, usage, cached in MEMORY_FILES:
            with suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                limits.append(left + sum(int(counts.get(name, 0)) for name in cached))
    return max(0, min(limits))


def resident_memory() -> int:
    """The bytes that this process holds."""
    return _process(os.getpid()).memory_info().rss


def in_units(size: float) -> str:
    return (
        f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB" if size >= 1e6 else f"{size / 1e3:,.0f} kB"
    )


_process = cache(psutil.Process)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, since each one's limits apply."""
    yield from (CGROUP, CGROUP / controller)
    with suppress(OSError):  # not Linux
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUP / (controller if controllers else "") / each for each in (own, *own.parents))
