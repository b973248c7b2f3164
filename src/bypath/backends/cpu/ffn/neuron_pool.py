"""A converted FFN's pool. It lies twice: as tiles for prompts, and a neuron at a time for plans."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bypath.backends.cpu.ffn.base import PROJECTIONS, Ffn, FfnState
from bypath.backends.cpu.kernels import jobs
from bypath.backends.cpu.sizes import BLOCK, LANES, round_up
from bypath.spec import PRIOR_TOKENS, FfnSpec

if TYPE_CHECKING:
    from torch import Tensor

    from bypath.backends.cpu.layout import Layout
    from bypath.backends.cpu.pack import Packer
    from bypath.backends.cpu.store import PackedModel

KIND = "neuron_pool"


class NeuronPool(Ffn):
    jobs = (jobs.group_pool, jobs.run_neurons, jobs.add_neurons, jobs.make_offsets)

    def __init__(self, layout: "Layout", spec: FfnSpec) -> None:
        hidden, earlier = layout.spec.hidden, layout.ffns(KIND).values()
        self.neurons = spec.experts
        self.whole = layout.place_swiglu(self.neurons)
        self.rows = layout.row_table(layout.row_format, self.neurons, 3, hidden)
        self.correction = layout.row_table(layout.fine_format, spec.correction_rank or 0, 2, hidden)
        # A sequence sums each activation, its square and the input, and counts its tokens.
        self.prior = layout.floats(2 * round_up(self.neurons, BLOCK) + layout.width + LANES)
        self.worth = layout.floats(self.neurons)
        first_sum, first_chosen = (
            max((getattr(each, name).stop for each in earlier), default=0) for name in ("sums", "chosen")
        )
        self.sums = slice(first_sum, first_sum + self.prior.length)  # this layer's place in a sequence's sums
        self.chosen = slice(first_chosen, first_chosen + spec.top_k)  # and in its neurons
        self.decode_bytes = self.rows.size // self.neurons * spec.top_k + self.correction.size
        self.operand_bytes = self.whole.operand_bytes

    def pack(self, packer: "Packer", prefix: str, gain: "Tensor") -> None:
        import torch
        import torch.nn.functional as F

        prefix += "neurons."
        gate, up, down = (packer.read(prefix + name) for name in PROJECTIONS)
        packer.put_swiglu(self.whole, [gate, up, down.T], gain)
        packer.put_rows(self.rows, [gate, up * packer.read(prefix + "gain").float()[:, None], down])
        if self.correction.items:
            packer.put_low_rank(self.correction, prefix + "correction.")
        priors = [*packer.read(prefix + "prior"), packer.read(prefix + "input_prior")]
        sums = torch.cat([*(F.pad(each, (0, -len(each) % BLOCK)) for each in priors), torch.ones(LANES)])
        packer.put_floats(self.prior, PRIOR_TOKENS * sums)
        packer.put_floats(self.worth, packer.read(prefix + "worth"))

    def fields(self) -> dict[str, Any]:
        pool = {"whole": self.whole, "rows": self.rows, "correction": self.correction, "first_sum": self.sums.start}
        chosen = {"chosen": self.chosen.stop - self.chosen.start, "first_chosen": self.chosen.start}
        return {"has_pool": True, "pool": pool | chosen}


class NeuronPlan(FfnState):
    boundary: int

    def __init__(self, model: "PackedModel", prompt: list[int], capacity: int, stickiness: float) -> None:
        self._model, self._pools, self.boundary = model, model.layout.ffns(KIND), len(prompt)
        last = self._pools[max(self._pools)]
        self._neurons, self._sums = np.zeros(last.chosen.stop, np.int64), np.zeros(last.sums.stop, np.float32)
        self._offsets = np.zeros(len(model.spec.layers) * model.layout.width, np.float32)
        self._prompt_sums = self._sums  # until `choose` overwrites those

    @property
    def is_chosen(self) -> bool:
        return self._prompt_sums is not self._sums

    def fields(self) -> dict[str, Any]:
        return {"sums": self._sums, "neurons": self._neurons, "offsets": self._offsets}

    def reusable(self, source: Self, tokens: int) -> int:
        """Only a whole prompt: its sums cannot be split by token, and the tokens after it ran under its plan."""
        return source.boundary if source.boundary <= tokens else 0

    def copy(self, source: Self, tokens: int) -> None:
        self._sums[:] = source._prompt_sums

    def choose(self) -> None:
        """As model/ffn/neuron_pool.py does. The sums become the means from which the kernel then makes the offsets."""
        self._prompt_sums = self._sums.copy()
        for pool in self._pools.values():
            sums, chosen = self._sums[pool.sums], self._neurons[pool.chosen]
            sums += self._model.floats(pool.prior)
            sums /= sums[-LANES]
            means, squares = sums[: pool.neurons], sums[round_up(pool.neurons, BLOCK) :][: pool.neurons]
            ranking = np.argsort(self._model.floats(pool.worth) * (means * means - squares), kind="stable")
            chosen[:] = np.sort(ranking[: len(chosen)])
            means[chosen] = 0

    def neurons(self) -> dict[int, list[int]]:
        return {layer: self._neurons[pool.chosen].tolist() for layer, pool in self._pools.items()}


FFN, STATE = NeuronPool, NeuronPlan
