"""What the kinds of FFN share: their result, and a bank of experts."""

from collections.abc import Callable
from itertools import repeat
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Choices
from bypath.model.devices import to_device
from bypath.spec import ActivationSpec, FfnSpec

GROUP_ROWS = 16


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


def grouped_linear(x: Tensor, matrices: Tensor, counts: list[int], biases: Tensor | None = None) -> Tensor:
    """The first `counts[0]` rows go through the first matrix, and so on."""
    groups = zip(x.split(counts), matrices.unbind(), repeat(None) if biases is None else biases.unbind())
    # With no token at all, the weights must still get their gradient.
    return torch.cat([F.linear(*group) for group in groups if len(group[0]) or not len(x)])


def _repeats_to_fill(chosen: Tensor) -> Tensor:
    """How often to run each row, so that the groups have few different sizes. Nothing reads the copies' outputs.

    In bfloat16 a CPU compiles a kernel for each size of product, which takes longer than running it.
    """
    sizes, repeats = chosen.unique_consecutive(return_counts=True)[1], torch.ones_like(chosen)
    repeats[sizes.cumsum(0) - 1] += -sizes % GROUP_ROWS
    return repeats


class ExpertBank(nn.Module):
    """SwiGLU experts as three stacked tensors, so that an unused one still gets a gradient, of zero."""

    # An adapter's: from a matrix's name, its inputs and outputs, and each row's expert and token, to new outputs.
    update: Callable[[str, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None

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
        chosen, order = experts.flatten().cpu().sort(stable=True)
        places = order.argsort()
        if torch.is_grad_enabled() and torch.is_autocast_enabled("cpu"):
            repeats = _repeats_to_fill(chosen)
            chosen, order = chosen.repeat_interleave(repeats), order.repeat_interleave(repeats)
            places = (repeats.cumsum(0) - repeats)[places]
        counts, tokens = chosen.bincount(minlength=len(self.gate_proj)).tolist(), order // experts.shape[1]

        def product(name: str, inputs: Tensor) -> Tensor:
            outputs = grouped_linear(inputs, getattr(self, f"{name}_proj"), counts, getattr(self, f"{name}_bias", None))
            return outputs if self.update is None else self.update(f"{name}_proj", inputs, outputs, chosen, tokens)

        order = to_device(order, x.device)
        rows = x[order // experts.shape[1]]
        outputs = product("down", activate(self.spec.activation, product("gate", rows), product("up", rows)))
        weighted = outputs * weights.flatten()[order, None]
        # A sum over each token's own experts, unlike index_add, has one order on every device.
        return weighted[to_device(places, x.device)].unflatten(0, experts.shape).sum(1).to(x.dtype)
