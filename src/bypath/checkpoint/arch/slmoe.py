"""The SLMoE reference format: experts for a whole sequence, and no shared FFN."""

import math
import re
from typing import Any

import numpy as np

from bypath.checkpoint.arch.base import Architecture
from bypath.rope import halves_to_pairs, pairs_to_halves

ROTATED = re.compile(r"\.[qk]_(proj|norm)\.")


class Slmoe(Architecture):
    is_stock = False
    defaults = {"tie_word_embeddings": True}
    renamed_fields = {
        "num_experts": "num_experts",
        "num_experts_per_sequence": "experts_per_plan",
        "expert_intermediate_size": "expert_intermediate_size",
        "expert_output_scale": "expert_output_scale",
        "router_prefix_length": "plan_prefix",
        "router_jitter_noise": "plan_jitter",
        "router_aux_loss_coeff": "balance_loss_weight",
        "router_z_loss_coeff": "z_loss_weight",
    }
    renamed_tensors = (
        (r"^model\.embed_tokens", "transformer.wte"),
        (r"^model\.norm", "transformer.ln_f"),
        (r"^model\.planner\.weight", "router.proj.weight"),
        (r"^model\.planner", "router"),
        (r"^model\.layers", "transformer.h"),
        (r"_layernorm", "_norm"),
        (r"self_attn", "attention"),
        (r"experts\.(\w+)_proj", r"experts.\1_weight"),
    )

    def fields(self) -> dict[str, Any]:
        return super().fields() | {
            "qk_norm": True,
            "intermediate_size": 0,
            "embedding_scale": math.sqrt(self.settings["hidden_size"]),
            "scale_residual_init": True,
            "freeze_pad_embedding": False,
        }

    def to_ours(self, name: str, values: np.ndarray) -> np.ndarray:
        return pairs_to_halves(values, self.config.head_dim) if ROTATED.search(name) else values

    def to_theirs(self, name: str, values: Any) -> Any:
        return halves_to_pairs(values, self.config.head_dim) if ROTATED.search(name) else values


ARCHITECTURE = Slmoe
