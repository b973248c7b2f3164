"""Gemma 3: five layers with a window to each full one, GELU, and norms after the mixer and the FFN too."""

import math
from typing import Any

import numpy as np

from bypath.checkpoint.arch.base import FULL, SLIDING, Architecture, GgufHeader, every_nth, windows_from_gguf
from bypath.errors import check_choice, check_number
from bypath.rope import rope_parameters

ACTIVATIONS = {"gelu_pytorch_tanh": "gelu", "gelu_new": "gelu", "silu": "silu"}
LAYERS_OF_27B = 62  # whose scale for queries no GGUF file states, so that llama.cpp knows it by this


class Gemma3(Architecture):
    defaults = {
        **{"vocab_size": 262208, "hidden_size": 2304, "num_hidden_layers": 26, "num_attention_heads": 8},
        **{"intermediate_size": 9216, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072},
        **{"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "sliding_window": 4096},
        **{"tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2},
    }
    layer_types = (FULL, SLIDING)
    renamed_tensors: tuple[tuple[str, str], ...] = (
        (r"post_attention_layernorm", "pre_feedforward_layernorm"),
        (r"mixer_output_norm", "post_attention_layernorm"),
        (r"ffn_output_norm", "post_feedforward_layernorm"),
    )
    gguf_architecture = "gemma3"
    gguf_tensors: tuple[tuple[str, str], ...] = (
        (r"mixer_output_norm\.weight", "post_attention_norm.weight"),
        (r"ffn_output_norm\.weight", "post_ffw_norm.weight"),
    )

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        is_27b = usual["num_hidden_layers"] == LAYERS_OF_27B
        local_rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", float, 10000.0)}
        return usual | {
            **windows_from_gguf(file, 6),
            "model_type": "gemma3_text",
            "rope_parameters": {FULL: usual["rope_parameters"], SLIDING: local_rope},
            "query_pre_attn_scalar": usual["hidden_size"] // usual["num_attention_heads"]
            if is_27b
            else usual["head_dim"],
            "final_logit_softcapping": file.setting("final_logit_softcapping", float, 0) or None,
        }

    def fields(self) -> dict[str, Any]:
        settings = self.settings
        check_choice("hidden_activation", settings["hidden_activation"], ACTIVATIONS)
        return super().fields() | {
            **{"qk_norm": True, "output_norms": True, "activation": ACTIVATIONS[settings["hidden_activation"]]},
            **{"embedding_scale": math.sqrt(settings["hidden_size"]), "attention_scale": self.attention_scale()},
            "rope_parameters": self.rope(FULL),
            "final_logit_softcapping": settings.get("final_logit_softcapping"),
        }

    def attention_scale(self) -> float:
        check_number("query_pre_attn_scalar", scalar := self.settings["query_pre_attn_scalar"], positive=True)
        return float(scalar**-0.5)

    def usual_type(self, layer: int) -> str:
        return every_nth(layer, self.settings.get("sliding_window_pattern", 6), SLIDING)

    def layer_settings(self, layer: int) -> dict[str, Any]:
        own_rope = {"rope_parameters": self.rope(SLIDING)} if self.layer_type(layer) == SLIDING else {}
        return super().layer_settings(layer) | own_rope

    def rope(self, kind: str) -> dict[str, Any]:
        """Of the layers of this type. In the older spelling, only full layers are scaled."""
        settings = self.settings
        theta = settings.get("rope_theta", 1e6) if kind == FULL else settings.get("rope_local_base_freq", 1e4)
        own = ((settings.get("rope_parameters") or {}).get(kind) or {}) | (
            (settings.get("rope_scaling") or {}) if kind == FULL else {}
        )
        longest = settings["max_position_embeddings"]
        rope = rope_parameters({"rope_parameters": own, "rope_theta": theta, "max_position_embeddings": longest})
        if rope["rope_type"] != "proportional":
            check_choice("partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
        return rope

    def to_ours(self, name: str, values: np.ndarray) -> np.ndarray:
        """Its norms multiply by 1 + w. A GGUF file stores the sum, as we do."""
        return values.astype(np.float32) + 1 if name.endswith("norm.weight") else values

    def to_theirs(self, name: str, values: Any) -> Any:
        return values - 1 if name.endswith("norm.weight") else values


ARCHITECTURE = Gemma3
