"""Experts that each token chooses in each layer, as in Mixtral, and the rule by which a response sticks to a plan."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Choices, Context
from bypath.model.ffn.base import ExpertBank, FfnOutput
from bypath.model.layers import RMSNorm, Router, unit_rms
from bypath.spec import ALWAYS_RUN, BONUS_DEVIATIONS, PLAN_DECAY, SIGMOID_EPS, FfnSpec, RouterSpec


class TokenExperts(NamedTuple):
    experts: Tensor  # [rows, columns, experts_per_token], best first; 0 on padding
    weights: Tensor


class TokenRouter(Router):
    balance_bias: Tensor | None  # on the ranking only

    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__(spec.experts, config.hidden_size)
        self.spec, self.eps = spec.router or RouterSpec(), config.rms_norm_eps
        bias = torch.empty(spec.experts, dtype=torch.float32) if self.spec.has_bias else None
        self.register_buffer("balance_bias", bias)
        self.bias = nn.Parameter(torch.empty(spec.experts)) if self.spec.logit_bias else None
        self.gain = nn.Parameter(torch.empty(config.hidden_size)) if spec.norms_its_input else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, experts] affinities, which are the logits or their sigmoids, and what the experts are ranked by."""
        logits = self.score(x if self.gain is None else unit_rms(x, self.eps) * self.gain * x.shape[1] ** -0.5)
        logits = logits if self.bias is None else logits + self.bias
        affinities = logits.sigmoid() if self.spec.sigmoid else logits
        return affinities, affinities if self.balance_bias is None else affinities + self.balance_bias

    def weigh(self, affinities: Tensor, exact: Tensor) -> Tensor:
        """What each expert would weigh. One that a plan brings in is weighed on the scale of the `exact` choice too."""
        counted = affinities.gather(1, exact) if self.spec.normalise_top_k else affinities
        if not self.spec.sigmoid:
            return (affinities - counted.logsumexp(1, keepdim=True)).exp()
        return affinities / (counted.sum(1, keepdim=True) + SIGMOID_EPS) if self.spec.normalise_top_k else affinities


class StickyPlan:
    """One sequence's plan in one layer: the experts that its recent tokens used most. It lives on the host."""

    def __init__(self, spec: FfnSpec, size: int, stickiness: float, prompt_length: int) -> None:
        self.spec, self.size, self.stickiness, self.prompt_length = spec, size, stickiness, prompt_length
        self.members, self.worth = torch.ones(spec.experts, dtype=torch.bool), torch.zeros(spec.experts)
        self.position = 0

    def choose(self, exact: Tensor, affinities: Tensor, ranking: Tensor, scores: Tensor) -> Tensor:
        """The next token's experts. In the prompt they are the `exact` ones. Later, the plan's members rank higher."""
        chosen = exact
        if self.position >= self.prompt_length:
            kept = exact[: min(ALWAYS_RUN, self.spec.top_k - 1)]
            ranking = ranking + self.stickiness * BONUS_DEVIATIONS * affinities.std(correction=0) * self.members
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
        if spec.own_norms:
            self.input_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.output_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.expert_scales = nn.Parameter(torch.empty(spec.experts))

    def expert_input(self, x: Tensor) -> Tensor:
        return self.input_norm(x) if self.spec.own_norms else x

    def forward(self, x: Tensor, context: Context) -> FfnOutput:
        """A document's sticky plan moves on with its tokens."""
        (affinities, ranking), plans = self.router(x), context.plan.sticky
        experts = _best(ranking, self.spec.top_k)
        scores = self.router.weigh(affinities, experts)
        if plans and any(plans):
            owners = [plan for plan, length in zip(plans, context.segments.lengths) for _ in range(length)]
            tokens = zip(owners, experts.cpu(), *torch.stack([affinities, ranking, scores]).detach().cpu())
            experts = torch.stack([plan.choose(*rest) if plan else rest[0] for plan, *rest in tokens]).to(x.device)
        weights = scores.gather(1, experts)
        scaled = weights * self.router.spec.scale * (self.expert_scales[experts] if self.spec.own_norms else 1)
        output = self.run(self.expert_input(x), experts, scaled.to(x.dtype))
        return FfnOutput(self.output_norm(output) if self.spec.own_norms else output, Choices(experts, weights))


def _best(values: Tensor, count: int) -> Tensor:
    """The indices of the largest along the last axis. Unlike with topk, the lower index wins a tie."""
    return values.detach().argsort(dim=-1, descending=True, stable=True)[..., :count]


FFN = TokenMoe
