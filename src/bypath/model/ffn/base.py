"""What the kinds of FFN share: their result, and a bank of experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Choices
from bypath.model.devices import to_device
from bypath.spec import ActivationSpec, FfnSpec


class FfnOutput(NamedTuple):
    output: Tensor  # [tokens, hidden]
    choices: Choices | None = None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def activate(spec: ActivationSpec, gate: Tensor, up: Tensor) -> Tensor:
    if spec.kind != "clamped":
        return swiglu(gate, up) if spec.kind == "silu" else F.gelu(gate, approximate="tanh") * up
    gate = gate.clamp(max=spec.limit)
    return gate * (gate * spec.slope).sigmoid() * (up.clamp(-spec.limit, spec.limit) + 1)


class ExpertBank(nn.Module):
    """SwiGLU experts as three stacked tensors, so that an unused one still gets a gradient, of zero."""

    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Parameter(torch.empty(spec.experts, spec.width, config.hidden_size))
        self.up_proj = nn.Parameter(torch.empty(spec.experts, spec.width, config.hidden_size))
        self.down_proj = nn.Parameter(torch.empty(spec.experts, config.hidden_size, spec.width))
        self.spec = spec
        if spec.bias:
            self.gate_bias = nn.Parameter(torch.empty(spec.experts, spec.width))
            self.up_bias = nn.Parameter(torch.empty(spec.experts, spec.width))
            self.down_bias = nn.Parameter(torch.empty(spec.experts, config.hidden_size))

    def expert_input(self, x: Tensor) -> Tensor:
        """What the experts read, of what the block gives this FFN."""
        return x

    def neurons(self, expert: int, x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        """`gate` and `up` are that expert's matrices."""
        gate_bias, up_bias = (self.gate_bias[expert], self.up_bias[expert]) if self.spec.bias else (None, None)
        return activate(self.spec.activation, F.linear(x, gate, gate_bias), F.linear(x, up, up_bias))

    @torch.compiler.disable  # the groups have other sizes at every step
    def run(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """`experts` and `weights` are [tokens, top_k]. Each expert in use is read once, for all its tokens.

        The sizes of the groups are needed on the host. That is one wait for the device, or none if `experts` is there.
        """
        choices = experts.flatten().cpu()
        counts = choices.bincount(minlength=len(self.gate_proj)).tolist()
        order = to_device(choices.argsort(stable=True), x.device)
        tokens = order // experts.shape[1]
        groups = zip(x[tokens].split(counts), self.gate_proj.unbind(), self.up_proj.unbind(), self.down_proj.unbind())
        outputs = [
            F.linear(self.neurons(expert, rows, gate, up), down, self.down_bias[expert] if self.spec.bias else None)
            for expert, (rows, gate, up, down) in enumerate(groups)
            if len(rows) or not len(x)  # with no token at all, the weights must still get their gradient
        ]
        weighted = torch.cat(outputs) * weights.flatten()[order, None]
        # A sum over each token's own experts, unlike index_add, has one order on every device.
        return weighted[order.argsort()].unflatten(0, experts.shape).sum(1).to(x.dtype)
