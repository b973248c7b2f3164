"""Qwen3.5 and 3.6: most layers are Gated DeltaNets. The rest attend, with a gate, and rotate a quarter of a head."""

from collections.abc import Container
from dataclasses import asdict
from typing import Any

import numpy as np

from bypath.checkpoint.arch.base import FULL, Architecture, GgufHeader, GgufPart, every_nth
from bypath.spec import RecurrentSpec, delta_net_spec

LINEAR = "linear_attention"
DELTA_NET_SIZES = {  # in the order of `delta_net_spec`
    **{"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 32},
    **{"linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
}


class Qwen35(Architecture):
    defaults = DELTA_NET_SIZES | {
        **{"intermediate_size": 12288, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768},
        "partial_rotary_factor": 0.25,
    }
    layer_types = (FULL, LINEAR)
    rotates_partly = True
    renamed_tensors: tuple[tuple[str, str], ...] = ((r"\.mixer\.", ".linear_attn."), (r"\.moe\.router\.", ".mlp.gate."))
    gguf_architecture = "qwen35"
    gguf_tensors = (
        (r"post_attention_layernorm\.weight", "post_attention_norm.weight"),
        (r"mixer\.in_proj_qkv\.weight", "attn_qkv.weight"),
        (r"mixer\.in_proj_z\.weight", "attn_gate.weight"),
        (r"mixer\.in_proj_b\.weight", "ssm_beta.weight"),
        (r"mixer\.in_proj_a\.weight", "ssm_alpha.weight"),
        (r"mixer\.(conv1d|norm)\.weight", r"ssm_\1.weight"),
        (r"mixer\.out_proj\.weight", "ssm_out.weight"),
        (r"mixer\.A_log", "ssm_a"),
        (r"mixer\.dt_bias", "ssm_dt.bias"),
    )

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        period = file.setting("full_attention_interval", int, 4)
        kinds = [
            every_nth(layer, period, LINEAR) if is_recurrent is None else LINEAR if is_recurrent else FULL
            for layer, is_recurrent in enumerate(file.per_layer("attention.recurrent_layers", None))
        ]
        key_heads, key_dim, heads, width, taps = (
            file.setting(f"ssm.{key}")
            for key in ("group_count", "state_size", "time_step_rank", "inner_size", "conv_kernel")
        )
        sizes = dict(zip(DELTA_NET_SIZES, (key_heads, key_dim, heads, width // max(heads, 1), taps)))
        rope = {"partial_rotary_factor": 1.0} | usual["rope_parameters"]
        return usual | sizes | {"model_type": "qwen3_5_text", "layer_types": kinds, "rope_parameters": rope}

    @property
    def delta_net(self) -> RecurrentSpec:
        return delta_net_spec(*(self.settings[name] for name in DELTA_NET_SIZES))

    def fields(self) -> dict[str, Any]:
        fields, layers = super().fields(), range(self.settings["num_hidden_layers"])
        # A text's position is the same along all of an image's axes, so their sections change nothing.
        rope = {name: value for name, value in fields["rope_parameters"].items() if not name.startswith("mrope")}
        mixers = [asdict(self.delta_net) if self.layer_type(layer) == LINEAR else None for layer in layers]
        return fields | {"qk_norm": True, "attention_gate": True, "rope_parameters": rope, "layer_mixers": mixers}

    def usual_type(self, layer: int) -> str:
        return every_nth(layer, self.settings.get("full_attention_interval", 4), LINEAR)

    def to_ours(self, name: str, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32) + 1 if _lacks_one(name) else values

    def to_theirs(self, name: str, values: Any) -> Any:
        return values - 1 if _lacks_one(name) else values

    def gguf_part(self, name: str, stored: Container[str]) -> GgufPart | None:
        part = super().gguf_part(name, stored)
        if not part or not name.startswith("mixer.") or name == "mixer.norm.weight":
            return part
        heads, size = self.gguf_value_heads(), self.settings["linear_value_head_dim"]
        values = (heads[:, None] * size + np.arange(size)).ravel()
        if name == "mixer.out_proj.weight":
            return part._replace(columns=values)
        if name.startswith(("mixer.in_proj_qkv", "mixer.conv1d")):
            keys = self.delta_net.in_parts["in_proj_qkv"] - len(values)
            return part._replace(rows=np.concatenate([np.arange(keys), keys + values]))
        return part._replace(rows=values if "in_proj_z" in name else heads, is_negated_exp=name == "mixer.A_log")

    def gguf_value_heads(self) -> np.ndarray:
        """Where the file has each. It lists every key head's first value head, then every one's second, and so on."""
        return (
            np.arange(self.settings["linear_num_value_heads"])
            .reshape(-1, self.settings["linear_num_key_heads"])
            .T.ravel()
        )


def _lacks_one(name: str) -> bool:
    """Every norm but the DeltaNet's own multiplies by 1 + w. A GGUF file stores the sum, as we do."""
    return name.endswith("norm.weight") and ".mixer." not in name


ARCHITECTURE = Qwen35
