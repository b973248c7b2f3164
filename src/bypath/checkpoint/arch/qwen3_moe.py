"""Qwen3-MoE: Qwen3 with token-routed experts, in every layer or with dense layers between."""

from typing import Any

from bypath.checkpoint.arch.base import TokenMoeArchitecture
from bypath.checkpoint.arch.qwen2 import slides
from bypath.errors import check_integer


class Qwen3Moe(TokenMoeArchitecture):
    defaults = {
        **{"intermediate_size": 6144, "num_key_value_heads": 4, "max_position_embeddings": 32768},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False},
        **{"decoder_sparse_step": 1, "mlp_only_layers": None, "sliding_window": 4096},
    }
    renamed_fields = {
        "num_experts": "num_token_experts",
        "num_experts_per_tok": "experts_per_token",
        "moe_intermediate_size": "token_expert_intermediate_size",
        "norm_topk_prob": "normalise_top_k",
    }

    def fields(self) -> dict[str, Any]:
        layers = expert_layers(self.settings)
        return super().fields() | {"qk_norm": True, "token_expert_layers": layers, "attention_window": self.window()}

    def window(self) -> int | None:
        """Of every layer."""
        return self.settings["sliding_window"] if slides(self.settings) else None


def expert_layers(settings: dict[str, Any]) -> list[int]:
    step, dense = settings["decoder_sparse_step"], settings["mlp_only_layers"] or ()
    check_integer("decoder_sparse_step", step)
    return [layer for layer in range(step - 1, settings["num_hidden_layers"], step) if layer not in dense]


ARCHITECTURE = Qwen3Moe
