"""One request's native state: its plan, and its keys and values.

Room for the longest it can get is reserved as address space. Only the pages that tokens reach become memory.
"""

import mmap
from contextlib import suppress

import numpy as np

from bypath.engine.formats import BLOCK, F32, LANES, round_up
from bypath.engine.kernels import structs
from bypath.engine.store import PackedModel


def slot_bytes(model: PackedModel) -> int:
    """Of one token's keys and values in one layer."""
    return 2 * model.header.shape.kv_heads * model.layout.head_dim * (4 if model.header.kind == F32 else 2)


def make_plan(model: PackedModel, prompt: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The experts, best first, and the factor on each one's output."""
    header = model.header
    if not header.shape.experts:
        return np.empty(0, np.int64), np.empty(0, np.float32)
    read = prompt[: header.plan_prefix] if header.plan_reads == "first" else prompt[-header.plan_prefix :]
    logits = model.votes[read].mean(0)
    ranking = logits + np.asarray(header.balance_bias or 0, np.float32)
    experts = np.argsort(-ranking, kind="stable")[: header.shape.experts_per_plan].astype(np.int64)
    weights = np.exp(logits[experts] - logits[experts].max())
    return experts, (weights / weights.sum() * header.expert_scale).astype(np.float32)


class Sequence:
    def __init__(self, model: PackedModel, prompt: list[int], longest: int) -> None:
        self.experts, self.weights = make_plan(model, prompt)
        self.capacity = round_up(longest, LANES)
        self.fed = 0
        self.lengths = np.zeros(model.header.shape.layers, np.int64)
        self._cache = mmap.mmap(-1, len(self.lengths) * self.capacity * slot_bytes(model), flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # a huge page would make unused room resident
            with suppress(OSError):  # a kernel built without them
                self._cache.madvise(mmap.MADV_NOHUGEPAGE)
        cache = np.frombuffer(self._cache, np.uint8).ctypes.data
        arrays = [array.ctypes.data for array in (self.lengths, self.experts, self.weights)]
        layout = model.layout
        # A converted model stops after the prompt to choose its neurons.
        self.pause = len(prompt) if layout.sums else None
        self.prompt_ran: list[int] = []
        self.neurons, self._sums = np.zeros(layout.chosen, np.int64), np.zeros(layout.sums, np.float32)
        self._offsets = np.zeros(len(self.lengths) * layout.width if layout.sums else 0, np.float32)
        pools = [array.ctypes.data for array in (self._sums, self.neurons, self._offsets)]
        self._struct = np.array([(cache, self.capacity, *arrays, len(prompt), *pools)], structs.Sequence.dtype)
        self.address = self._struct.ctypes.data

    def choose_neurons(self, model: PackedModel) -> None:
        """As model/neurons.py does. It leaves the means that the offsets need where the sums were."""
        self.prompt_ran = self.lengths.tolist()
        for placed in model.layout.layers:
            if pool := placed.pool.items:
                sums, chosen = self._sums[placed.sums], self.neurons[placed.chosen]
                stored = np.frombuffer(model.memory, np.float32, len(sums) + pool, placed.prior)
                sums += stored[:-pool]
                sums /= sums[-LANES]
                means, squares = sums[:pool], sums[round_up(pool, BLOCK) :][:pool]
                ranking = np.argsort(stored[-pool:] * (means * means - squares), kind="stable")
                chosen[:] = np.sort(ranking[: len(chosen)])
                means[chosen] = 0
