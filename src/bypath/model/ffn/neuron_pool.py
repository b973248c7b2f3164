"""A converted FFN's pool of neurons. A prompt runs them all, and what it activates becomes the plan for its response.

A plan names the neurons that stay, and an offset: what the others gave, on average, over the prompt.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Choices, Context
from bypath.model.ffn.base import FfnOutput, swiglu
from bypath.model.layers import ExactBuffers, LowRank
from bypath.model.segments import FIRST, RESPONSE
from bypath.spec import PRIOR_TOKENS, FfnSpec


class NeuronPlan(NamedTuple):
    experts: Tensor  # [documents, sum of neurons_per_plan] places in each layer's pool, layer after layer
    offsets: Tensor  # [documents, layers, hidden]
    prefix: Tensor  # [documents] the plan read this many tokens, and serves those after them

    def take(self, documents: Tensor) -> Self:
        return type(self)(*(part[documents.to(part.device)] for part in self))


class NeuronPool(ExactBuffers):
    prior: Tensor  # [2, pool] each activation's mean and mean square on the calibration text
    input_prior: Tensor  # [hidden] the mean input there
    worth: Tensor  # [pool] what a unit of an activation's variance is worth to the loss

    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__()
        pool, hidden = spec.experts, config.hidden_size
        self.count = spec.top_k
        self.gate_proj = nn.Parameter(torch.empty(pool, hidden))
        self.up_proj = nn.Parameter(torch.empty(pool, hidden))
        self.down_proj = nn.Parameter(torch.empty(pool, hidden))  # a row for each neuron, like the other two
        self.gain = nn.Parameter(torch.empty(pool))  # on a chosen neuron, which stands in for some that were not
        self.correction = LowRank(config.correction_rank, hidden) if config.correction_rank else None
        for name, shape in (("prior", (2, pool)), ("input_prior", (hidden,)), ("worth", (pool,))):
            self.register_buffer(name, torch.empty(shape, dtype=torch.float32))

    def forward(self, x: Tensor, context: Context) -> FfnOutput:
        """Each document's neurons and offset are made from its prompt, unless they are given."""
        segments, chosen, offsets = context.segments, context.plan.neurons, context.plan.offsets
        assert segments.roles is not None
        outputs, plans = [], []
        documents = zip(x.split(segments.lengths), segments.roles.split(segments.lengths))
        for document, (rows, roles) in enumerate(documents):
            skipped, prompt = int((roles == FIRST).sum()), int((roles != RESPONSE).sum())
            activations = _activations(rows[:prompt], self.gate_proj, self.up_proj)
            if chosen is None or offsets is None:
                # A document's first token holds the attention's sink, and activates like no other.
                plans.append(self.plan(rows[skipped:prompt], activations[skipped:]))
            else:
                plans.append((chosen[document], offsets[document]))
            outputs += [activations @ self.down_proj, self._respond(rows[prompt:], *plans[-1])]
        neurons, means = map(torch.stack, zip(*plans))
        return FfnOutput(torch.cat(outputs), Choices(neurons=neurons, offsets=means))

    def plan(self, inputs: Tensor, activations: Tensor) -> tuple[Tensor, Tensor]:
        """The neurons and the offset for a prompt with these inputs and activations."""
        tokens, activations = len(inputs) + PRIOR_TOKENS, activations.float()
        sums = torch.stack([activations.sum(0), activations.square().sum(0)])
        mean, square = (sums + PRIOR_TOKENS * self.prior) / tokens
        ranking = (self.worth * (square - mean.square())).detach().argsort(descending=True, stable=True)
        offset = mean.index_fill(0, ranking[: self.count], 0).to(inputs.dtype) @ self.down_proj
        if self.correction is not None:
            usual = (inputs.float().sum(0) + PRIOR_TOKENS * self.input_prior) / tokens
            offset = offset - self.correction(usual.to(inputs.dtype))
        return ranking[: self.count].sort().values, offset

    def _respond(self, x: Tensor, chosen: Tensor, offset: Tensor) -> Tensor:
        used = chosen if len(x) else chosen[:0]
        gate, up, down = (weight.index_select(0, used) for weight in (self.gate_proj, self.up_proj, self.down_proj))
        output = (_activations(x, gate, up) * self.gain[used]) @ down + offset
        return output if self.correction is None else output + self.correction(x)


def _activations(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return swiglu(F.linear(x, gate), F.linear(x, up))


FFN = NeuronPool
