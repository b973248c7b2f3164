"""A model's dimensions and what they cost. Free of torch, so that the engine shares it.

A multiply and an add are two FLOPs. Only matrix products count: norms, rotations and softmax do not.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bypath.errors import UsageError, check_number


@dataclass(frozen=True)
class Shape:
    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    shared_widths: Sequence[int]  # for each layer, the part of the FFN that is always on
    routed: Sequence[bool]  # for each layer
    experts: int
    experts_per_plan: int
    expert_width: int

    @property
    def layers(self) -> int:
        return len(self.routed)

    def block_weights(self, layer: int, experts: int) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden * (attention + 3 * (self.shared_widths[layer] + experts * self.expert_width))

    def flops(self, tokens: int, ran: Sequence[float], predictions: int) -> float:
        """For one sequence of `tokens`, of which layer i ran `ran[i]`."""
        routers = 2 * self.hidden * tokens * sum(self.routed)
        return self._stack_flops(ran, predictions, self.experts_per_plan) + routers

    def dense_flops(self, tokens: int, predictions: int) -> float:
        """For the same sequence with nothing skipped: every block and every expert."""
        return self._stack_flops([tokens] * self.layers, predictions, self.experts)

    def flops_per_token(self, context: int, capacity: float) -> float:
        """The mean over a full context in which each routed layer runs its capacity."""
        ran = [context * (capacity if routed else 1) for routed in self.routed]
        return self.flops(context, ran, context) / context

    def _stack_flops(self, ran: Sequence[float], predictions: int, experts: int) -> float:
        blocks = sum(2 * count * self.block_weights(layer, experts) for layer, count in enumerate(ran))
        attention = sum(2 * self.heads * self.head_dim * count * (count + 1) for count in ran)
        return blocks + attention + 2 * predictions * self.hidden * self.vocab


def threshold_for_share(quantiles: np.ndarray | None, share: float) -> float:
    """The score that `share` of tokens pass, given evenly spaced quantiles of a router's scores."""
    check_number("share", share, most=1)
    if quantiles is None or quantiles[0] == quantiles[-1]:
        raise UsageError(
            "Another share needs depth routers that were trained with depth_tracking; this model has none."
        )
    if share in (0, 1):
        return np.inf if share == 0 else -np.inf
    return float(np.interp(1 - share, np.linspace(0, 1, len(quantiles)), quantiles))
