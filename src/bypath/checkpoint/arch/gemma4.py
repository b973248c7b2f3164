"""Gemma 4: Gemma 3 with wider heads in its full layers, a norm on values, and a scale at each layer's end.

Its MoE has experts beside the dense FFN, each with its own norms. Its E models have an embedding for each layer, and
their later layers read the keys and values of earlier ones.
"""

import re
from typing import Any

import numpy as np

from bypath.checkpoint.arch.base import FULL, SLIDING, GgufHeader, TokenMoeArchitecture, every_nth
from bypath.checkpoint.arch.gemma3 import Gemma3
from bypath.errors import UsageError, check_choice, check_integer

USUAL_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
KEY_TENSORS = re.compile(r"(?:model\.layers|blk)\.(\d+)\.(?:self_attn\.|attn_)[kv](?:_proj|_norm)?\.\w+")


class Gemma4(Gemma3, TokenMoeArchitecture):
    defaults = {name: value for name, value in Gemma3.defaults.items() if name != "query_pre_attn_scalar"} | {
        **{"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "hidden_size_per_layer_input": 256},
        **{"attention_k_eq_v": False, "num_kv_shared_layers": 0, "use_double_wide_mlp": False},
    }
    renamed_tensors = (
        *Gemma3.renamed_tensors,
        (r"output_scale", "layer_scalar"),
        (r"mlp\.output_norm", "post_feedforward_layernorm_1"),
        (r"moe\.output_norm", "post_feedforward_layernorm_2"),
        (r"moe\.input_norm", "pre_feedforward_layernorm_2"),
        (r"moe\.router\.weight", "router.proj.weight"),
        (r"moe\.router\.gain", "router.scale"),
        (r"moe\.expert_scales", "router.per_expert_scale"),
        (r"layer_inputs\.table", "embed_tokens_per_layer"),
        (r"layer_inputs\.from_embedding", "per_layer_model_projection"),
        (r"layer_inputs\.norm", "per_layer_projection_norm"),
        (r"layer_input\.in_proj", "per_layer_input_gate"),
        (r"layer_input\.out_proj", "per_layer_projection"),
        (r"layer_input\.norm", "post_per_layer_input_norm"),
    )
    separate_experts = ""
    fused_experts = ("experts.gate_up_proj", "experts.down_proj")
    gguf_architecture = "gemma4"
    gguf_tensors = (
        *Gemma3.gguf_tensors,
        (r"output_scale", "layer_output_scale.weight"),
        (r"mlp\.(\w+)_proj\.weight", r"ffn_\1.weight"),
        (r"mlp\.output_norm\.weight", "post_ffw_norm_1.weight"),
        (r"moe\.output_norm\.weight", "post_ffw_norm_2.weight"),
        (r"moe\.input_norm\.weight", "pre_ffw_norm_2.weight"),
        (r"moe\.router\.gain", "ffn_gate_inp.scale"),
        (r"moe\.expert_scales", "ffn_down_exps.scale"),
        (r"model\.layer_inputs\.table\.weight", "per_layer_token_embd.weight"),
        (r"model\.layer_inputs\.from_embedding\.weight", "per_layer_model_proj.weight"),
        (r"model\.layer_inputs\.norm\.weight", "per_layer_proj_norm.weight"),
        (r"layer_input\.in_proj\.weight", "inp_gate.weight"),
        (r"layer_input\.out_proj\.weight", "proj.weight"),
        (r"layer_input\.norm\.weight", "post_norm.weight"),
    )

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        settings = super().from_gguf(file, usual)
        del settings["query_pre_attn_scalar"]
        kinds, widths = settings["layer_types"], file.per_layer("feed_forward_length")
        kv_heads = dict(zip(kinds, file.per_layer("attention.head_count_kv")))
        # Pairs that stand still are divided by a huge factor.
        share = 0.25 if file.rope_factors is None else float(np.mean(file.rope_factors == 1))
        check_choice("rope.scaling.type", usual["rope_parameters"]["rope_type"], ["default"])
        check_choice(
            "rope.dimension_count", file.setting("rope.dimension_count", int, usual["head_dim"]), [usual["head_dim"]]
        )
        settings["rope_parameters"][FULL] |= {"rope_type": "proportional", "partial_rotary_factor": share}
        size = file.setting("attention.key_length_swa")
        check_choice("rope.dimension_count_swa", file.setting("rope.dimension_count_swa", int, size), [size])
        first_full = f"blk.{kinds.index(FULL) if FULL in kinds else 0}"
        settings |= {
            "model_type": "gemma4_text",
            **{"head_dim": size, "global_head_dim": usual["head_dim"]},
            **{"num_key_value_heads": kv_heads.get(SLIDING), "num_global_key_value_heads": kv_heads.get(FULL)},
            "attention_k_eq_v": f"{first_full}.attn_v.weight" not in file.tensors
            and f"{first_full}.attn_qkv.weight" not in file.tensors,
            "num_kv_shared_layers": file.setting("attention.shared_kv_layers", int, 0),
            **{"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] != widths[0]},
            "hidden_size_per_layer_input": file.setting("embedding_length_per_layer_input", int, 0),
            "vocab_size_per_layer_input": usual["vocab_size"],
        }
        if not (experts := file.setting("expert_count", int, 0)):
            return settings
        return settings | {
            **{"enable_moe_block": True, "num_experts": experts, "top_k_experts": file.setting("expert_used_count")},
            "moe_intermediate_size": file.shape("blk.0.ffn_down_exps.weight")[-1],
        }

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        own = {"per_layer_config": settings["per_layer_config"]} if "per_layer_config" in settings else {}
        completed = super().complete(settings | {"per_layer_config": None})
        del completed["per_layer_config"]
        return completed | own | {"rope_parameters": settings.get("rope_parameters") or USUAL_ROPES}

    def fields(self) -> dict[str, Any]:
        settings, size = self.settings, self.settings["hidden_size_per_layer_input"] or 0
        check_integer("num_kv_shared_layers", settings["num_kv_shared_layers"], 0, settings["num_hidden_layers"] - 1)
        if size and settings.get("vocab_size_per_layer_input", 262144) != settings["vocab_size"]:
            raise UsageError("vocab_size_per_layer_input differs from vocab_size, which Bypath does not support.")
        fields = super().fields() | {"value_norm": True, "layer_scales": True, "layer_input_size": size}
        if not settings.get("enable_moe_block"):
            return fields
        check_choice("Beside experts, use_double_wide_mlp", settings["use_double_wide_mlp"], [False])
        check_integer("num_experts", settings["num_experts"])
        return fields | {
            **{"num_token_experts": settings["num_experts"], "experts_per_token": settings["top_k_experts"]},
            **{"token_expert_intermediate_size": settings["moe_intermediate_size"], "separate_ffn_norms": True},
            "shared_expert_intermediate_size": settings["intermediate_size"],
        }

    def attention_scale(self) -> float:
        return 1.0

    def layer_type(self, layer: int) -> str:
        return FULL if layer == self.settings["num_hidden_layers"] - 1 else super().layer_type(layer)

    def usual_type(self, layer: int) -> str:
        return every_nth(layer, 6, SLIDING)

    def layer_settings(self, layer: int) -> dict[str, Any]:
        settings, kind = self.settings, self.layer_type(layer)
        own = super().layer_settings(layer) | self._head_settings(layer)
        if layer < (first_shared := settings["num_hidden_layers"] - settings["num_kv_shared_layers"]):
            return own | ({"values_from_keys": True} if kind == FULL and settings["attention_k_eq_v"] else {})
        if not (sources := [earlier for earlier in range(first_shared) if self.layer_type(earlier) == kind]):
            raise UsageError(f"num_kv_shared_layers leaves no layer of type {kind} with keys of its own.")
        wider = {"intermediate_size": 2 * settings["intermediate_size"]} if settings["use_double_wide_mlp"] else {}
        return own | wider | {"kv_source": sources[-1]}

    def _head_settings(self, layer: int) -> dict[str, Any]:
        settings = self.settings
        if "per_layer_config" in settings:  # as transformers saves it again
            own = {int(index): each for index, each in (settings["per_layer_config"] or {}).items()}.get(layer, {})
            for name in own:
                check_choice("Each name in per_layer_config", name, ("head_dim", "num_key_value_heads"))
            return own
        if self.layer_type(layer) != FULL:
            return {}
        heads = settings.get("num_global_key_value_heads") if settings["attention_k_eq_v"] else None
        return {"head_dim": settings.get("global_head_dim", 512)} | ({"num_key_value_heads": heads} if heads else {})

    def is_unused(self, stored_name: str) -> bool:
        """A layer that reads another's keys may store its own all the same."""
        found, first_shared = KEY_TENSORS.fullmatch(stored_name), self.config.num_hidden_layers
        is_shared = found and int(found[1]) >= first_shared - self.settings["num_kv_shared_layers"]
        return bool(is_shared) or super().is_unused(stored_name)

    def to_ours(self, name: str, values: np.ndarray) -> np.ndarray:
        """Unlike Gemma 3's, its norms are plain."""
        return values

    def to_theirs(self, name: str, values: Any) -> Any:
        return values


ARCHITECTURE = Gemma4
