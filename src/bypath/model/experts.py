"""Experts chosen once for each document: the planner that chooses, and the bank that runs a plan.

A plan is data. The bank does not know how it was made.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.layers import RMSNorm, Router
from bypath.model.segments import Segments, is_uniform, owners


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

    def forward(self, embeds: Tensor, segments: Segments, plan_tokens: Tensor | int | None = None) -> Plan:
        """`plan_tokens` says how many leading tokens of each document the plan may read."""
        window = self.config.plan_prefix
        sizes = segments.sizes()
        prefix = sizes.clamp(max=window if plan_tokens is None else plan_tokens)
        if self.config.plan_reads == "first":
            prefix = prefix.clamp(max=window)
        starts = sizes.cumsum(0) - sizes
        ranks = prefix[:, None] - 1 - torch.arange(window, device=embeds.device)  # [documents, window]
        # Where a prefix is shorter than the window, the rest reads a row of zeros.
        places = torch.where(ranks >= 0, starts[:, None] + ranks, len(embeds))
        read = self.norm(F.pad(embeds, (0, 0, 0, 1))[places].float())
        summary = read.sum(1) / prefix.clamp(1, window)[:, None]
        if self.training and self.config.plan_jitter:
            summary = summary * (1 + self.config.plan_jitter * (2 * torch.rand_like(summary) - 1))

        logits = self.score(summary)
        ranking = logits if self.balance_bias is None else logits + self.balance_bias
        experts = ranking.argsort(dim=-1, descending=True, stable=True)[:, : self.config.experts_per_plan]
        return Plan(experts, logits.gather(1, experts).softmax(-1), logits, prefix)

    @torch.no_grad()
    def rebalance(self, counts: Tensor) -> None:
        """Favour the experts that one optimizer step chose less than the mean, and hold back the others."""
        if self.balance_bias is not None:
            self.balance_bias += self.config.balance_bias_rate * (counts.mean() - counts).sign()


class Experts(nn.Module):
    def __init__(self, config: BypathConfig) -> None:
        super().__init__()
        count, width, hidden = config.num_experts, config.expert_intermediate_size, config.hidden_size
        self.gate_proj = nn.Parameter(torch.empty(count, width, hidden))
        self.up_proj = nn.Parameter(torch.empty(count, width, hidden))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, width))
        self.scale = config.expert_output_scale

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor, lengths: list[int]) -> Tensor:
        """x is [tokens, hidden]; plan i, a row of `experts` and of `weights`, serves the next `lengths[i]` tokens."""
        # Gathering copies weights for each plan, which only pays when many tokens then share them.
        gather = is_uniform(lengths) and (self.training or lengths[0] >= self.gate_proj.shape[1])
        weights = (weights * self.scale).to(x.dtype)
        return self._by_plan(x, experts, weights) if gather else self._by_expert(x, experts, weights, lengths)

    def _by_plan(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Each plan as one dense FFN: static shapes, three batched products."""
        plans, chosen, hidden = len(experts), experts.flatten(), x.shape[1]
        gate = self.gate_proj.index_select(0, chosen).view(plans, -1, hidden)  # [plans, width, hidden]
        up = self.up_proj.index_select(0, chosen).view(plans, -1, hidden)
        down = (self.down_proj.index_select(0, chosen) * weights.view(-1, 1, 1)).mT.reshape(plans, -1, hidden)
        rows = x.view(plans, -1, hidden)
        return ((F.silu(rows @ gate.mT) * (rows @ up.mT)) @ down).flatten(0, 1)

    def _by_expert(self, x: Tensor, experts: Tensor, weights: Tensor, lengths: list[int]) -> Tensor:
        """Each expert in use reads its weights in place, for all the tokens that chose it."""
        plan_of_token = owners(lengths, x.device)
        chosen, token_weights = experts[plan_of_token], weights[plan_of_token]
        gate, up, down = self.gate_proj.unbind(), self.up_proj.unbind(), self.down_proj.unbind()
        mixed = torch.zeros_like(x)
        for expert in experts.unique().tolist():
            tokens, slots = (chosen == expert).nonzero(as_tuple=True)
            inner = F.silu(F.linear(x[tokens], gate[expert])) * F.linear(x[tokens], up[expert])
            change = F.linear(inner, down[expert]) * token_weights[tokens, slots, None]
            mixed.index_add_(0, tokens, change.to(x.dtype))
        return mixed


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
