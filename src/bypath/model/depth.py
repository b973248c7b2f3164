"""Depth routing: which tokens run a block (the selection), and how much of its change they take (the gate).

The top-k rule fills the capacity of each document exactly, but looks ahead. The threshold rule is causal.
"""

from fractions import Fraction
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.layers import LowRank, Router
from bypath.model.segments import Segments, is_uniform
from bypath.spec import QUANTILES, threshold_for_share

RULES = ("top_k", "threshold")


class Route(NamedTuple):
    scores: Tensor  # [rows, columns] float32; 0 on padding
    selected: Tensor  # [rows, columns] bool


class DepthRouter(Router):
    threshold: Tensor
    quantiles: Tensor | None

    def __init__(self, config: BypathConfig) -> None:
        super().__init__(1, config.hidden_size)
        self.raw_gate = config.depth_gate == "raw"
        # A fraction, because ceil(0.3 * 50) is 16 in float32 and ceil(0.28 * 25) is 8 in float64.
        self.capacity = Fraction(config.depth_capacity).limit_denominator(1_000_000).as_integer_ratio()
        self.register_buffer("threshold", torch.empty((), dtype=torch.float32))
        quantiles = torch.empty(QUANTILES, dtype=torch.float32) if config.depth_tracking else None
        self.register_buffer("quantiles", quantiles)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.score(hidden)[:, 0]

    def gate(self, scores: Tensor) -> Tensor:
        return scores if self.raw_gate else 2 * scores.sigmoid()

    def select(self, scores: Tensor, segments: Segments, rule: str) -> tuple[Tensor, list[int]]:
        """The numbers of the tokens that run, rising, and how many each document has."""
        if rule == "threshold":
            passed = (scores > self.threshold).cpu()  # the only wait for the device: the rest is counted on the host
            return passed.nonzero()[:, 0], segments.sum_by_document(passed).tolist()
        lengths = segments.lengths
        counts = [-(-length * self.capacity[0] // self.capacity[1]) for length in lengths]
        order = torch.arange(len(scores), device=scores.device)
        if is_uniform(lengths):
            return _best(scores.view(len(lengths), -1), order.view(len(lengths), -1), counts[0]).flatten(), counts
        documents = zip(scores.split(lengths), order.split(lengths), counts)
        return torch.cat([_best(*document) for document in documents]), counts

    @torch.no_grad()
    def track(self, scores: Tensor, rate: float) -> None:
        """Move the quantiles, and so the threshold, by `rate` towards those of one optimizer step's scores."""
        if self.quantiles is None or not len(scores):
            return
        ordered = scores.sort().values
        last = len(ordered) - 1
        self.quantiles.lerp_(ordered[torch.arange(QUANTILES, device=scores.device) * last // (QUANTILES - 1)], rate)
        self.threshold.lerp_(ordered[last - last * self.capacity[0] // self.capacity[1]], rate)

    def aim_at(self, share: float) -> None:
        quantiles = None if self.quantiles is None else self.quantiles.cpu().numpy()
        self.threshold.fill_(threshold_for_share(quantiles, share))


class Bypass(LowRank):
    """What a converted model adds to a token that skips a block: a linear guess at the block's change."""

    def __init__(self, config: BypathConfig) -> None:
        super().__init__(config.bypass_rank, config.hidden_size)
        self.bias = nn.Parameter(torch.empty(config.hidden_size))
        self.eps = config.rms_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.rms_norm(x.float(), x.shape[-1:], eps=self.eps).to(x.dtype)) + self.bias


def selection_loss(scores: Tensor, selected: Tensor) -> Tensor:
    """[tokens] binary cross-entropy that teaches a score's sign to predict the selection."""
    return F.softplus(scores) - selected * scores


def _best(scores: Tensor, order: Tensor, count: int) -> Tensor:
    # Stable, so that the earlier token wins a tie; then sorted by time, so that the causal mask still holds.
    chosen = scores.detach().argsort(dim=-1, descending=True, stable=True)[..., :count]
    return order.gather(-1, chosen.sort().values)
