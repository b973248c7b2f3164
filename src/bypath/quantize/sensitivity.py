"""How much the rounding of each matrix would add to the KL, from one pass forwards and one back over a little text.

Rounding is taken as noise that grows with each block's largest weight. The gradient of the logprobs of sampled tokens
says what noise in a matrix's output costs (the Fisher information), and its inputs say how much noise gets there.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bypath.checkpoint.reader import Checkpoint
from bypath.model.layers import soft_capped
from bypath.quantize.gptq import PANEL, steady
from bypath.quantize.passes import Text, check_finite, each_layer, loaded
from bypath.spec import QUANTISED_BLOCK
from bypath.tensors import matrix_roles


def measure_sensitivities(checkpoint: Checkpoint, backbone: Any, text: Text) -> dict[str, float]:
    """By role: a token's KL, if each weight's error were as large as its block's largest weight."""
    roles, found = matrix_roles(checkpoint.tensors), defaultdict[str, float](float)
    role_of = {name: role for role, names in roles.items() for name in names}
    inputs = [text.embedded]
    for layer in each_layer(backbone, "Sampling"):
        with loaded(checkpoint, backbone, f"layers.{layer}") as block:
            inputs.append(text.through(block, layer, inputs[-1]))
        check_finite(inputs[-1], layer)

    head, draws, gradients = checkpoint.read(roles["head"][0]).float(), torch.Generator().manual_seed(0), []
    with loaded(checkpoint, backbone, "norm") as norm, torch.enable_grad(), _Watcher({head: "head"}, found):
        for hidden in inputs.pop().split(text.window):
            logits = F.linear(norm(hidden.requires_grad_()[text.prompt_tokens - 1 :]), head)
            logprobs = soft_capped(logits, checkpoint.source.spec.logit_cap).log_softmax(1)
            sampled = logprobs.detach().exp().multinomial(1, generator=draws)
            gradients += torch.autograd.grad(logprobs.gather(1, sampled).sum(), hidden)
    gradient = torch.cat(gradients)
    for layer in each_layer(backbone, "Weighing", backwards=True):
        with loaded(checkpoint, backbone, f"layers.{layer}") as block, torch.enable_grad():
            named = block.named_parameters(f"model.layers.{layer}")
            with _Watcher({weight: role_of[name] for name, weight in named if name in role_of}, found):
                output = text.through(block, layer, hidden := inputs.pop().requires_grad_())
            (gradient,) = torch.autograd.grad(output, hidden, gradient)
    if "embedding" not in roles:
        noise = _squared_peaks(head[text.ids]) * text.embedding_scale**2
        found["head"] += float((_block_sums(gradient.square()) * noise).sum())
    return {role: total / 2 / len(gradient) for role, total in found.items()}


class _Watcher(TorchFunctionMode):
    """Each product with one of these weights, or with an expert of one, adds to its role's total on the way back."""

    def __init__(self, roles: dict[Tensor, str], totals: dict[str, float]) -> None:
        super().__init__()
        self.roles = {weight.untyped_storage().data_ptr(): role for weight, role in roles.items()}
        self.totals = totals

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        is_product = function is F.linear and output.requires_grad and len(output)
        if is_product and (role := self.roles.get(args[1].untyped_storage().data_ptr())):
            x, weight = args[0].detach(), args[1]
            output.register_hook(lambda gradient: self._add(role, x, weight, gradient))
        return output

    def _add(self, role: str, x: Tensor, weight: Tensor, gradient: Tensor) -> None:
        costs = gradient.square() @ _squared_peaks(weight)  # [tokens, blocks]
        self.totals[role] += float((costs * _block_sums(_innovations(x).square())).sum())


def _innovations(x: Tensor) -> Tensor:
    """What is left of each column once those rounded after it have predicted it. GPTQ cancels all the other noise.

    Only the columns of one panel predict each other, which needs few tokens and little time.
    """
    panels = F.pad(x, (0, -x.shape[1] % PANEL)).unflatten(1, (-1, PANEL)).permute(1, 2, 0)  # [panels, PANEL, tokens]
    rising = panels.square().sum(2, keepdim=True).argsort(1)
    panels = panels.take_along_dim(rising, 1)
    lower = torch.linalg.cholesky_ex(steady(panels @ panels.mT, torch.tensor([len(x)]), PANEL)).L
    left = torch.linalg.solve_triangular(lower, panels, upper=False) * lower.diagonal(dim1=1, dim2=2)[..., None]
    return left.take_along_dim(rising.argsort(1), 1).flatten(0, 1).T[:, : x.shape[1]]


def _blocks(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, -rows.shape[1] % QUANTISED_BLOCK)).unflatten(1, (-1, QUANTISED_BLOCK))


def _block_sums(rows: Tensor) -> Tensor:
    return _blocks(rows).sum(2)


def _squared_peaks(weight: Tensor) -> Tensor:
    return _blocks(weight).abs().amax(2).square()
