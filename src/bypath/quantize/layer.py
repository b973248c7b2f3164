"""Quantising one block: what its matrices read as the calibration text passes through it, and their fit to that."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.backends.cpu.formats.base import BlockFormat
from bypath.checkpoint.quantised import Quantised
from bypath.model.ffn.base import ExpertBank
from bypath.model.segments import owners
from bypath.quantize.gptq import fit, hessian_of
from bypath.spec import QUANTISED_BLOCK
from bypath.tensors import Tensors, matrix_roles

PRIOR_TOKENS = 128  # of the layer's tokens join every expert's own, so that a seldom chosen one is not fitted to a few
HESSIAN_NUMBERS = 2**25  # that a group of experts may take
SUBLAYERS = (("input_layernorm", "mixer_in", "mixer_out"), ("post_attention_layernorm", "gate_up", "down"))


class Sublayer(NamedTuple):
    norm: str  # the module that makes its input
    readers: list[str]  # the matrices that read that
    writer: str  # the module that writes to the residual stream


class Inputs(NamedTuple):
    """Of matrices that read the same values."""

    names: list[str]  # within the block
    experts: Tensor | None  # which of them, if the matrices are banks
    hessians: Tensor  # one for each of those experts, or just one
    tokens: Tensor  # behind each


def observe(block: Any, tensors: Tensors, run: Callable[[], Tensor]) -> tuple[Tensor, Iterator[Inputs]]:
    """`run` takes the text through the block. Return its result, and the inputs of each matrix that some token ran."""
    calls: dict[str, tuple[Any, ...]] = {}  # by module, its arguments and then its output
    roles = matrix_roles({name: tensor for name, tensor in tensors.items() if not tensor.is_bank})
    sublayers = [
        Sublayer(norm, roles[reads], roles[writes][0].removesuffix(".weight"))
        for norm, reads, writes in SUBLAYERS
        if reads in roles
    ]
    watched = [name for each in sublayers for name in (each.norm, each.writer)]
    with ExitStack() as stack, fast_products():
        for name, module in block.named_modules():
            if name in watched or isinstance(module, ExpertBank):
                hook = module.register_forward_hook(
                    lambda _, given, made, name=name: calls.update({name: (*given, made)})
                )
                stack.enter_context(hook)
        output = run()
    return output, _inputs(block, sublayers, {name: call for name, call in calls.items() if len(call[0])})


def _inputs(block: Any, sublayers: list[Sublayer], calls: dict[str, tuple[Any, ...]]) -> Iterator[Inputs]:
    for norm, readers, writer in sublayers:
        if writer in calls:
            (stream, normed), (x, added) = calls.pop(norm), calls.pop(writer)
            # Every reader norms the stream, so an error that is written to it counts relative to its size.
            # A norm on the output makes it relative to the output's own size instead.
            scale = (
                (added if block.spec.output_norms else stream + added)
                .float()
                .square()
                .mean(1, keepdim=True)
                .add(1e-12)
                .rsqrt()
            )
            for names, rows in ((readers, normed), ([f"{writer}.weight"], x * scale)):
                yield Inputs(names, None, hessian_of(rows)[None], torch.tensor([len(x)]))
    for name, call in calls.items():
        if isinstance(bank := block.get_submodule(name), ExpertBank):
            yield from _experts_inputs(name, bank, bank.expert_input(call[0]), *call[1:])


def _experts_inputs(name: str, bank: ExpertBank, x: Tensor, context: Any, output: Any) -> Iterator[Inputs]:
    if output.choices is None:
        documents = owners(context.segments.lengths, x.device)
        chosen, weights = context.plan.experts[documents], context.plan.weights[documents]
    else:
        chosen, weights = output.choices.experts, output.choices.weights
    prior = x[torch.linspace(0, len(x) - 1, min(PRIOR_TOKENS, len(x))).long()]
    at_once = max(1, HESSIAN_NUMBERS // max(bank.gate_proj.shape[1:]) ** 2)
    for group in torch.arange(len(bank.gate_proj)).split(at_once):
        outer, inner, tokens = [], [], []
        for expert in group:
            picks = (chosen == expert).nonzero(as_tuple=True)
            rows = torch.cat([x[picks[0]], prior])
            # A token counts by the weight that it gives the expert.
            counts = F.pad(weights[picks].float() / weights.mean(), (0, len(prior)), value=1)[:, None]
            with fast_products():
                activations = bank.neurons(int(expert), rows, bank.gate_proj[expert], bank.up_proj[expert])
            outer.append(hessian_of(rows * counts))
            inner.append(hessian_of(activations * counts))
            tokens.append(len(rows))
        yield Inputs([f"{name}.gate_proj", f"{name}.up_proj"], group, torch.stack(outer), torch.tensor(tokens))
        yield Inputs([f"{name}.down_proj"], group, torch.stack(inner), torch.tensor(tokens))


def quantise_block(block: Any, inputs: Iterable[Inputs], formats: dict[str, BlockFormat]) -> dict[str, Quantised]:
    """`formats` and the result are by the matrices' names within the block."""
    parts = defaultdict[str, list[Quantised]](list)
    for names, experts, hessians, tokens in inputs:
        matrices = [block.get_parameter(name)[experts] for name in names]  # None makes a stack of one
        found = fit(torch.cat(matrices, 1), hessians, tokens, formats[names[0]])
        for name, matrix, end in zip(names, matrices, accumulate(each.shape[1] for each in matrices)):
            parts[name].append(found.at(0 if experts is None else slice(None), slice(end - matrix.shape[1], end)))
    return {
        name: Quantised.joined(parts[name]) if name in parts else round_plainly(block.get_parameter(name), target)
        for name, target in formats.items()
    }


def round_plainly(weight: Tensor, target: BlockFormat) -> Quantised:
    rows = F.pad(weight.float(), (0, -weight.shape[-1] % QUANTISED_BLOCK)).flatten(0, -2).numpy()
    (levels, scales, encoding), shape = target.quantise(rows, abs(rows)), weight.shape[:-1]
    return Quantised(levels.reshape(*shape, -1, QUANTISED_BLOCK), scales.reshape(*shape, -1), encoding)


def fast_products() -> torch.autocast:
    """bfloat16 where the CPU has it. Its rounding is far below that of 6 bits."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported(), cache_enabled=False)
