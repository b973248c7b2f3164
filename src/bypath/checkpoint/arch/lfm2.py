"""LFM2: most layers mix tokens by a short gated convolution, and the rest attend as Qwen3's do."""

from dataclasses import asdict
from typing import Any

from bypath.checkpoint.arch.base import FULL, Architecture, GgufHeader
from bypath.errors import UsageError, check_choice, check_integer
from bypath.spec import RecurrentSpec


class Lfm2(Architecture):
    defaults = {
        **{"intermediate_size": 12288, "num_key_value_heads": 8, "max_position_embeddings": 128000},
        **{"norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": True, "conv_L_cache": 3, "conv_bias": False},
        **{"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    }
    renamed_fields = {"norm_eps": "rms_norm_eps"}
    layer_types = (FULL, "conv")
    renamed_tensors: tuple[tuple[str, str], ...] = (
        (r"^model\.norm", "model.embedding_norm"),
        (r"input_layernorm", "operator_norm"),
        (r"post_attention_layernorm", "ffn_norm"),
        (r"\.mixer\.", ".conv."),
        (r"\.o_proj", ".out_proj"),
        (r"\.([qk])_norm", r".\1_layernorm"),
        (r"mlp\.gate_proj", "feed_forward.w1"),
        (r"mlp\.down_proj", "feed_forward.w2"),
        (r"mlp\.up_proj", "feed_forward.w3"),
    )
    gguf_architecture = "lfm2"
    gguf_tensors = (
        (r"model\.norm\.weight", "token_embd_norm.weight"),
        (r"mixer\.(.*)", r"shortconv.\1"),
        (r"moe\.router\.balance_bias", "exp_probs_b.bias"),
    )

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        """A layer with no KV heads is a convolution."""
        if file.setting("attention.sliding_window", int, 0):
            raise UsageError("This LFM2 sets attention.sliding_window, which Bypath does not support in it.")
        return usual | {
            **{"model_type": "lfm2", "norm_eps": usual["rms_norm_eps"], "block_auto_adjust_ff_dim": False},
            "conv_L_cache": file.setting("shortconv.l_cache"),
            "layer_types": [FULL if heads else "conv" for heads in file.per_layer("attention.head_count_kv")],
        }

    def fields(self) -> dict[str, Any]:
        # Without the fields that only other kinds of mixer fill in, format 7 describes it.
        convolution = {name: value for name, value in asdict(self._convolution()).items() if value != {}}
        layers = range(self.settings["num_hidden_layers"])
        return super().fields() | {
            "qk_norm": True,
            "intermediate_size": self.ffn_width(),
            "tie_word_embeddings": self.settings.get("tie_embedding", self.settings["tie_word_embeddings"]),
            "layer_mixers": [convolution if self.layer_type(layer) == "conv" else None for layer in layers],
        }

    def usual_type(self, layer: int) -> str:
        attending = self.settings.get("full_attn_idxs")
        return FULL if attending is None or layer in attending else "conv"

    def _convolution(self) -> RecurrentSpec:
        hidden, taps, bias = (self.settings[name] for name in ("hidden_size", "conv_L_cache", "conv_bias"))
        check_integer("conv_L_cache", taps, least=2)
        check_choice("conv_bias", bias, (True, False))
        return RecurrentSpec(
            kind="short_conv",
            inputs=3 * hidden,
            outputs=hidden,
            state_size=(taps - 1) * hidden,
            bias=bias,
            tensors={"conv.weight": [hidden, 1, taps]} | ({"conv.bias": [hidden]} if bias else {}),
        )

    def ffn_width(self) -> int:
        settings = self.settings
        width, multiple = settings.get("block_ff_dim", settings["intermediate_size"]), settings["block_multiple_of"]
        if not settings["block_auto_adjust_ff_dim"]:
            return width
        width, multiplier = int(2 * width / 3), settings["block_ffn_dim_multiplier"]
        return width if multiplier is None else -(-int(multiplier * width) // multiple) * multiple


ARCHITECTURE = Lfm2
