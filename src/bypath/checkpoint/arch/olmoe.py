"""OLMoE: token-routed experts, and one norm over all of a token's queries or keys."""

from typing import Any

from bypath.checkpoint.arch.base import TokenMoeArchitecture


class Olmoe(TokenMoeArchitecture):
    defaults = {
        **{"intermediate_size": 2048, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "norm_topk_prob": False},
        **{"num_experts": 64, "num_experts_per_tok": 8, "pad_token_id": 1, "eos_token_id": 50279},
    }
    renamed_fields = {
        "num_experts": "num_token_experts",
        "num_experts_per_tok": "experts_per_token",
        "intermediate_size": "token_expert_intermediate_size",
        "norm_topk_prob": "normalise_top_k",
    }

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qk_norm": True, "qk_norm_across_heads": True}


ARCHITECTURE = Olmoe
