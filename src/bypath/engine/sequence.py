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
        self.scores = np.zeros((self.capacity * any(model.header.shape.routed), len(self.lengths)), np.float32)
        arrays = [array.ctypes.data for array in (self.lengths, self.scores, self.experts, self.weights)]
        layout = model.layout
        # A converted model stops after the prompt to choose its neurons.
        self.pause = len(prompt) if layout.sums else None
        self.prompt_ran: list[int] = []
        self._prompt_sums = np.empty(0, np.float32)
        self.neurons, self._sums = np.zeros(layout.chosen, np.int64), np.zeros(layout.sums, np.float32)
        self._offsets = np.zeros(len(self.lengths) * layout.width if layout.sums else 0, np.float32)
        pools = [array.ctypes.data for array in (self._sums, self.neurons, self._offsets)]
        self._struct = np.array([(cache, self.capacity, *arrays, len(prompt), *pools)], structs.Sequence.dtype)
        self.address = self._struct.ctypes.data

    def can_lend(self, other: "Sequence", common: int) -> int:
        """How many of `common` leading tokens would leave in `other` exactly what they left here."""
        if not (np.array_equal(self.experts, other.experts) and np.array_equal(self.weights, other.weights)):
            return 0
        if self.pause is None:
            return min(common, self.fed)
        # The sums cannot be cut short, and tokens after the prompt ran under a plan.
        return self.pause if self.pause <= min(common, self.fed) else 0

    def borrow(self, lender: "Sequence", tokens: int, model: PackedModel, thresholds: np.ndarray) -> None:
        """Start as if fed the lender's first `tokens`."""
        shape = model.header.shape
        self.fed, self.scores[:tokens] = tokens, lender.scores[: min(tokens, len(self.scores))]
        passed = (self.scores[:tokens] > thresholds).sum(0)
        self.lengths[:] = np.select([shape.dropped, shape.routed], [0, passed], tokens)
        self._sums[:] = lender._prompt_sums if len(lender._prompt_sums) else lender._sums
        ours, theirs = self._runs(model), lender._runs(model)
        for layer, length in enumerate(self.lengths.tolist()):
            for target, source in zip(ours, theirs):
                target[layer, ..., : round_up(length, LANES), :] = source[layer, ..., : round_up(length, LANES), :]

    def _runs(self, model: PackedModel) -> tuple[np.ndarray, np.ndarray]:
        """The keys and the values, as bytes. In each, the next to last axis grows with the slots, a tile at a time."""
        heads = (len(self.lengths), model.header.shape.kv_heads)
        cache = np.frombuffer(self._cache, np.uint8).reshape(*heads, 2, -1)
        groups = model.layout.head_dim // LANES
        keys = cache[:, :, 0].reshape(*heads, self.capacity, -1)
        return keys, cache[:, :, 1].reshape(*heads, groups, self.capacity, -1)

    def choose_neurons(self, model: PackedModel) -> None:
        """As model/neurons.py does. It leaves the means that the offsets need where the sums were."""
        self.prompt_ran, self._prompt_sums = self.lengths.tolist(), self._sums.copy()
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
