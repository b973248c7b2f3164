"""Muon for the blocks' matrices, experts included, and AdamW for the rest.

torch.optim.Muon takes only 2-D parameters and iterates in bfloat16, which is slow on most CPUs, hence our own.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bypath.model.causal_lm import BypathForCausalLM
from bypath.train.settings import Settings
from bypath.train.sharding import placed_like, whole

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
MOMENTUM = 0.95
OWN_MOMENTUM = 0.6  # from one of an expert's own moves to the next
OWN_WARM_MOVES = 4


class Move(NamedTuple):
    parameter: Tensor
    update: Tensor  # of the parameter's shape, or of one expert's if it moves the whole bank alike
    rate: float


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, then each matrix's update made nearly orthogonal. A bank of experts is a stack of matrices.

    A group with a `period` gathers momentum at every step, but moves only once a period, and that many times as far.

    In a group with an `own_rate`, each expert of a bank is a shared matrix plus a difference of its own, and only
    their sum is stored. The shared part follows the sum of all the experts' gradients, just as a dense FFN would. Once
    the group has `branched`, each difference also follows its own expert's gradient, once every `own_period` steps.
    """

    def __init__(self, parameters: Iterable[Any], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        own = {"own_rate": 0.0, "own_period": 1, "branched": True}
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "period": 1, **own})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        moves = []
        for group in self.param_groups:
            for parameter in group["params"]:
                is_bank = group["own_rate"] and parameter.ndim == 3
                moves += self._move(parameter, whole(parameter.grad).sum(0) if is_bank else parameter.grad, group)
                if is_bank and group["branched"]:
                    moves += self._own_move(parameter, group)
        alike = defaultdict(list)
        for move in moves:
            alike[tuple(sorted(move.update.shape[-2:]))].append(move)
        for same_shape in alike.values():
            self._apply(same_shape)

    def _move(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> list[Move]:
        state = self.state[parameter]
        if not state:
            state.update(momentum=torch.zeros_like(grad), step=torch.zeros((), dtype=torch.int64))
        state["momentum"].lerp_(grad, 1 - MOMENTUM)
        if int(state["step"].add_(1)) % group["period"]:
            return []
        rate = group["lr"] * group["period"]
        if group["weight_decay"]:
            parameter.mul_(1 - rate * group["weight_decay"])
        return [Move(parameter, whole(grad.lerp(state["momentum"], MOMENTUM)), rate)]

    def _own_move(self, bank: Any, group: dict[str, Any]) -> list[Move]:
        state = self.state[bank]
        if "own_momentum" not in state:
            state.update(own_momentum=torch.zeros_like(bank), own_step=torch.zeros(()))
        state["own_momentum"].add_(bank.grad)
        moves, waiting = divmod(int(state["own_step"].add_(1)), group["own_period"])
        if waiting:
            return []
        # Muon ignores the update's scale, so it does not matter that this decays before it is used.
        update = whole(state["own_momentum"].mul_(OWN_MOMENTUM))
        return [Move(bank, update, group["lr"] * group["own_rate"] * min(1.0, moves / OWN_WARM_MOVES))]

    def _apply(self, moves: list[Move]) -> None:
        """All have one shape or its transpose, so that one batched iteration serves them."""
        stacks = [move.update.reshape(-1, *move.update.shape[-2:]) for move in moves]
        wide = [(stack.mT if _is_tall(stack) else stack).to(self.dtype) for stack in stacks]
        directions = orthogonalise(torch.cat(wide)).split([len(stack) for stack in stacks])
        for (parameter, update, rate), direction in zip(moves, directions):
            stretch = max(1, update.shape[-2] / update.shape[-1]) ** 0.5
            direction = (direction.mT if _is_tall(update) else direction).reshape(update.shape)
            direction = direction.to(parameter.dtype, memory_format=torch.contiguous_format)
            parameter.sub_(placed_like(parameter, direction.expand(parameter.shape)), alpha=rate * stretch)


def _is_tall(matrices: Tensor) -> bool:
    return matrices.shape[-2] > matrices.shape[-1]


def orthogonalise(matrices: Tensor) -> Tensor:
    """[count, rows, columns] with every singular value pushed towards 1. No matrix may be tall."""
    a, b, c = NEWTON_SCHULZ
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).contiguous()
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def build_optimizers(model: BypathForCausalLM, settings: Settings, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    routed_layers = tuple(f"model.layers.{layer}." for layer in model.config.depth_layers or ())
    branches = model.config.has_clusters()
    matrices, routed, others = [], [], []
    for name, value in model.named_parameters():
        if "_proj" not in name or value.ndim == 1:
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
    optimizers.append(torch.optim.AdamW(groups, settings.learning_rate or 0, betas=(0.9, 0.95), fused=True))
    if branches and settings.optimizer != "muon":
        optimizers[0].register_step_pre_hook(_share_gradients)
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
