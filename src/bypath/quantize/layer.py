"""Quantising one block, while the calibration text passes through it.

The text runs twice: as the exact model has it, and as the quantised layers so far have made it. Each matrix is rounded
just before the second run uses it, so it sees its real inputs, and is aimed at the exact run's results.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.backends.cpu.formats.base import BlockFormat
from bypath.checkpoint.quantised import Quantised
from bypath.model.ffn.base import ExpertBank
from bypath.model.segments import owners
from bypath.quantize.gptq import fit, hessian_of
from bypath.spec import QUANTISED_BLOCK
from bypath.train.products import product

PRIOR_TOKENS = 128  # of the layer's tokens join every expert's own, so that a seldom chosen one is not fitted to a few
HESSIAN_NUMBERS = 2**25  # that a group of experts may take


class LayerQuantiser:
    def __init__(self, block: Any, formats: dict[str, BlockFormat], run: Callable[[Tensor], Tensor]) -> None:
        """`formats` is by role, and `run` takes the residual stream through the block."""
        self.block, self.formats, self.run = block, formats, run
        self.found: dict[str, Quantised] = {}  # by the tensor's name within the block
        self._names = {parameter: name for name, parameter in block.named_parameters()}

    def quantise(self, exact: Tensor, rounded: Tensor) -> tuple[Tensor, Tensor]:
        """Leave the block with its quantised weights, and return both streams as they leave it."""
        block, attention, mlp = self.block, self.block.self_attn, self.block.mlp
        watched = [attention.q_proj, block.post_attention_layernorm, *([mlp] if mlp else [])]
        exact_inputs, inputs = dict[nn.Module, Tensor](), dict[nn.Module, Tensor]()
        with _hooked({each: lambda module, x, *_: exact_inputs.update({module: x}) for each in watched}):
            exact_output = self.run(exact)
        # A depth router gives the two runs different tokens, which leaves nothing to aim at.
        aims = not block.spec.routed
        is_only_ffn = len(block.spec.ffns) == 1 and mlp is not None and mlp.router is None

        def reading(role: str, linears: list[nn.Linear]) -> Callable[..., None]:
            return lambda module, x, *_: self._reader(role, linears, x, exact_inputs[module] if aims else x)

        hooks: dict[nn.Module, Callable[..., None]] = {
            attention.q_proj: reading("qkv", [attention.q_proj, attention.k_proj, attention.v_proj]),
            attention.o_proj: lambda linear, x: self._writer(
                "output", linear, x, (rounded, exact_inputs[block.post_attention_layernorm]) if aims else None
            ),
            block.post_attention_layernorm: lambda module, x: inputs.update({module: x}),
            **{bank: self._experts for bank in block.children() if isinstance(bank, ExpertBank)},
        }
        if mlp:
            hooks[mlp] = reading("gate_up", [mlp.gate_proj, mlp.up_proj])
            hooks[mlp.down_proj] = lambda linear, x: self._writer(
                "down",
                linear,
                x,
                (inputs[block.post_attention_layernorm], exact_output) if aims and is_only_ffn else None,
            )
        with _hooked(hooks):
            return exact_output, self.run(rounded)

    def _reader(self, role: str, linears: list[nn.Linear], x: Tensor, exact_x: Tensor) -> None:
        """Matrices that read the normed residual stream."""
        weights, x = [linear.weight for linear in linears], x.float()
        self._fit(role, weights, x, product(torch.cat(weights), _product((exact_x - x).T, x)))

    def _writer(self, role: str, linear: nn.Linear, x: Tensor, streams: tuple[Tensor, Tensor] | None) -> None:
        """A matrix that adds to the residual stream. `streams` is what it adds to, and what the sum should be."""
        if streams is None:
            return self._fit(role, [linear.weight], x.float(), None)
        # Every reader norms the stream, so an error counts relative to its size.
        before, wanted = streams
        scale = wanted.float().square().mean(1, keepdim=True).add(1e-12).rsqrt()
        missing, x = (wanted - before - _product(x, linear.weight.T, linear.bias)) * scale, x * scale
        self._fit(role, [linear.weight], x, _product(missing.T, x))

    def _fit(self, role: str, weights: Sequence[Tensor], x: Tensor, drift: Tensor | None) -> None:
        joined, drift = torch.cat(list(weights))[None], None if drift is None else drift[None]
        found = fit(joined, hessian_of(x)[None], torch.tensor([len(x)]), self.formats[role], drift)
        for weight, end in zip(weights, accumulate(map(len, weights))):
            self._keep(weight, found.at(0, slice(end - len(weight), end)))

    def _experts(self, bank: Any, x: Tensor, segments: Any, chosen: Any, weights: Any) -> None:
        if hasattr(bank, "router"):
            _, chosen, weights = bank.forward(x, segments, None, None)
        else:
            chosen, weights = (each[owners(segments.lengths, x.device)] for each in (chosen, weights))
        x, width = x.float(), bank.gate_proj.shape[1]
        prior = x[torch.linspace(0, len(x) - 1, min(PRIOR_TOKENS, len(x))).long()]
        at_once = max(1, HESSIAN_NUMBERS // max(x.shape[1], width) ** 2)
        gate_ups, downs = [], []
        for group in torch.arange(len(bank.gate_proj)).split(at_once):
            picks = [(chosen == expert).nonzero(as_tuple=True) for expert in group]
            inputs = [torch.cat([x[tokens], prior]) for tokens, _ in picks]
            # A token counts by the weight that it gives the expert.
            counts = [
                F.pad(weights[pick].float() / weights.mean(), (0, len(prior)), value=1)[:, None] for pick in picks
            ]
            tokens = torch.tensor([len(each) for each in inputs])
            hessians = torch.stack([hessian_of(rows * count) for rows, count in zip(inputs, counts)])
            gate_up = torch.cat([bank.gate_proj[group], bank.up_proj[group]], 1)
            gate_ups.append(fit(gate_up, hessians, tokens, self.formats["gate_up"]))
            halves = (
                _product(rows, each.T).chunk(2, 1) for rows, each in zip(inputs, gate_ups[-1].weights(x.shape[1]))
            )
            hessians = torch.stack([hessian_of(F.silu(gate) * up * count) for (gate, up), count in zip(halves, counts)])
            downs.append(fit(bank.down_proj[group], hessians, tokens, self.formats["down"]))
        self._keep(bank.gate_proj, Quantised.joined(gate_ups).at(slice(None), slice(width)))
        self._keep(bank.up_proj, Quantised.joined(gate_ups).at(slice(None), slice(width, None)))
        self._keep(bank.down_proj, Quantised.joined(downs))

    def round_the_rest(self, roles: dict[str, str]) -> None:
        """A block that no token ran has no statistics. `roles` is by the tensor's name within the block."""
        for name in roles.keys() - self.found.keys():
            weight = self.block.get_parameter(name)
            self._keep(weight, round_plainly(weight, self.formats[roles[name]]))

    def _keep(self, weight: Tensor, found: Quantised) -> None:
        self.found[self._names[weight]] = found
        weight.copy_(found.weights(weight.shape[-1]))


def round_plainly(weight: Tensor, target: BlockFormat) -> Quantised:
    rows = F.pad(weight.float(), (0, -weight.shape[-1] % QUANTISED_BLOCK)).flatten(0, -2)
    levels, scales, bits = target.quantise(rows, rows.abs())
    return Quantised(levels.unflatten(0, weight.shape[:-1]), scales.unflatten(0, weight.shape[:-1]), bits)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """As fast as the block's own products."""
    with fast_products():
        return F.linear(a, b.T, bias).float()


def fast_products() -> torch.autocast:
    """bfloat16 where the CPU has it. Its rounding is far below that of 6 bits."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported(), cache_enabled=False)


def _hooked(hooks: dict[Any, Callable[..., None]]) -> ExitStack:
    """Call each hook with its module and that module's arguments, just before it runs on any tokens."""

    def before(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if len(arguments[0]):
            with torch.autocast("cpu", enabled=False):
                hooks[module](module, *arguments)

    stack = ExitStack()
    for module in hooks:
        stack.enter_context(module.register_forward_pre_hook(before))
    return stack
