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
from bypath.model.planning import AnyPlan
from bypath.model.segments import Segments

TRACKING_RATE = 0.05  # a router's threshold follows about the last twenty steps
MOST_PASSES = 4096  # kept for a loop that never steps


class Seen(NamedTuple):
    scores: dict[int, Tensor]  # each depth router's, one for each token
    counts: Tensor | None  # how often each expert was chosen


_pending: WeakKeyDictionary[Any, deque[Seen]] = WeakKeyDictionary()


def advance(backbone: Any, seen: Seen) -> None:
    """A frozen router keeps its state too, or an adapter saved without it would not give the same model."""
    for layer, router in backbone.depth_routers().items():
        if router.quantiles is not None and router.weight.requires_grad:
            scores = seen.scores[layer].to(router.quantiles.device)
            router.track(scores[scores.isfinite()], TRACKING_RATE if router.quantiles.any() else 1.0)
    if seen.counts is not None and backbone.planner.weight.requires_grad:
        backbone.planner.rebalance(seen.counts.to(backbone.planner.weight.device))


def watch(
    backbone: Any,
    output: Tensor,
    routes: dict[int, Route],
    plan: AnyPlan | None,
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
    seen = Seen(scores, expert_counts(plan) if isinstance(plan, Plan) else None)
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
    scores = {layer: torch.cat([part.scores[layer] for part in parts]).cpu() for layer in parts[0].scores}
    counts = [part.counts for part in parts if part.counts is not None]
    return Seen(scores, torch.stack(counts).sum(0).cpu() if counts else None)
