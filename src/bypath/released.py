"""What the first release offered and today's code has no use for, kept for the programs written against it."""

from types import SimpleNamespace
from typing import Any

SAME_NAMES = (
    *("vocab", "hidden", "heads", "kv_heads", "head_dim"),
    *("ffn_weights", "block_weights", "weights_used", "flops", "dense_flops", "flops_per_token"),
)


def shape_of(config: Any) -> SimpleNamespace:
    """The config's spec, under the names that `BypathConfig.shape` had."""
    spec, layers = config.spec(), range(config.num_hidden_layers)
    return SimpleNamespace(
        **{name: getattr(spec, name) for name in SAME_NAMES},
        layers=len(layers),
        routed=[layer.routed for layer in spec.layers],
        dropped=[layer.dropped for layer in spec.layers],
        shared_widths=[config.shared_width(layer) for layer in layers],
        experts=spec.planned_experts,
        experts_per_plan=spec.experts_per_plan,
        expert_width=config.expert_intermediate_size,
        pools=[config.pool_width(layer) for layer in layers],
        chosen=config.neurons_per_plan or [0] * len(layers),
        correction_rank=config.correction_rank,
        bypass_rank=config.bypass_rank,
        bypass_weights=lambda layer: 2 * spec.hidden * spec.layers[layer].bypass_rank,
    )
