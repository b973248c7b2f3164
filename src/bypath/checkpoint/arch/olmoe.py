"""OLMoE: token-routed experts, and one norm over all of a token's queries or keys."""

from typing import Any

from bypath.checkpoint.arch.base import TokenMoeArchitecture


class Olmoe(TokenMoeArchitecture):
    renamed_fields = {
        "num_experts": "num_token_experts",
        "num_experts_per_tok": "experts_per_token",
        "intermediate_size": "token_expert_intermediate_size",
        "norm_topk_prob": "normalise_top_k",
    }

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qk_norm": True, "qk_norm_across_heads": True}


ARCHITECTURE = Olmoe
