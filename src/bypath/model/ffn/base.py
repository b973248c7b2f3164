"""What the kinds of FFN share: their result, and a bank of experts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Choices
from bypath.model.devices import to_device
from bypath.spec import FfnSpec


class FfnOutput(NamedTuple):
    output: Tensor  # [tokens, hidden]
    choices: Choices | None = None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class ExpertBank(nn.Module):
    """SwiGLU experts as three stacked tensors, so that an unused one still gets a gradient, of zero."""

    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Parameter(torch.empty(spec.experts, spec.width, config.hidden_size))
        self.up_proj = nn.Parameter(torch.empty(spec.experts, spec.width, config.hidden_size))
        self.down_proj = nn.Parameter(torch.empty(spec.experts, config.hidden_size, spec.width))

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
            F.linear(swiglu(F.linear(rows, gate), F.linear(rows, up)), down)
            for rows, gate, up, down in groups
            if len(rows) or not len(x)  # with no token at all, the weights must still get their gradient
        ]
        weighted = torch.cat(outputs) * weights.flatten()[order, None]
        # A sum over each token's own experts, unlike index_add, has one order on every device.
        return weighted[order.argsort()].unflatten(0, experts.shape).sum(1).to(x.dtype)
