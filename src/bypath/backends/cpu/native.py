"""Memory that native code reads: arrays that are resident only once touched, and structs filled in by name."""

import ctypes
import math
import mmap
import sys
from collections.abc import Hashable
from contextlib import suppress
from types import FunctionType
from typing import Any, cast

import numpy as np

from bypath.backends.cpu.kernels.compiled import format_routines, job_address
from bypath.backends.cpu.kernels.memory import Struct
from bypath.backends.cpu.kernels.weights import WeightFormat
from bypath.backends.cpu.placement import Floats
from bypath.backends.cpu.sizes import round_up

# Without it, Linux refuses address space that is larger than its memory. Python names it only from 3.13 on.
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
MAP_FIXED = 0x10
_map = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_ssize_t] * 6)(("mmap", ctypes.CDLL(None)))


def lazy_memory(size: int, huge_pages: bool) -> mmap.mmap:
    memory = mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE | NO_RESERVE)
    _advise(memory, huge_pages)
    return memory


def lazy_zeros(shape: int | tuple[int, ...], dtype: Any = np.float32, huge_pages: bool = False) -> np.ndarray:
    """On pages of their own, and so aligned. Huge pages are faster to read, but make untouched room resident too."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    return np.frombuffer(lazy_memory(count * np.dtype(dtype).itemsize, huge_pages), dtype, count).reshape(shape)


def release(array: np.ndarray, start: int = 0, huge_pages: bool = False, end: int | None = None) -> None:
    """Give back the pages of an array from `lazy_zeros` that lie wholly between two bytes. They then hold zeros.

    New pages are mapped over them, since on macOS no advice frees memory at once.
    """
    end = array.nbytes if end is None else end - end % mmap.PAGESIZE
    if (start := round_up(start, mmap.PAGESIZE)) < end:
        address, access = array.ctypes.data + start, mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED | NO_RESERVE
        if _map(address, end - start, access, flags, -1, 0) != address:
            raise MemoryError("The system refused to map memory again.")
        base: Any = array
        while not isinstance(base, memoryview):
            base = base.base
        _advise(cast(mmap.mmap, base.obj), huge_pages)


def _advise(memory: mmap.mmap, huge_pages: bool) -> None:
    with suppress(AttributeError, OSError):  # not Linux, or a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)


class Structs:
    """Builds structs, and keeps alive all that they point to, since native code holds only addresses."""

    def __init__(self, weights_address: int) -> None:
        self._weights_address = weights_address
        self._kept: list[np.ndarray] = []
        self._formats: dict[WeightFormat, int] = {}
        self.shared: dict[Hashable, np.ndarray] = {}  # that several layers point to, under keys of their own

    def build(self, struct: Struct, *items: dict[str, Any]) -> np.ndarray:
        """An array with one struct for each dict of fields. A name that the struct lacks is an error."""
        array = np.zeros(len(items), struct.dtype)
        for index, fields in enumerate(items):
            for name, value in fields.items():
                array[name][index] = self._stored(struct.fields[name], value)
        self._kept.append(array)
        return array

    def _stored(self, kind: Any, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self._kept.append(value)
            return value.ctypes.data
        if isinstance(value, FunctionType):
            return job_address(value)
        if isinstance(value, Floats):
            return self._weights_address + value.offset
        if isinstance(value, WeightFormat):
            if value not in self._formats:
                numbers = {
                    "operand_block_bytes": value.operand_block_bytes,
                    "zero_point": value.zero_point,
                    "wide_sums": value.needs_wide_sums,
                    "rotated": value.is_rotated,
                }
                self._formats[value] = self._stored(kind, format_routines(value) | numbers)
            return self._formats[value]
        if isinstance(kind, Struct):
            items = value if isinstance(value, list) else [value]
            return self.build(kind, *(each if isinstance(each, dict) else each.fields() for each in items)).ctypes.data
        return value
