"""Qwen2-MoE and Qwen1.5-MoE: Qwen2's attention, Qwen3-MoE's experts, and a gated shared expert beside them."""

import re
from typing import Any

from bypath.checkpoint.arch.base import FULL, SLIDING
from bypath.checkpoint.arch.qwen2 import slides
from bypath.checkpoint.arch.qwen3_moe import Qwen3Moe
from bypath.fields import ModelFields


class Qwen2Moe(Qwen3Moe):
    defaults = Qwen3Moe.defaults | {
        **{"intermediate_size": 5632, "num_key_value_heads": 16, "qkv_bias": True},
        **{"num_experts": 60, "num_experts_per_tok": 4},
        **{"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "max_window_layers": 28},
    }
    layer_types = (FULL, SLIDING)
    renamed_fields = Qwen3Moe.renamed_fields | {
        "qkv_bias": "qkv_bias",
        "shared_expert_intermediate_size": "shared_expert_intermediate_size",
    }

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qk_norm": False, "output_bias": False, "shared_expert_gate": True}

    def window(self) -> None:
        """Only some layers slide."""

    def usual_type(self, layer: int) -> str:
        is_early = layer < self.settings["max_window_layers"]
        return SLIDING if slides(self.settings) and is_early and layer % 2 == 0 else FULL

    def stored_name(self, name: str) -> str:
        return shared_expert_name(name, self.config) or super().stored_name(name)


def shared_expert_name(name: str, config: ModelFields) -> str | None:
    """Qwen's, if our tensor belongs to a dense FFN that stands beside experts."""
    dense = re.fullmatch(r"(model\.layers\.(\d+)\.mlp)\.(\w+)\.weight", name)
    if not dense or not config.has_token_experts(int(dense[2])):
        return None
    part = "shared_expert_gate" if dense[3] == "router" else f"shared_expert.{dense[3]}"
    return f"{dense[1]}.{part}.weight"


ARCHITECTURE = Qwen2Moe
