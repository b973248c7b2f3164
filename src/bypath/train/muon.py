"""Muon, for matrices and for banks of them.

torch.optim.Muon takes only 2-D parameters and iterates in bfloat16, which is slow on most CPUs, hence our own.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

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
        apply_moves(moves, self.dtype)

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


def apply_moves(moves: list[Move], dtype: torch.dtype) -> None:
    """One batched iteration serves all that have one shape or its transpose."""
    by_shape = defaultdict(list)
    for move in moves:
        by_shape[tuple(sorted(move.update.shape[-2:]))].append(move)
    for alike in by_shape.values():
        stacks = [move.update.reshape(-1, *move.update.shape[-2:]) for move in alike]
        wide = [(stack.mT if _is_tall(stack) else stack).to(dtype) for stack in stacks]
        directions = orthogonalise(torch.cat(wide)).split([len(stack) for stack in stacks])
        for (parameter, update, rate), direction in zip(alike, directions):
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
