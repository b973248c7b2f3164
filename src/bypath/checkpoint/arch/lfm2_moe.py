"""LFM2's MoE: after a few dense layers, experts that a sigmoid scores, and a bias helps to rank."""

from typing import Any

from bypath.checkpoint.arch.base import GgufHeader, TokenMoeArchitecture
from bypath.checkpoint.arch.lfm2 import Lfm2
from bypath.errors import check_integer

SIGMOID = 2  # among llama.cpp's gating functions


class Lfm2Moe(Lfm2, TokenMoeArchitecture):
    defaults = {name: value for name, value in Lfm2.defaults.items() if not name.startswith("block_")} | {
        **{"intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2},
        **{"num_experts": 32, "num_experts_per_tok": 4},
        **{"use_expert_bias": True, "routed_scaling_factor": 1.0, "norm_topk_prob": True},
    }
    renamed_fields = Lfm2.renamed_fields | {
        **{"num_experts": "num_token_experts", "num_experts_per_tok": "experts_per_token"},
        **{"moe_intermediate_size": "token_expert_intermediate_size", "norm_topk_prob": "normalise_top_k"},
        **{"use_expert_bias": "ranking_bias", "routed_scaling_factor": "token_expert_scale"},
    }
    renamed_tensors = (
        *Lfm2.renamed_tensors,
        (r"moe\.router\.balance_bias", "feed_forward.expert_bias"),
        (r"moe\.router", "feed_forward.gate"),
    )
    separate_experts = "feed_forward.experts.{expert}.{projection}.weight"
    projections = {"gate": "w1", "up": "w3", "down": "w2"}
    fused_experts = ("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj")
    gguf_architecture = "lfm2moe"

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        check_integer("An LFM2's expert_gating_func", file.setting("expert_gating_func"), SIGMOID, SIGMOID)
        return super().from_gguf(file, usual) | {
            **{"model_type": "lfm2_moe", "num_dense_layers": file.setting("leading_dense_block_count", int, 0)},
            **{"num_experts": file.setting("expert_count"), "num_experts_per_tok": file.setting("expert_used_count")},
            "moe_intermediate_size": file.setting("expert_feed_forward_length"),
        }

    def fields(self) -> dict[str, Any]:
        check_integer("num_dense_layers", dense := self.settings["num_dense_layers"], least=0)
        layers = list(range(dense, self.settings["num_hidden_layers"]))
        return super().fields() | {"sigmoid_router": True, "token_expert_layers": layers}

    def ffn_width(self) -> int:
        return self.settings["intermediate_size"]


ARCHITECTURE = Lfm2Moe
