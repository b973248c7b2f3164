"""The expert cache's memory and its reader threads. kernels/expert_cache.py decides what is in it.

Experts differ in size between layers, so there is a pool of slots for each size. A pool reserves address space for all
its experts, and may use more or fewer slots from step to step.
"""

import ctypes
import os
import threading
import time
import weakref
from collections import Counter
from typing import Any

import numpy as np

from bypath.backends.cpu.kernels import expert_cache, reader, structs
from bypath.backends.cpu.kernels.compiled import native_function
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.native import Structs, lazy_zeros, release
from bypath.backends.cpu.packed import PackedModel
from bypath.backends.cpu.placement import Bank
from bypath.backends.cpu.sizes import DISK_BLOCK, round_up

READERS = 4  # a disk is fastest with several reads under way
STAGING_BYTES = 2**21  # for each reader. It is one huge page, since a disk fills scattered pages far more slowly
NAP_SECONDS = 1e-4
WHOLE_DECAY = 0.9  # with each pass, of the uses of experts that are whole models
PREAD = ctypes.CDLL(None).pread


def native_functions(layout: Layout) -> list[Any]:
    return [reader.serve_reads, expert_cache.want_only] if layout.banks else []


def least_bytes(layout: Layout) -> int:
    """For one slot in each pool."""
    return sum({bank.size for bank in layout.banks})


