"""Qwen3-MoE: Qwen3 with token-routed experts, in every layer or with dense layers between."""

from typing import Any

from bypath.checkpoint.arch.base import TokenMoeArchitecture


class Qwen3Moe(TokenMoeArchitecture):
    renamed_fields = {
        "num_experts": "num_token_experts",
        "num_experts_per_tok": "experts_per_token",
        "moe_intermediate_size": "token_expert_intermediate_size",
        "norm_topk_prob": "normalise_top_k",
    }

    def fields(self) -> dict[str, Any]:
        step, dense = self.settings["decoder_sparse_step"], self.settings["mlp_only_layers"]
        layers = [layer for layer in range(step - 1, self.settings["num_hidden_layers"], step) if layer not in dense]
        return super().fields() | {"qk_norm": True, "token_expert_layers": layers}


ARCHITECTURE = Qwen3Moe
