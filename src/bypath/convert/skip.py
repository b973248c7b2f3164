"""Choosing the layers to skip by what skipping them does to the loss, and fitting what stands in for them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.config import BypathConfig
from bypath.convert.regression import Regression
from bypath.model.block import run_layer
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.depth import QUANTILES
from bypath.model.planning import layer_plans
from bypath.model.segments import Segments

HIDDEN_PER_RANK = 8
RIDGE = 0.03
TRIAL_WINDOWS, RETRIED = 3, 3  # after each choice, the best few of the other layers are measured again
SCORE_SPREAD = 0.02  # of a new router, so that its gate starts at about 1

Fit = tuple[Tensor, Tensor, Tensor]  # reads, writes and bias


@torch.no_grad()
def skip_layers(
    model: BypathForCausalLM, windows: Tensor, share: float, rank: int | None = None, routed: int = 0
) -> BypathForCausalLM:
    """Drop layers until at most `share` is left or, given `routed`, route that many layers to the same compute."""
    config, windows = model.config, windows.to(model.device)
    rank = max(1, config.hidden_size // HIDDEN_PER_RANK) if rank is None else rank
    skipped = skipped_count(config.num_hidden_layers, share)
    bypasses = _fit_bypasses(model, windows, rank)
    layers = _cheapest_layers(model, windows[:TRIAL_WINDOWS], bypasses, routed or skipped)
    tensors = {
        f"model.layers.{layer}.bypass.{name}": tensor
        for layer in layers
        for name, tensor in zip(("reads", "writes", "bias"), bypasses[layer])
    }
    if not routed:
        return _rebuilt(model, {"dropped_layers": layers, "bypass_rank": rank}, tensors)

    for layer, weight in _fit_routers(model, windows, {layer: bypasses[layer] for layer in layers}).items():
        state = {"weight": weight, "threshold": weight.new_zeros(()), "quantiles": weight.new_zeros(QUANTILES)}
        tensors |= {f"model.layers.{layer}.router.{name}": tensor for name, tensor in state.items()}
    routing = {"depth_layers": layers, "depth_capacity": 1 - skipped / routed, "depth_gate": "sigmoid"}
    skipping = _rebuilt(model, routing | {"depth_tracking": True, "bypass_rank": rank}, tensors)
    set_thresholds(skipping, windows)
    return skipping


def skipped_count(layers: int, share: float) -> int:
    return math.ceil(layers * (1 - share) - 1e-9)


@torch.no_grad()
def set_thresholds(model: BypathForCausalLM, windows: Tensor) -> None:
    routes = [model.model(window[None], depth_rule="top_k").routes for window in windows[:8].to(model.device)]
    for layer, router in model.model.depth_routers().items():
        router.track(torch.cat([each[layer].scores[0] for each in routes]), 1.0)


def _rebuilt(model: BypathForCausalLM, changes: dict[str, Any], tensors: dict[str, Tensor]) -> BypathForCausalLM:
    """With `changes` to its config. Whatever `tensors` lacks is not copied, so teacher and student share it."""
    with torch.device("meta"):
        rebuilt = BypathForCausalLM(BypathConfig(**model.config.to_dict() | changes))
    known = model.state_dict(keep_vars=True) | tensors
    rebuilt.load_state_dict({name: known[name] for name in rebuilt.state_dict()}, assign=True)
    rebuilt.generation_config = model.generation_config
    return rebuilt.requires_grad_(False).eval()


def _states(model: BypathForCausalLM, window: Tensor) -> list[Tensor]:
    """The residual stream [tokens, hidden] before each block, and after the last."""
    embeds = model.model.embed(model.model.embed_tokens(window[None]))
    return [state[0] for state in _run_from(model, 0, embeds, {})]


def _run_from(model: BypathForCausalLM, start: int, hidden: Tensor, bypasses: dict[int, Fit]) -> list[Tensor]:
    """The same for a batch that enters the layer `start`, with `bypasses` in the place of their blocks."""
    contexts = model.model.contexts(Segments.of_batch(hidden, None, None), layer_plans(None, model.config))
    states = [hidden]
    for layer in range(start, len(contexts)):
        if layer in bypasses:
            hidden = _bypassed(model, bypasses[layer], hidden)
        else:
            hidden = run_layer(model.model.layers[layer], hidden.flatten(0, 1), contexts[layer]).hidden.view_as(hidden)
        states.append(hidden)
    return states


def _normed(model: BypathForCausalLM, hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[-1:], eps=model.config.rms_norm_eps)


def _bypassed(model: BypathForCausalLM, bypass: Fit, hidden: Tensor) -> Tensor:
    reads, writes, bias = bypass
    return hidden + _normed(model, hidden) @ reads.T @ writes + bias if len(reads) else hidden


def _fit_bypasses(model: BypathForCausalLM, windows: Tensor, rank: int) -> list[Fit]:
    hidden = model.config.hidden_size
    fits = [Regression(hidden, hidden, model.device) for _ in model.model.layers]
    for window in windows:
        # Without the first token, whose changes are so large that they would be all that is fitted.
        states = [state[1:] for state in _states(model, window)]
        for fit, before, after in zip(fits, states, states[1:]):
            fit.add(_normed(model, before), after - before)
    return [fit.solve(rank, RIDGE) for fit in fits]


def _cheapest_layers(model: BypathForCausalLM, windows: Tensor, bypasses: list[Fit], count: int) -> list[int]:

    def loss(states: list[Tensor]) -> float:
        logits = model.head(model.model.norm(states[-1][:, :-1]))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).nan_to_num(math.inf).item()

    chosen: dict[int, Fit] = {}
    costs: dict[int, float] = {}
    embeds = model.model.embed(model.model.embed_tokens(windows))
    while len(chosen) < count:
        states = _run_from(model, 0, embeds, chosen)
        base, tried = loss(states), sorted(costs, key=costs.__getitem__)[:RETRIED] or range(len(bypasses))
        for layer in tried:
            costs[layer] = loss(_run_from(model, layer, states[layer], chosen | {layer: bypasses[layer]})) - base
        best = min(tried, key=costs.__getitem__)
        chosen[best] = bypasses[best]
        del costs[best]
    return sorted(chosen)


def _fit_routers(model: BypathForCausalLM, windows: Tensor, bypasses: dict[int, Fit]) -> dict[int, Tensor]:
    """Each scores a token by how far, it guesses, the bypass is from the block."""
    fits = {layer: Regression(model.config.hidden_size, 1, model.device) for layer in bypasses}
    for window in windows:
        states = _states(model, window)
        for layer, bypass in bypasses.items():
            errors = (states[layer + 1] - _bypassed(model, bypass, states[layer])).norm(dim=1, keepdim=True)
            fits[layer].add(states[layer], (errors + 1e-6).log())
    routers = {}
    for layer, fit in fits.items():
        reads, writes, _ = fit.solve(1, RIDGE)
        weight = writes @ reads
        routers[layer] = weight * SCORE_SPREAD / (states[layer][1:] @ weight.T).square().mean().sqrt().clamp(min=1e-20)
    return routers
