"""Thresholds and the balancing bias advance once for each optimizer step, under any trainer.

A backward pass leaves what the routers saw here, outside the model, and the optimizer's next step takes it. So
neither accumulation nor a checkpoint's replay counts anything twice.
"""

from collections import deque
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from bypath.model.depth import Route
from bypath.model.ffn.sequence_moe import Plan, expert_counts
from bypath.model.ffn.token_moe import TokenExperts
from bypath.model.planning import AnyPlan
from bypath.model.segments import Segments

TRACKING_RATE = 0.05  # a router's threshold follows about the last twenty steps
MOST_PASSES = 4096  # kept for a loop that never steps


class Seen(NamedTuple):
    scores: dict[int, Tensor]  # each depth router's, one for each token
    counts: Tensor | None  # how often each expert was chosen
    token_counts: dict[int, Tensor]  # the same in each layer whose tokens choose


_pending: WeakKeyDictionary[Any, deque[Seen]] = WeakKeyDictionary()


def advance(backbone: Any, seen: Seen) -> None:
    """A frozen router keeps its state too, or an adapter saved without it would not give the same model."""
    for layer, router in backbone.depth_routers().items():
        if router.quantiles is not None and router.weight.requires_grad:
            scores = seen.scores[layer].to(router.quantiles.device)
            router.track(scores[scores.isfinite()], TRACKING_RATE if router.quantiles.any() else 1.0)
    balanced = [(router, seen.token_counts[layer]) for layer, router in backbone.token_routers().items()]
    for router, counts in [*balanced, (backbone.planner, seen.counts)]:
        if counts is not None and router.balance_bias is not None and router.weight.requires_grad:
            # Experts that the step chose less than the mean are favoured, and the others held back.
            wanted = (counts.mean() - counts).sign().to(router.balance_bias.device)
            router.balance_bias += backbone.config.balance_bias_rate * wanted


def count_choices(experts: Tensor, count: int) -> Tensor:
    return experts.flatten().bincount(minlength=count).float()


def watch(
    backbone: Any,
    output: Tensor,
    routes: dict[int, Route],
    plan: AnyPlan | None,
    token_experts: dict[int, TokenExperts],
    segments: Segments,
    track: bool | Tensor,
) -> None:
    """Count this forward in the next step, if a gradient comes back through `output`. `track` may pick documents."""
    config = backbone.config
    # A hook would split a compiled graph.
    if track is False or torch.compiler.is_compiling() or not (config.depth_tracking or config.balance_bias_rate):
        return
    counted = track[segments.documents()] if isinstance(track, Tensor) else slice(None)
    scores = {layer: segments.flatten(route.scores.detach())[counted] for layer, route in routes.items()}
    chosen = {layer: segments.flatten(choices.experts)[counted] for layer, choices in token_experts.items()}
    counts = {layer: count_choices(experts, config.num_token_experts) for layer, experts in chosen.items()}
    seen = Seen(scores, expert_counts(plan) if isinstance(plan, Plan) else None, counts)
    _follow_optimizers()
    output.register_hook(lambda _: _pending.setdefault(backbone, deque(maxlen=MOST_PASSES)).append(seen))


@cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for backbone in list(_pending):
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not stepped.isdisjoint(map(id, backbone.parameters())):
            seen = _joined(list(_pending.pop(backbone)))
            if dist.is_available() and dist.is_initialized():
                ranks = [seen] * dist.get_world_size()
                dist.all_gather_object(ranks, seen)
                seen = _joined(ranks)
            advance(backbone, seen)


def _joined(parts: list[Seen]) -> Seen:
    """On the host, since the parts may come from several devices."""
    scores = {layer: torch.cat([part.scores[layer].cpu() for part in parts]) for layer in parts[0].scores}
    counts = [part.counts.cpu() for part in parts if part.counts is not None]
    by_layer = {
        layer: torch.stack([part.token_counts[layer].cpu() for part in parts]).sum(0) for layer in parts[0].token_counts
    }
    return Seen(scores, torch.stack(counts).sum(0) if counts else None, by_layer)
