"""Which optimizer moves what, and how fast: Muon for the blocks' matrices, experts included, and AdamW for the rest."""

from typing import Any

import torch

from bypath.model.causal_lm import BypathForCausalLM
from bypath.train.muon import Muon
from bypath.train.settings import Settings
from bypath.train.sharding import placed_like, whole
from bypath.train.whole_experts import Differences

MIXED_SHARE = 0.1  # of `own_rate`, for whole experts that share their steps


def build_optimizers(model: BypathForCausalLM, settings: Settings, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    routed_layers = tuple(f"model.layers.{layer}." for layer in model.config.depth_layers or ())
    branches = model.config.has_clusters() and not model.config.has_whole_experts() and not settings.lora
    matrices, routed, others, differences = [], [], [], []
    for name, value in model.named_parameters():
        if settings.lora and not value.requires_grad:
            continue
        if name.endswith("differences"):
            differences.append(value)
        elif "_proj" not in name or value.ndim == 1:
            others.append(value)
        elif name.startswith(routed_layers) or (value.ndim == 3 and not branches):
            routed.append(value)
        else:
            matrices.append(value)
    groups: list[dict[str, Any]] = [{"params": others, "weight_decay": 0.0}]
    optimizers: list[torch.optim.Optimizer] = []
    if settings.optimizer == "muon":
        # A routed matrix sees only some of the tokens: its gradient is noisier, and its update dearer for each of them.
        rate = settings.muon_learning_rate or 0
        slow = {"params": routed, "lr": rate * (settings.routed_rate or 1), "period": settings.routed_period or 1}
        own = {"own_rate": settings.own_rate, "own_period": settings.own_period} if branches else {}
        optimizers.append(Muon([{"params": matrices} | own, slow | own], rate, settings.weight_decay, dtype))
    else:
        groups.append({"params": matrices + routed, "weight_decay": settings.weight_decay})
    by_plan = not any(bank.requires_grad for bank in differences)
    if not by_plan:
        rate = (settings.learning_rate or 0) * (settings.own_rate or 0) * MIXED_SHARE
        groups.append({"params": differences, "lr": rate, "weight_decay": 0.0, "waits_for_branch": True})
    optimizers.append(torch.optim.AdamW(groups, settings.learning_rate or 0, betas=(0.9, 0.95), fused=True))
    if branches and settings.optimizer != "muon":
        optimizers[0].register_step_pre_hook(_share_gradients)
    if differences and by_plan:
        optimizers.append(Differences(model, optimizers, settings, dtype))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


def _share_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Under AdamW, experts follow their summed gradient until they branch, and then their own just as much."""
    for group in optimizer.param_groups:
        for bank in (parameter for parameter in group["params"] if parameter.ndim == 3):
            total = placed_like(bank, whole(bank.grad).sum(0).expand(bank.shape))
            bank.grad.mul_(len(bank) * group["branched"]).add_(total)


def describe_optimizer(settings: Settings, resumed: bool) -> str:
    adamw = f"AdamW at a peak rate of {settings.learning_rate:g}"
    used = adamw if settings.optimizer == "adamw" else f"Muon at {settings.muon_learning_rate:g}, and {adamw}"
    state = "with its stored state" if resumed else "with fresh state"
    return f"The optimizer is {used}, {state}. --set optimizer=muon or adamw chooses."


def rate_factor(start: float, end: float, settings: Settings) -> float:
    """For a step that runs from share `start` of the budget to `end`: warm up, hold, then fall to 0."""
    rising = end / settings.warmup_share if settings.warmup_share else 1.0
    falling = (1 - start) / settings.decay_share if settings.decay_share else 1.0
    return min(1.0, rising, falling)
