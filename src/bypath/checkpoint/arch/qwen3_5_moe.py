"""The MoEs of Qwen3.5 and 3.6: token-routed experts beside a gated shared one."""

from typing import Any

from bypath.checkpoint.arch.base import GgufHeader, TokenMoeArchitecture
from bypath.checkpoint.arch.qwen2_moe import shared_expert_name
from bypath.checkpoint.arch.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35, TokenMoeArchitecture):
    defaults = {name: value for name, value in Qwen35.defaults.items() if name != "intermediate_size"} | {
        **{"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    }
    renamed_fields = {
        "num_experts": "num_token_experts",
        "num_experts_per_tok": "experts_per_token",
        "moe_intermediate_size": "token_expert_intermediate_size",
        "shared_expert_intermediate_size": "shared_expert_intermediate_size",
    }
    gguf_architecture = "qwen35moe"

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        return super().from_gguf(file, usual) | {
            "model_type": "qwen3_5_moe_text",
            "num_experts": file.setting("expert_count"),
            "num_experts_per_tok": file.setting("expert_used_count"),
            "moe_intermediate_size": file.shape("blk.0.ffn_down_exps.weight")[-1],
            "shared_expert_intermediate_size": file.shape("blk.0.ffn_down_shexp.weight")[-1],
        }

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"shared_expert_gate": True}

    def stored_name(self, name: str) -> str:
        return shared_expert_name(name, self.config) or super().stored_name(name)


ARCHITECTURE = Qwen35Moe
