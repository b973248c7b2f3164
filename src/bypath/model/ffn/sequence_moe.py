"""Experts chosen once for each document: the planner that chooses, and the bank that runs a plan.

A plan is data. The bank does not know how it was made.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.config import BypathConfig
from bypath.model.context import Context
from bypath.model.ffn.base import ExpertBank, FfnOutput, swiglu
from bypath.model.layers import ExactBuffers, RMSNorm, Router
from bypath.model.segments import Segments, is_uniform, owners
from bypath.spec import FfnSpec


class Plan(NamedTuple):
    experts: Tensor  # [documents, experts_per_plan], best first
    weights: Tensor  # [documents, experts_per_plan], summing to 1
    logits: Tensor  # [documents, num_experts]
    prefix: Tensor  # [documents] the plan depends on no token after this many

    def take(self, documents: Tensor) -> Self:
        return type(self)(*(part[documents.to(part.device)] for part in self))


class Planner(Router):
    """Chooses from the mean of up to `plan_prefix` normed embeddings."""

    balance_bias: Tensor | None

    def __init__(self, config: BypathConfig) -> None:
        super().__init__(config.num_experts, config.hidden_size)
        self.config = config
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        bias = torch.empty(config.num_experts, dtype=torch.float32) if config.balance_bias_rate else None
        self.register_buffer("balance_bias", bias)

    def forward(self, embeds: Tensor, segments: Segments, plan_tokens: Tensor | int | None = None) -> Plan:  # type: ignore[override]
        """`plan_tokens` says how many leading tokens of each document the plan may read."""
        places, prefix = _read_places(self.config, segments, plan_tokens)
        read = self.norm(F.pad(embeds, (0, 0, 0, 1))[places].float())
        summary = read.sum(1) / prefix.clamp(1, places.shape[1])[:, None]
        if self.training and self.config.plan_jitter:
            summary = summary * (1 + self.config.plan_jitter * (2 * torch.rand_like(summary) - 1))

        logits = self.score(summary)
        ranking = logits if self.balance_bias is None else logits + self.balance_bias
        return _best_experts(self.config, logits, ranking, prefix)


class ClusterPlanner(ExactBuffers):
    """Chooses by the mean of up to `plan_prefix` tokens' votes. They are fitted to the data, and never trained."""

    votes: Tensor
    balance_bias = None

    def __init__(self, config: BypathConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("votes", torch.empty(config.vocab_size, config.num_experts, dtype=torch.float32))

    def forward(self, ids: Tensor, segments: Segments, plan_tokens: Tensor | int | None = None) -> Plan:
        places, prefix = _read_places(self.config, segments, plan_tokens)
        read = self.votes[F.pad(ids, (0, 1))[places]] * (places < len(ids))[..., None]
        logits = read.sum(1) / prefix.clamp(1, places.shape[1])[:, None]
        return _best_experts(self.config, logits, logits, prefix)


def _read_places(config: BypathConfig, segments: Segments, plan_tokens: Tensor | int | None) -> tuple[Tensor, Tensor]:
    """[documents, plan_prefix] the tokens that each plan reads, and [documents] how far into its document that goes.

    Where a prefix is shorter than the window, the rest of the row points one past the last token.
    """
    window, sizes = config.plan_prefix, segments.sizes()
    prefix = sizes.clamp(max=window if plan_tokens is None else plan_tokens)
    if config.plan_reads == "first":
        prefix = prefix.clamp(max=window)
    starts = sizes.cumsum(0) - sizes
    ranks = prefix[:, None] - 1 - torch.arange(window, device=sizes.device)
    return torch.where(ranks >= 0, starts[:, None] + ranks, sum(segments.lengths)), prefix


def _best_experts(config: BypathConfig, logits: Tensor, ranking: Tensor, prefix: Tensor) -> Plan:
    experts = ranking.argsort(dim=-1, descending=True, stable=True)[:, : config.experts_per_plan]
    return Plan(experts, logits.gather(1, experts).softmax(-1), logits, prefix)


class SequenceMoe(ExpertBank):
    def __init__(self, config: BypathConfig, spec: FfnSpec) -> None:
        super().__init__(config, spec)
        self.scale = config.expert_output_scale

    def forward(self, x: Tensor, context: Context) -> FfnOutput:
        experts, weights = context.plan.experts, context.plan.weights
        assert experts is not None and weights is not None
        lengths, weights = context.segments.lengths, (weights * self.scale).to(x.dtype)
        # Gathering copies weights for each plan, which only pays when many tokens then share them.
        if self.update is None and is_uniform(lengths) and (self.training or lengths[0] >= self.gate_proj.shape[1]):
            return FfnOutput(self._by_plan(x, experts.to(x.device), weights))
        return FfnOutput(self.run(x, experts[owners(lengths, experts.device)], weights[owners(lengths, x.device)]))

    def _by_plan(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Each plan as one dense FFN: static shapes, three batched products."""
        plans, chosen, hidden = len(experts), experts.flatten(), x.shape[1]
        gate = self.gate_proj.index_select(0, chosen).view(plans, -1, hidden)  # [plans, width, hidden]
        up = self.up_proj.index_select(0, chosen).view(plans, -1, hidden)
        down = self.down_proj.index_select(0, chosen).unflatten(0, experts.shape)  # [plans, top_k, hidden, width]
        down = (down * weights[..., None, None]).transpose(1, 2).flatten(2)
        rows = x.view(plans, -1, hidden)
        return (swiglu(rows @ gate.mT, rows @ up.mT) @ down.mT).flatten(0, 1)


def expert_counts(plan: Plan) -> Tensor:
    """[num_experts] how many documents chose each; an empty document has no say."""
    votes = torch.zeros_like(plan.logits).scatter(1, plan.experts, 1.0)
    return (votes * (plan.prefix > 0)[:, None]).sum(0).detach()


def balance_loss(plan: Plan) -> Tensor:
    """1 when the documents use the experts evenly, and more when they agree."""
    counts, present = expert_counts(plan), plan.prefix > 0
    probabilities = (plan.logits.softmax(-1) * present[:, None]).sum(0) / present.sum().clamp(min=1)
    return len(counts) * (counts / counts.sum().clamp(min=1) * probabilities).sum()


def z_loss(plan: Plan) -> Tensor:
    """[documents] a penalty that keeps the planner's logits small."""
    return plan.logits.logsumexp(-1).square()


FFN = SequenceMoe