class ExpertCache:
    def __init__(self, model: PackedModel, most_bytes: int) -> None:
        self._model, layout, self._structs = model, model.layout, Structs(model.address)
        # A budget that cannot give each size a slot has one pool, of the largest.
        sizes = [bank.size if most_bytes >= least_bytes(layout) else layout.expert_bytes for bank in layout.banks]
        self._counts = Counter(np.repeat(sizes, [bank.experts for bank in layout.banks]).tolist())
        self._memory = [lazy_zeros((count, size), np.uint8, huge_pages=True) for size, count in self._counts.items()]
        self._pools = self._structs.build(structs.Pool, *({} for _ in self._memory))
        self._pools["first"] = np.cumsum([0, *self._counts.values()])[:-1]

        count = layout.expert_count
        self._counters = np.zeros((count, 2), np.int64)  # each slot's unclaimed and unfinished reads
        self._slots = np.zeros(count, structs.Slot.dtype)
        self._slot_bytes = np.fromiter(self._counts.elements(), np.int64)
        self._slots["expert"], self._slots["address"] = -1, [row.ctypes.data for pool in self._memory for row in pool]
        self._slots["unclaimed"] = self._counters.ctypes.data + 16 * np.arange(count)
        self._slots["unfinished"] = self._slots["unclaimed"] + 8
        self.addresses, self._slot_of = np.zeros(count, np.int64), np.full(count, -1, np.int64)
        self.use = np.zeros(count, structs.ExpertUse.dtype)
        self._loads = np.zeros(2 * count, structs.Load.dtype)  # a step reads an expert once, and may have guessed it
        self._bank_of = np.repeat(np.arange(len(layout.banks)), [bank.experts for bank in layout.banks])
        self._is_closed, self._staging_bytes = np.zeros(1, np.int64), STAGING_BYTES
        fields = {
            **{name: np.zeros(count + 1, np.int64) for name in ("wanted", "askers", "guesses", "guessers", "queue")},
            **{"addresses": self.addresses, "slot_of": self._slot_of, "slots": self._slots, "use": self.use},
            **{"banks": [*map(self._bank_fields, layout.banks, sizes)], "bank_of": self._bank_of},
            **{"loads": self._loads, "layers": len(layout.layers), "failed_expert": -1},
            **{"shared_length": np.zeros(1, np.int64), "is_closed": self._is_closed, "readers": READERS},
            **{"wake_bytes": np.zeros(READERS, np.uint8), "pread": ctypes.cast(PREAD, ctypes.c_void_p).value},
        }
        self.struct = self._structs.build(structs.ExpertCache, fields)
        self._native, self._dismiss = self.struct[0], None
        if not model.files:  # it was packed in memory, so every expert is there
            self._slots["address"] = [model.address + layout.expert_offset(expert) for expert in range(count)]
            self._slots["expert"] = self._slot_of[:] = np.arange(count)
        self.memory = self._structs, self._memory, self._counters, model  # all that native code may touch
        if count:
            self._serve, self._want_only = map(native_function, native_functions(layout))
        self.resize(most_bytes)

    @property
    def nbytes(self) -> int:
        """Of the experts that it holds."""
        return int(self._slot_bytes @ (self._slots["expert"] >= 0))

    def resize(self, most_bytes: int) -> None:
        """Between steps. Every pool gets one slot, and then the same share of its experts."""
        spare, rest = max(0, most_bytes - sum(self._counts)), sum(memory[1:].nbytes for memory in self._memory)
        for pool, memory in zip(self._pools, self._memory):
            pool["usable"] = usable = min(len(memory), 1 + (len(memory) - 1) * spare // max(rest, 1))
            if usable < pool["touched"]:
                leaving = slice(pool["first"] + usable, pool["first"] + pool["touched"])
                while self._counters[leaving].any():  # a wrong guess is still being read
                    time.sleep(NAP_SECONDS)
                self._forget(leaving)
                release(memory, usable * memory.shape[1], huge_pages=True)
                pool["touched"] = usable

    def begin_step(self) -> None:
        if self._model.files and len(self._slots):
            if self._native["queue_length"]:  # the last step was interrupted
                self._want_only(self.struct.ctypes.data, -1)
            self._native["load_count"] = self._native["guess_count"] = 0
            self._dismiss = self._dismiss or self._start_readers()

    def take_loads(self) -> np.ndarray:
        """The reads since the step began, or since the last call, as structs.Load."""
        loads, self._native["load_count"] = self._loads[: self._native["load_count"]], 0
        return loads[loads["bytes"] > 0]

    def wait(self) -> None:
        """While a step has nothing to run."""
        self.check()
        time.sleep(NAP_SECONDS)

    def check(self) -> None:
        """Raise if a read has failed, or if what was read can no longer be trusted."""
        failed, self._native["failed_expert"] = self._native["failed_expert"], -1
        self._model.check_unchanged()
        if failed >= 0:
            read = self._model.expert_reads(self._model.layout.banks[self._bank_of[failed]])[0]
            raise OSError(f"Cannot read an expert from {read.file.path}. Check its disk. Start again if it goes on.")

    def fetch_whole(self, expert: int) -> None:
        """Wait for an expert that is a whole model."""
        self.use["uses"] *= WHOLE_DECAY
        self.use["uses"][expert] += 1
        while not self.addresses[expert]:
            self._want_only(self.struct.ctypes.data, expert)
            self.wait()

    def close(self) -> None:
        if self._dismiss:
            self._dismiss()

    def after_fork(self) -> None:
        """The readers are gone, perhaps in the middle of a read. The next step starts new ones."""
        if self._model.files:
            self._forget(np.flatnonzero(self.addresses[self._slots["expert"]] == 0))
        self._counters[:], self._dismiss = 0, None

    def _forget(self, slots: slice | np.ndarray) -> None:
        experts = self._slots["expert"][slots]
        self.addresses[experts[experts >= 0]], self._slot_of[experts[experts >= 0]] = 0, -1
        self._slots["expert"][slots] = -1

    def _bank_fields(self, bank: Bank, size: int) -> dict[str, Any]:
        reads: list[dict[str, Any]] = []
        for read in self._model.expert_reads(bank):
            place = {"offset": read.offset, "size": read.size, "stride": read.stride}
            reads.append(place | {"descriptor": self._model.descriptor(read.file)})
            if read.matrix:
                tile_bytes = read.size // read.matrix.tiles
                self._staging_bytes = max(self._staging_bytes, round_up(tile_bytes + 2 * DISK_BLOCK, STAGING_BYTES))
                reads[-1] |= {
                    "matrix": read.matrix,
                    "tiles_at_once": max(1, (STAGING_BYTES - 2 * DISK_BLOCK) // tile_bytes),
                }
        fields = {"pool": self._pools[[*self._counts].index(size) :], "first": bank.first, "layer": bank.layer}
        return fields | {"reads": reads, "read_count": len(reads), "read_bytes": sum(each["size"] for each in reads)}

    def _start_readers(self) -> Any:
        pipe_out, pipe_in = (open(end, mode, 0) for end, mode in zip(os.pipe(), ("rb", "wb")))  # noqa: SIM115, PTH123
        os.set_blocking(pipe_in.fileno(), False)  # a full pipe wakes the readers just as well
        self._native["pipe_out"], self._native["pipe_in"] = pipe_out.fileno(), pipe_in.fileno()
        serve, address = self._serve, self.struct.ctypes.data
        kept = self.memory, pipe_out  # for a reader that outlives the cache

        def read(staging: np.ndarray, kept: object) -> None:
            serve(address, staging.ctypes.data)

        stagings = lazy_zeros((READERS, self._staging_bytes), np.uint8, huge_pages=True)
        threads = [threading.Thread(None, read, "bypath-reader", (each, kept), daemon=True) for each in stagings]
        dismiss = weakref.finalize(self, _dismiss, threads, self._is_closed, pipe_in, os.getpid())
        for thread in threads:
            thread.start()
        return dismiss


def _dismiss(threads: list[threading.Thread], is_closed: np.ndarray, pipe_in: Any, owner: int) -> None:
    with pipe_in:
        if os.getpid() == owner:  # after a fork, the pipe leads to the parent's readers
            is_closed[0] = 1
            pipe_in.write(bytes(READERS))
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(timeout=0.2)
