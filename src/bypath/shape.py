"""A model's dimensions and what they cost, and the routing rules that the engine shares. Free of torch.

A multiply and an add are two FLOPs. Only matrix products count: norms, rotations and softmax do not.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bypath.errors import UsageError, check_number

PRIOR_TOKENS = 24  # a converted model plans as if this many tokens of its calibration text came with each prompt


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
    pools: Sequence[int]  # for each layer, the neurons that a converted model chooses from
    chosen: Sequence[int]  # for each layer, how many of them a plan holds
    correction_rank: int
    dropped: Sequence[bool]  # for each layer
    bypass_rank: int

    @property
    def layers(self) -> int:
        return len(self.routed)

    def ffn_weights(self, layer: int, whole: bool = False) -> int:
        """What a token uses under a plan or, if `whole`, with every expert and neuron."""
        if whole:
            return 3 * self.hidden * (self.shared_widths[layer] + self.experts * self.expert_width + self.pools[layer])
        neurons = self.shared_widths[layer] + self.experts_per_plan * self.expert_width + self.chosen[layer]
        return self.hidden * (3 * neurons + (2 * self.correction_rank + 1 if self.pools[layer] else 0))

    def block_weights(self, layer: int, whole: bool = False) -> int:
        return 2 * self.hidden * (self.heads + self.kv_heads) * self.head_dim + self.ffn_weights(layer, whole)

    def bypass_weights(self, layer: int) -> int:
        return 2 * self.hidden * self.bypass_rank * (self.routed[layer] or self.dropped[layer])

    def weights_used(self, tokens: int, ran: Sequence[float], prompt_ran: Sequence[float] = ()) -> float:
        """By the layers, summed over `tokens`, of which layer i ran `ran[i]`. A prompt runs the whole of a pool."""
        blocks = sum(count * self.block_weights(layer) for layer, count in enumerate(ran))
        routers = self.hidden * tokens * sum(self.routed)
        bypasses = sum((tokens - count) * self.bypass_weights(layer) for layer, count in enumerate(ran))
        pools = sum(
            count * (self.ffn_weights(layer, whole=True) - self.ffn_weights(layer))
            for layer, count in enumerate(prompt_ran)
        )
        return blocks + routers + bypasses + pools

    def flops(self, tokens: int, ran: Sequence[float], predictions: int, prompt_ran: Sequence[float] = ()) -> float:
        """For one sequence."""
        return 2 * self.weights_used(tokens, ran, prompt_ran) + self._attention_and_head(ran, predictions)

    def dense_flops(self, tokens: int, predictions: int) -> float:
        """For the same sequence with nothing skipped: every block and every expert."""
        blocks = sum(self.block_weights(layer, whole=True) for layer in range(self.layers))
        return 2 * tokens * blocks + self._attention_and_head([tokens] * self.layers, predictions)

    def flops_per_token(self, context: int, capacity: float) -> float:
        """The mean over a full context in which each routed layer runs its capacity."""
        ran = [
            0 if dropped else context * (capacity if routed else 1)
            for routed, dropped in zip(self.routed, self.dropped)
        ]
        return self.flops(context, ran, context) / context

    def _attention_and_head(self, ran: Sequence[float], predictions: int) -> float:
        attention = sum(2 * self.heads * self.head_dim * count * (count + 1) for count in ran)
        return attention + 2 * predictions * self.hidden * self.vocab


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
