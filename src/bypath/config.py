"""The torch model's config, validated on construction, and presets for the published shapes."""

from typing import TYPE_CHECKING, Any, Self

from transformers import PreTrainedConfig

from bypath.errors import UsageError, check_choice
from bypath.fields import ModelFields


class BypathConfig(ModelFields, PreTrainedConfig):
    """`ModelFields` lists its fields, and docs/model.md explains them."""

    model_type = "bypath"
    keys_to_ignore_at_inference = [
        *("cache", "hidden_states", "plan", "routes", "token_experts", "cross_entropy", "scored_tokens"),
        *("router_losses", "weighted_router_losses", "router_metrics"),
    ]

    if TYPE_CHECKING:  # transformers lets it take any further setting

        def __init__(self, **settings: Any) -> None: ...

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.rope_parameters, dict | None):
            raise UsageError('rope_parameters must be an object, such as {"rope_theta": 10000}.')
        super().__post_init__(**kwargs)
        self.check()

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """A published shape: "slmoe-25m", "q-50m" or "qmod-50m"."""
        check_choice("preset", name, PRESETS)
        return cls(**PRESETS[name] | changes)


_Q_50M = {
    "vocab_size": 32768,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 10,
    "head_dim": 64,
    "rope_theta": 10000.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "q-50m": _Q_50M,
    "qmod-50m": _Q_50M | {"depth_layers": [1, 3, 5, 7, 9]},
    "slmoe-25m": {
        "intermediate_size": 0,
        "num_experts": 64,
        "experts_per_plan": 13,
        "expert_intermediate_size": 56,
        "embedding_scale": 16.0,
        "scale_residual_init": True,
        "rope_theta": 100000.0,
    },
}
