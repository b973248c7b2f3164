"""gpt-oss: a window in every other layer, attention sinks, YaRN, and experts with biases and a clamped SwiGLU.

Its experts are published in MXFP4. Their gates and ups take turns in one matrix.
"""

import re
from collections.abc import Container
from typing import Any

from bypath.checkpoint.arch.base import (
    FULL,
    SLIDING,
    GgufHeader,
    Slice,
    TokenMoeArchitecture,
    every_nth,
    windows_from_gguf,
)
from bypath.tensors import PROJECTIONS, TensorSpec

USUAL_ROPE = {
    **{"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "original_max_position_embeddings": 4096,
}
EXPERT_TENSOR = re.compile(r"(.*)\.moe\.(gate|up|down)_(proj|bias)")


class GptOss(TokenMoeArchitecture):
    defaults = {
        **{"intermediate_size": 2880, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072},
        **{"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        **{"sliding_window": 128, "rope_theta": 150000.0, "rms_norm_eps": 1e-5, "attention_bias": True},
    }
    renamed_fields = {
        **{"num_local_experts": "num_token_experts", "num_experts_per_tok": "experts_per_token"},
        "intermediate_size": "token_expert_intermediate_size",
        **{"swiglu_alpha": "swiglu_alpha", "swiglu_limit": "swiglu_limit"},
    }
    layer_types = (FULL, SLIDING)
    renamed_tensors = ((r"\.moe\.router\.", ".mlp.router."),)
    gguf_architecture = "gpt-oss"
    gguf_tensors = (
        (r"post_attention_layernorm\.weight", "post_attention_norm.weight"),
        (r"self_attn\.sinks", "attn_sinks.weight"),
        (r"moe\.router\.bias", "ffn_gate_inp.bias"),
        (r"moe\.(\w+)_bias", r"ffn_\1_exps.bias"),
    )

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        """Older files do not say that its YaRN is not truncated."""
        rope = usual["rope_parameters"]
        return usual | {
            **windows_from_gguf(file, 2),
            **{"model_type": "gpt_oss", "intermediate_size": file.shape("blk.0.ffn_down_exps.weight")[-1]},
            **{"num_local_experts": file.setting("expert_count")},
            "num_experts_per_tok": file.setting("expert_used_count"),
            "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
        }

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        self._is_mxfp4 = (settings.get("quantization_config") or {}).get("quant_method") == "mxfp4"
        has_rope = settings.get("rope_parameters") or settings.get("rope_scaling")
        kept = {name: value for name, value in settings.items() if name != "quantization_config" or not self._is_mxfp4}
        return super().complete(kept | ({} if has_rope else {"rope_parameters": USUAL_ROPE}))

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"attention_sinks": True, "activation": "clamped", "token_expert_bias": True}

    def usual_type(self, layer: int) -> str:
        return every_nth(layer, 2, SLIDING)

    def mxfp4_banks(self) -> list[str]:
        layers = range(self.config.num_hidden_layers * self._is_mxfp4)
        return [f"model.layers.{layer}.moe.{name}" for layer in layers for name in PROJECTIONS]

    def locate(self, name: str, tensor: TensorSpec, stored: Container[str]) -> list[Slice]:
        """As floats, a matrix is stored with its inputs first. In MXFP4, its outputs come first, as ours do."""
        if not (found := EXPERT_TENSOR.fullmatch(name)):
            return super().locate(name, tensor, stored)
        (layer, part, kind), (experts, rows, *columns) = found.groups(), tensor.shape
        theirs = f"{layer}.mlp.experts.{'down' if part == 'down' else 'gate_up'}_proj"
        ours, rows = (slice(None), rows) if part == "down" else (slice(int(part == "up"), None, 2), 2 * rows)
        if kind == "bias":
            return [Slice(f"{theirs}_bias", [experts, rows], pick=(slice(None), ours))]
        if self._is_mxfp4:
            return [Slice(theirs, [experts, rows, *columns], (expert,), (ours,)) for expert in range(experts)]
        shape = [experts, *columns, rows]
        return [Slice(theirs, shape, (expert,), (slice(None), ours), transposed=True) for expert in range(experts)]


ARCHITECTURE = GptOss
