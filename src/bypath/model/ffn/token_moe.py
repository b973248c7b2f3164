"""Experts that each token chooses in each layer, as in Mixtral, and the rule by which a response sticks to a plan."""

from typing import NamedTuple

import torch
from torch import Tensor

from bypath.config import BypathConfig
from bypath.model.context import Choices, Context
from bypath.model.ffn.base import ExpertBank, FfnOutput
from bypath.model.layers import Router
from bypath.spec import ALWAYS_RUN, BONUS_DEVIATIONS, PLAN_DECAY, FfnSpec


class TokenExperts(NamedTuple):
    experts: Tensor  # [rows, columns, experts_per_token], best first; 0 on padding
    weights: Tensor


class TokenRouter(Router):
    balance_bias: Tensor | None  # on the ranking only

    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__(spec.experts, config.hidden_size)
        bias = torch.empty(spec.experts, dtype=torch.float32) if spec.router and spec.router.has_bias else None
        self.register_buffer("balance_bias", bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, experts] logits, and what the experts are ranked by."""
        logits = self.score(x)
        return logits, logits if self.balance_bias is None else logits + self.balance_bias


class StickyPlan:
    """One sequence's plan in one layer: the experts that its recent tokens used most. It lives on the host."""

    def __init__(self, spec: FfnSpec, size: int, stickiness: float, prompt_length: int) -> None:
        self.spec, self.size, self.stickiness, self.prompt_length = spec, size, stickiness, prompt_length
        self.members, self.worth = torch.ones(spec.experts, dtype=torch.bool), torch.zeros(spec.experts)
        self.position = 0

    def choose(self, exact: Tensor, logits: Tensor, ranking: Tensor, scores: Tensor) -> Tensor:
        """The next token's experts. In the prompt they are the `exact` ones. Later, the plan's members rank higher."""
        chosen = exact
        if self.position >= self.prompt_length:
            kept = exact[: min(ALWAYS_RUN, self.spec.top_k - 1)]
            ranking = ranking + self.stickiness * BONUS_DEVIATIONS * logits.std(correction=0) * self.members
            chosen = torch.cat([kept, _best(ranking.index_fill(0, kept, -torch.inf), self.spec.top_k - len(kept))])
        self.update(chosen, scores[chosen])
        return chosen

    def update(self, chosen: Tensor, weights: Tensor) -> None:
        """Take in one token. What it chose joins the plan, and the members of least worth make room."""
        self.worth = (self.worth * PLAN_DECAY).index_add(0, chosen, weights)
        self.position += 1
        if self.position >= self.prompt_length:
            by_worth, standing = _best(self.worth, self.spec.experts), self.members.int().index_fill(0, chosen, 2)
            staying = by_worth[_best(standing[by_worth], self.size)]
            self.members = torch.zeros_like(self.members).index_fill(0, staying, True)


class TokenMoe(ExpertBank):
    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__(config, spec)
        self.router = TokenRouter(config, spec)
        self.top_k, self.normalise = spec.top_k, bool(spec.router and spec.router.normalise_top_k)

    def forward(self, x: Tensor, context: Context) -> FfnOutput:
        """A document's sticky plan moves on with its tokens."""
        (logits, ranking), plans = self.router(x), context.plan.sticky
        experts = _best(ranking, self.top_k)
        # What each expert would weigh. An expert that a plan brings in is weighed on the exact choice's scale too.
        scores = (logits - (logits.gather(1, experts) if self.normalise else logits).logsumexp(1, keepdim=True)).exp()
        if plans and any(plans):
            owners = [plan for plan, length in zip(plans, context.segments.lengths) for _ in range(length)]
            tokens = zip(owners, experts.cpu(), *torch.stack([logits, ranking, scores]).detach().cpu())
            experts = torch.stack([plan.choose(*rest) if plan else rest[0] for plan, *rest in tokens]).to(x.device)
        weights = scores.gather(1, experts)
        return FfnOutput(self.run(x, experts, weights.to(x.dtype)), Choices(experts, weights))


def _best(values: Tensor, count: int) -> Tensor:
    """The indices of the largest along the last axis. Unlike with topk, the lower index wins a tie."""
    return values.detach().argsort(dim=-1, descending=True, stable=True)[..., :count]


FFN = TokenMoe
