"""Muon for the blocks' matrices, experts included, and AdamW for the rest.

torch.optim.Muon takes only 2-D parameters and iterates in bfloat16, which is slow on most CPUs, hence our own.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bypath.model.causal_lm import BypathForCausalLM
from bypath.train.settings import Settings
from bypath.train.sharding import placed_like, whole

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, then each matrix's update made nearly orthogonal. A bank of experts is a stack of matrices.

    A group with a `period` gathers momentum at every step, but moves only once a period, and that many times as far.
    """

    def __init__(self, parameters: Iterable[Any], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "period": 1})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(momentum=torch.zeros_like(parameter), step=torch.zeros((), dtype=torch.int64))
                state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
                if state["step"].add_(1) % group["period"] == 0:
                    alike[parameter.shape].append(parameter)
            for parameters in alike.values():
                self._move(parameters, group["lr"] * group["period"], group["weight_decay"])

    def _move(self, parameters: list[Any], rate: float, weight_decay: float) -> None:
        """All have one shape, so that one batched iteration serves them."""
        updates = torch.stack([whole(each.grad.lerp(self.state[each]["momentum"], MOMENTUM)) for each in parameters])
        directions = orthogonalise(updates.flatten(0, -3).to(self.dtype)).reshape(updates.shape)
        stretch = max(1, updates.shape[-2] / updates.shape[-1]) ** 0.5
        for parameter, direction in zip(parameters, directions):
            parameter.mul_(1 - rate * weight_decay).sub_(placed_like(parameter, direction), alpha=rate * stretch)


def orthogonalise(matrices: Tensor) -> Tensor:
    """[count, rows, columns] with every singular value pushed towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).contiguous()
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def build_optimizers(model: BypathForCausalLM, settings: Settings, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    routed_layers = tuple(f"model.layers.{layer}." for layer in model.config.depth_layers or ())
    matrices, routed, others = [], [], []
    for name, value in model.named_parameters():
        if "_proj" not in name or value.ndim == 1:
            others.append(value)
        elif ".experts." in name or name.startswith(routed_layers):
            routed.append(value)
        else:
            matrices.append(value)
    groups: list[dict[str, Any]] = [{"params": others, "weight_decay": 0.0}]
    optimizers: list[torch.optim.Optimizer] = []
    if settings.optimizer == "muon":
        # A routed matrix sees only some of the tokens: its gradient is noisier, and its update dearer for each of them.
        rate = settings.muon_learning_rate or 0
        slow = {"params": routed, "lr": rate * (settings.routed_rate or 1), "period": settings.routed_period or 1}
        optimizers.append(Muon([{"params": matrices}, slow], rate, settings.weight_decay, dtype))
    else:
        groups.append({"params": matrices + routed, "weight_decay": settings.weight_decay})
    optimizers.append(torch.optim.AdamW(groups, settings.learning_rate or 0, betas=(0.9, 0.95), fused=True))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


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
