"""Splitting each dense FFN into a shared part, a pool that a plan chooses from, and a correction.

A neuron's value is the loss that dropping it adds, to second order. That compares across layers, and so sizes them.
"""

import bisect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bypath.backends.cpu.sizes import BLOCK
from bypath.convert.calibrate import Activity, measure_activity, watch_ffn
from bypath.convert.regression import Regression
from bypath.convert.surgery import hooks, rebuild
from bypath.convert.windows import prompt_length
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.ffn.neuron_pool import NeuronPool

HIDDEN_PER_RANK = 16
RIDGE = 1.0  # strong, since a closer fit does harm on other kinds of text
GAIN = 0.2  # what a chosen neuron gains, times the share of its layer that is dropped
WHOLE = 0.95  # a layer that would read this much of its FFN keeps it all
SINK = 10  # on a first token, a neuron that writes this many times a usual token's output is making the sink


@torch.no_grad()
def split_ffns(
    model: BypathForCausalLM, windows: Tensor, share: float, rank: int | None = None, even: bool = False
) -> BypathForCausalLM:
    """Reorders the neurons of `model` too, which leaves its outputs as they were."""
    config = model.config
    width, hidden = config.intermediate_size, config.hidden_size
    # At a very small share, the correction must leave room for neurons.
    rank = min(hidden // HIDDEN_PER_RANK if rank is None else rank, int(share * width * 3 / 4))
    found = measure_activity(model, windows)
    sinks = {layer: _sink_neurons(activity, model.model.layers[layer].mlp) for layer, activity in found.items()}
    values = torch.stack([found[layer].means()[3].masked_fill(sinks[layer], torch.inf) for layer in found])
    orders = values.argsort(dim=1, descending=True, stable=True)
    kept = _allocate(-orders.argsort(1) if even else values, share, rank, even)

    shared, chosen = [width] * config.num_hidden_layers, [0] * config.num_hidden_layers
    tensors: dict[str, Tensor] = {}
    for layer, order, count in zip(found, orders, kept):
        if count < width:
            # The shared part reads fastest, and once for a whole batch; the pool leaves the prompt its choice.
            sure = max(count // 4, count - 2 * (width - count)) // BLOCK * BLOCK
            shared[layer] = min(count, max(sure, int(sinks[layer].sum())))
            chosen[layer] = count - shared[layer]
            parts = _split(model.model.layers[layer].mlp, found[layer], order, shared[layer], rank)
            parts["neurons.gain"] = torch.full_like(parts["neurons.worth"], 1 + GAIN * (1 - count / width))
            tensors |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    split = rebuild(model, {"shared_neurons": shared, "neurons_per_plan": chosen, "correction_rank": rank}, tensors)
    if rank:
        _fit_corrections(model, split, windows)
    return split


def _sink_neurons(activity: Activity, mlp: Any) -> Tensor:
    """These stay shared, so that a plan also holds when an export applies it to the first token."""
    lengths = mlp.down_proj.weight.square().sum(0)
    return activity.sink.square() * lengths > SINK**2 * (activity.means()[1] * lengths).sum()


def _allocate(values: Tensor, share: float, rank: int, even: bool) -> list[int]:
    """How many neurons each layer keeps, so that all together read at most `share` of the FFNs' weights."""
    layers, width = values.shape
    owners = values.flatten().argsort(descending=True, stable=True) // width

    def counts(taken: int) -> Tensor:
        kept = owners[:taken].bincount(minlength=layers)
        return kept.masked_fill(3 * kept + 2 * rank + 1 >= 3 * WHOLE * width, width)

    def cost(taken: int) -> int:
        return int((3 * counts(taken) + 2 * rank + 1).clamp(max=3 * width).sum())

    choices = range(0, values.numel() + 1, layers if even else 1)
    return counts(choices[max(0, bisect.bisect_right(choices, 3 * share * values.numel(), key=cost) - 1)]).tolist()


def _split(mlp: Any, activity: Activity, order: Tensor, shared: int, rank: int) -> dict[str, Tensor]:
    gate, up, down = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight
    gate.data, up.data, down.data = gate[order], up[order], down.T[order].contiguous().T
    mean, square, gradient, value = activity.means()[:, order[shared:]].cpu().double()
    # The exponents are the best of a few tried on SmolLM2-135M.
    worth = (value * gradient) ** 0.625 * (square - mean.square()).clamp(min=1e-20) ** -0.375
    return {
        "mlp.gate_proj.weight": gate[:shared],
        "mlp.up_proj.weight": up[:shared],
        "mlp.down_proj.weight": down[:, :shared],
        "neurons.gate_proj": gate[shared:],
        "neurons.up_proj": up[shared:],
        "neurons.down_proj": down.T[shared:],
        "neurons.prior": torch.stack([mean, square]).to(gate),
        "neurons.input_prior": activity.inputs / max(activity.tokens, 1),
        "neurons.worth": (worth / worth.max().clamp(min=1e-300)).to(gate),
        "neurons.correction.reads": gate.new_zeros(rank, gate.shape[1]),
        "neurons.correction.writes": gate.new_zeros(rank, gate.shape[1]),
    }


def _fit_corrections(dense: BypathForCausalLM, split: BypathForCausalLM, windows: Tensor) -> None:
    hidden, prompt = dense.config.hidden_size, prompt_length(windows)
    pools: dict[int, Any] = {layer: block.neurons for layer, block in enumerate(split.model.layers) if block.neurons}
    fits = {layer: Regression(hidden, hidden, dense.device) for layer in pools}

    def see(pool: NeuronPool, fit: Regression, x: Tensor, z: Tensor, positions: Tensor) -> None:
        z, asked, later = z[:, -len(pool.worth) :], (positions > 0) & (positions < prompt), positions >= prompt
        chosen = pool.plan(x[asked], z[asked])[0]
        dropped = (z[later] * torch.ones_like(pool.gain).index_copy(0, chosen, 1 - pool.gain[chosen])) @ pool.down_proj
        # About the window's own mean, since a plan's offset takes care of that.
        fit.add(x[later] - x[later].mean(0), dropped - dropped.mean(0))

    with hooks() as handles:
        for layer, pool in pools.items():
            handles += watch_ffn(dense.model.layers[layer], partial(see, pool, fits[layer]))
        for window in windows.to(dense.device):
            dense.model(window[None], use_cache=False)
    for layer, pool in pools.items():
        pool.correction.reads.data, pool.correction.writes.data, _ = fits[layer].solve(
            split.config.correction_rank, RIDGE
        )
