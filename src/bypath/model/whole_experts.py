"""Experts that are whole models: every matrix is a shared one plus the difference of the plan's expert.

The two are summed before the product, so a token costs what it does in the dense twin. Where `experts` is an argument,
it has one entry for each token, or a single one that serves them all.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.devices import to_device
from bypath.model.segments import Segments, owners


class ExpertLinear(nn.Linear):
    """`weight` is the shared matrix, so an adapter that is merged into it reaches every expert."""

    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias)
        self.differences = nn.Parameter(torch.zeros(experts, outputs, inputs))

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:  # type: ignore[override]
        if experts.numel() <= 1:
            return F.linear(x, self.matrix(experts.flatten()), self.bias)
        return self._by_expert(x.flatten(0, -2), experts.flatten()).unflatten(0, x.shape[:-1])

    def matrix(self, expert: Tensor) -> Tensor:
        """`expert` has one entry. With none, the differences still get their gradient, of zero."""
        return self.weight + self.differences.index_select(0, to_device(expert, self.weight.device)).sum(0)

    @torch.compiler.disable  # the groups have other sizes at every step
    def _by_expert(self, x: Tensor, experts: Tensor) -> Tensor:
        found = list(groups(experts, x.device))
        outputs = [F.linear(x[tokens], self.matrix(expert), self.bias) for expert, tokens in found]
        return torch.cat(outputs)[torch.cat([tokens for _, tokens in found]).argsort()]


class ExpertEmbeddings(nn.Module):
    """The differences alone, so that they can also be added to embeddings that a caller gives."""

    def __init__(self, config: BypathConfig) -> None:
        super().__init__()
        self.differences = nn.Parameter(torch.zeros(config.num_experts, config.vocab_size, config.hidden_size))

    def forward(self, ids: Tensor, experts: Tensor) -> Tensor:
        rows = ids + self.differences.shape[1] * to_device(experts, ids.device)
        return F.embedding(rows, self.differences.flatten(0, 1))


def linear(config: BypathConfig, inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    if config.has_whole_experts():
        return ExpertLinear(config.num_experts, inputs, outputs, bias)
    return nn.Linear(inputs, outputs, bias)


def own_experts(config: BypathConfig, chosen: Any, segments: Segments) -> tuple[Tensor, ...]:
    """What each `linear` takes beside its input. `chosen` is [documents, 1], or [1, 1] if all have the same expert."""
    if not config.has_whole_experts():
        return ()
    return (chosen[0] if len(chosen) == 1 else chosen[owners(segments.lengths, chosen.device), 0],)


def groups(experts: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Any]]:
    """Each expert in use, and the index of its tokens."""
    if len(experts) == 1:
        yield experts, slice(None)
        return
    for expert in (experts := experts.cpu()).unique():
        yield expert[None], to_device((experts == expert).nonzero()[:, 0], device)
