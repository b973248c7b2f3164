"""Qwen2-MoE and Qwen1.5-MoE: Qwen2's attention, Qwen3-MoE's experts, and a gated shared expert beside them."""

import re
from typing import Any

from bypath.checkpoint.arch.qwen3_moe import Qwen3Moe


class Qwen2Moe(Qwen3Moe):
    defaults = Qwen3Moe.defaults | {
        **{"intermediate_size": 5632, "num_key_value_heads": 16, "qkv_bias": True},
        **{"num_experts": 60, "num_experts_per_tok": 4},
        **{"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    }
    renamed_fields = Qwen3Moe.renamed_fields | {
        "qkv_bias": "qkv_bias",
        "shared_expert_intermediate_size": "shared_expert_intermediate_size",
    }

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qk_norm": False, "output_bias": False, "shared_expert_gate": True}

    def stored_name(self, name: str) -> str:
        dense = re.fullmatch(r"(model\.layers\.(\d+)\.mlp)\.(\w+)\.weight", name)
        if not dense or not self.config.has_token_experts(int(dense[2])):
            return super().stored_name(name)
        part = "shared_expert_gate" if dense[3] == "router" else f"shared_expert.{dense[3]}"
        return f"{dense[1]}.{part}.weight"


ARCHITECTURE = Qwen2Moe
