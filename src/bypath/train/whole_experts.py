"""Training experts that are whole models, at the cost of a dense step.

All the rows of a step have one plan. The gradient of that expert's difference is then the shared matrix's own, so the
backward pass is the dense twin's, and only the optimizer does more.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bypath.model.causal_lm import BypathForCausalLM
from bypath.tensors import differences_name
from bypath.train.batches import Batch, Batches
from bypath.train.muon import Move, apply_moves
from bypath.train.settings import Settings
from bypath.train.sharding import local_expert, whole

WINDOW_STEPS = 512  # whose rows are sorted by plan. Only the steps on the edge between two plans mix them
OWN_MOMENTUM = 0.75
WARM_MOVES = 5
ADAM_SHARE = 0.45  # of `own_rate`, for the matrices that AdamW moves


def trains_by_plan(settings: Settings) -> bool:
    """Rows can be sorted by plan if each is one document whose plan reads the whole text before it."""
    is_whole = settings.model.get("whole_experts") and settings.model.get("num_experts") and not settings.lora
    return bool(is_whole and settings.plan_from_lead) and not (settings.conversations or settings.short_prefix_share)


class PlanBatches:
    """The rows that the dense twin takes, in another order."""

    def __init__(self, batches: Batches, votes: Tensor) -> None:
        self.batches, self.votes = batches, votes.cpu().numpy()
        self._first: int | None = None

    def at(self, step: int, branched_at: int | None) -> Batch:
        """Until they branch the experts are all alike, so any of them serves."""
        if branched_at is None:
            return replace(self.batches.at(step), expert=0)
        first = step - (step - branched_at) % WINDOW_STEPS
        if first != self._first:
            self._first, (self._starts, self._experts) = first, self._sorted(first)
        return replace(self.batches.at(step, self._starts[step - first]), expert=int(self._experts[step - first]))

    def plans(self, starts: np.ndarray) -> np.ndarray:
        return self.votes[self.batches.leads(starts)].sum(1).argmax(1)

    def _sorted(self, first: int) -> tuple[np.ndarray, np.ndarray]:
        """[steps, rows] where each row starts, and [steps] the experts, whose turns are spread evenly."""
        starts = np.stack([self.batches.starts(step) for step in range(first, first + WINDOW_STEPS)])
        plans = np.concatenate([*map(self.plans, starts)])
        order: np.ndarray = plans.argsort(kind="stable").reshape(starts.shape)
        experts = plans[order[:, order.shape[1] // 2]]
        turn = np.arange(WINDOW_STEPS) - np.searchsorted(experts, experts)
        steps = ((turn + 0.5) / np.bincount(experts)[experts]).argsort(kind="stable")
        return starts.flatten()[order[steps]], experts[steps]


class Differences(torch.optim.Optimizer):
    """Moves the differences of one `expert`, after the other optimizers have moved the shared matrices.

    Where Muon moves the shared matrix, the expert has a short momentum of its own. Where AdamW does, the expert takes a
    plain step that is scaled by AdamW's second moments, which all the experts' steps have gone into.
    """

    def __init__(
        self, model: BypathForCausalLM, others: list[torch.optim.Optimizer], settings: Settings, dtype: torch.dtype
    ) -> None:
        named, self.adamw, self.dtype = dict(model.named_parameters()), others[-1], dtype
        banks = {value: named[own] for name, value in named.items() if (own := differences_name(name)) in named}
        groups = []
        for optimizer in others:
            for group in optimizer.param_groups:
                rate = group["lr"] * (settings.own_rate or 0) * (ADAM_SHARE if optimizer is self.adamw else 1)
                params = [banks[shared] for shared in group["params"] if shared in banks]
                period = group.get("period", 1) * (settings.own_period or 1)
                groups.append({"params": params, "lr": rate, "period": period, "is_muon": optimizer is not self.adamw})
        super().__init__(groups, {"expert": 0, "branched": False})
        self._shared = {bank: shared for shared, bank in banks.items()}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        moves = []
        for group in (group for group in self.param_groups if group["branched"]):
            for bank in group["params"]:
                moves += self._move(bank, group)
        apply_moves(moves, self.dtype)

    def _move(self, bank: Tensor, group: dict[str, Any]) -> list[Move]:
        state, shared, expert = self.state[bank], self._shared[bank], group["expert"]
        if not state:
            state["turns"] = torch.zeros(len(bank))
            state |= {"momentum": torch.zeros_like(bank)} if group["is_muon"] else {}
        turns = int(state["turns"][expert].add_(1))
        rate, grad = group["lr"] * min(1.0, turns / WARM_MOVES), whole(shared.grad)
        squares = None if group["is_muon"] else whole(self.adamw.state[shared]["exp_avg_sq"])
        if (own := local_expert(bank, expert)) is None:
            return []
        if squares is not None:
            own.addcmul_(grad, squares.add(self.adamw.defaults["eps"] ** 2).rsqrt_(), value=-rate)
            return []
        momentum: Any = local_expert(state["momentum"], expert)
        momentum.lerp_(grad, 1 - OWN_MOMENTUM)
        return [] if turns % group["period"] else [Move(own, momentum, rate * group["period"] ** 0.5)]
