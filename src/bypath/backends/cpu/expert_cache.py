"""The experts that are in memory: a fixed number of slots, which reader threads fill from the packed file.

The kernels see two tables. They stop at an expert whose address is 0, and they record how each is used.
"""

import os
from functools import partial
from queue import SimpleQueue

import numpy as np

from bypath.backends.cpu.kernels.structs import ExpertUse
from bypath.backends.cpu.native import lazy_zeros
from bypath.backends.cpu.store import PackedModel
from bypath.backends.cpu.workers import Queue, Workers

READERS = 4  # a disk is fastest with several reads under way
# An expert's score is in uses. The last token's count several times, and being in a plan more than any count.
RECENT_SCORE, PLANNED_SCORE, NEEDED_SCORE = 7, 1e3, 1e6
WHOLE_DECAY = 0.9  # with each pass, of the uses of experts that are whole models


class ExpertCache:
    def __init__(self, model: PackedModel, slots: int) -> None:
        self._model, self.slots = model, slots
        self.addresses = np.zeros(model.layout.expert_count, np.int64)
        self.use = np.zeros(model.layout.expert_count, ExpertUse.dtype)
        counts = [layer.fields().get("experts", 0) for layer in model.layout.layers]
        counts[0] += model.spec.whole_experts
        self._layer_of, self._layers = np.repeat(np.arange(len(counts)), counts), len(counts)
        self._readers: Workers | None = None
        self.clear()

    def clear(self) -> None:
        """Forget every expert, after a step that failed or was interrupted, perhaps with reads under way."""
        self.close()
        layout = self._model.layout
        self.addresses[:] = 0
        if self._model.path is None:  # it was packed in memory, so every expert is there
            self.addresses[:] = (
                self._model.address + layout.expert_offset(0) + layout.expert_bytes * np.arange(self.slots)
            )
        # New memory, since a reader that is still at work keeps the old, and may write to it.
        self._memory = lazy_zeros((self.slots, layout.expert_bytes), np.uint8, huge_pages=True)
        self._address = self._memory.ctypes.data
        self._slot_of: dict[int, int] = {}  # of the experts that are in memory or on their way
        self._free = list(reversed(range(self.slots)))

    def close(self) -> None:
        """End the readers. The next miss starts new ones."""
        readers, self._readers = self._readers, None
        if readers:
            readers.dismiss()

    def fetch(self, needed: list[int]) -> list[int]:
        """Bring the first of `needed` nearer: start the reads that there is room for, or else wait for one under way.

        `needed` is in the order of use. Return the experts whose reads were started.
        """
        next_up = needed[: self.slots]
        missing = [expert for expert in next_up if expert not in self._slot_of]
        if not missing:
            if not self.addresses[next_up].all():
                self._wait()
            return []
        if self._readers is None:
            self._requests, self._results = SimpleQueue[tuple[int, int]](), SimpleQueue[int | Exception]()
            read = partial(_read, self._model, self._memory, self._results)
            self._readers = Workers("bypath-reader", [self._requests] * READERS, read)
        self._evict(len(missing) - len(self._free), needed)
        for expert in missing:
            self._slot_of[expert] = self._free.pop()
            self._requests.put((expert, self._slot_of[expert]))
        os.sched_yield()  # the kernels keep every core busy, and a reader needs one to start its read
        return missing

    def fetch_whole(self, expert: int) -> bool:
        """Wait for an expert that is a whole model. Return whether it had to be read."""
        if self.slots < len(self.addresses):
            self.use["uses"] *= WHOLE_DECAY
            self.use["uses"][expert] += 1
        is_missing = not self.addresses[expert]
        while not self.addresses[expert]:
            self.fetch([expert])
        return is_missing

    def _evict(self, count: int, needed: list[int]) -> None:
        if count <= 0:
            return
        # The further off an expert's layer is, the longer its slot would stand idle.
        layers_off = (self._layer_of - self._layer_of[needed[0]] - 1) % self._layers + 1
        score = (self.use["uses"] + RECENT_SCORE * self.use["recent_uses"]) / layers_off
        score = np.where(self.addresses, score + PLANNED_SCORE * self.use["planned"], np.inf)
        score[needed] += NEEDED_SCORE
        score[needed[: self.slots]] = np.inf
        for expert in score.argpartition(count - 1)[:count].tolist():
            self.addresses[expert] = 0
            self._free.append(self._slot_of.pop(expert))

    def _wait(self) -> None:
        for _ in range(max(1, self._results.qsize())):
            if isinstance(result := self._results.get(), Exception):
                raise result
            self.addresses[result] = self._address + self._slot_of[result] * self._memory.shape[1]


def _read(model: PackedModel, memory: np.ndarray, results: Queue, request: tuple[int, int]) -> None:
    expert, slot = request
    try:
        model.read_expert(expert, memory[slot])
    except Exception as error:  # the thread that waits for it raises it
        results.put(error)
    else:
        results.put(expert)
