"""What an architecture must say: its settings as ours, and where it stores each of our tensors."""

import math
import re
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from bypath.errors import UsageError, check_integer
from bypath.fields import ModelFields
from bypath.rope import rope_parameters
from bypath.tensors import TensorSpec

SHAPE_FIELDS = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
SAME_NAME_FIELDS = (
    *SHAPE_FIELDS,
    *("intermediate_size", "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps"),
    *("rope_parameters", "initializer_range"),
    *("tie_word_embeddings", "use_cache", "pad_token_id", "bos_token_id", "eos_token_id"),
)
# Each stock feature that the decoder lacks, with the values that leave it off.
FEATURES_OFF: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "clip_qkv": (),
    "quantization_config": ({},),
    "per_layer_config": ({},),
}
EXPERT_COUNTS = ("num_local_experts", "num_experts")
MOST_LAYERS, MOST_EXPERTS = 1024, 4096  # far past any real model, so that a mistyped config is refused at once
# What transformers assumes, in most architectures, of a setting that config.json leaves out.
USUAL_DEFAULTS = {"tie_word_embeddings": False, "attention_bias": False}
LLAMA_DEFAULTS = {"intermediate_size": 11008, "bos_token_id": 1, "eos_token_id": 2}


class Slice(NamedTuple):
    """A stored tensor, or a part of one."""

    name: str
    shape: list[int]  # of the whole stored tensor
    part: tuple[int | slice, ...] = ()


class Architecture:
    """The defaults describe a model whose settings and tensors are named as Llama's are."""

    defaults: dict[str, Any] = LLAMA_DEFAULTS  # transformers' own, where they differ from ours and the usual ones
    renamed_fields: dict[str, str] = {}  # from their settings to ours
    recurrent_layer_types: tuple[str, ...] = ()  # those of `layer_types` that `fields` turns into `layer_mixers`
    renamed_tensors: tuple[tuple[str, str], ...] = ()  # patterns from our names to theirs, applied in order

    def __init__(self, settings: dict[str, Any]) -> None:
        if missing := [name for name in SHAPE_FIELDS if name not in settings]:
            raise UsageError(f"config.json lacks {', '.join(missing)}.")
        for name in SHAPE_FIELDS:
            check_integer(name, settings[name], most=MOST_LAYERS if name == "num_hidden_layers" else 2**24)
        try:
            self.settings = self.complete(settings)
            self.config = ModelFields.from_settings(self.fields())
        except UsageError:
            raise
        except (TypeError, ValueError, ArithmeticError) as error:  # a setting that an importer computes with
            raise UsageError(f"config.json is not a valid {settings['model_type']} config: {error}") from error
        experts = max(self.config.num_experts, self.config.num_token_experts)
        check_integer("The number of experts", experts, least=0, most=MOST_EXPERTS)

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings with their defaults filled in."""
        completed = USUAL_DEFAULTS | self.defaults | settings
        refuse_missing_features(completed, self.recurrent_layer_types)
        return completed

    def fields(self) -> dict[str, Any]:
        """The settings as those of ModelFields."""
        settings = self.settings
        if missing := [name for name in self.renamed_fields if name not in settings]:
            raise UsageError(f"config.json lacks {', '.join(missing)}.")
        fields = {name: settings[name] for name in SAME_NAME_FIELDS if settings.get(name) is not None}
        fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
        fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
        fields["rope_parameters"] = rope_parameters(vars(ModelFields()) | settings)
        biased = settings.get("attention_bias") or False
        fields |= {"qk_norm": False, "qkv_bias": biased, "output_bias": biased}
        return fields | {ours: settings[theirs] for theirs, ours in self.renamed_fields.items()}

    def stored_name(self, name: str) -> str:
        for pattern, replacement in self.renamed_tensors:
            name = re.sub(pattern, replacement, name)
        return name

    def locate(self, name: str, tensor: TensorSpec, stored: Container[str]) -> list[Slice]:
        """Where our tensor `name` lies: in one slice, in one for each expert of a bank, or in none if it is zero."""
        parts = [(expert,) for expert in range(tensor.shape[0])] if tensor.is_bank else [()]
        return [Slice(self.stored_name(name), tensor.shape, part) for part in parts]

    def to_ours(self, name: str, values: np.ndarray) -> np.ndarray:
        """From the values in a slice to ours."""
        return values

    def to_theirs(self, name: str, values: Any) -> Any:
        """The reverse, for the settings that an export writes. It takes a torch tensor."""
        return values


class TokenMoeArchitecture(Architecture):
    """A stock MoE. Its experts are a tensor each, as published, or fused into two, as transformers holds them."""

    renamed_tensors: tuple[tuple[str, str], ...] = ((r"\.moe\.router\.", ".mlp.gate."),)
    separate_experts = "mlp.experts.{expert}.{projection}.weight"
    projections = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    fused_experts = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        """transformers reads the number of experts under either name."""
        counts = [settings[name] for name in EXPERT_COUNTS if name in settings]
        return super().complete(settings | (dict.fromkeys(EXPERT_COUNTS, counts[0]) if counts else {}))

    def locate(self, name: str, tensor: TensorSpec, stored: Container[str]) -> list[Slice]:
        if not tensor.is_bank:
            return super().locate(name, tensor, stored)
        (layer, _, projection), shape = name.removesuffix("_proj").rsplit(".", 2), tensor.shape
        experts, rows, columns = shape
        gate_up, down = (f"{layer}.{each}" for each in self.fused_experts)
        if self.separate_experts and gate_up not in stored:
            pattern, theirs = f"{layer}.{self.separate_experts}", self.projections[projection]
            return [Slice(pattern.format(expert=each, projection=theirs), shape[1:]) for each in range(experts)]
        if projection == "down":
            return [Slice(down, shape, (expert,)) for expert in range(experts)]
        half = slice(0, rows) if projection == "gate" else slice(rows, 2 * rows)
        return [Slice(gate_up, [experts, 2 * rows, columns], (expert, half)) for expert in range(experts)]


def refuse_missing_features(settings: dict[str, Any], recurrent: tuple[str, ...]) -> None:
    for name, off in FEATURES_OFF.items():
        if settings.get(name) not in (None, *off):
            raise UsageError(f"This model sets {name} to {settings[name]!r}, which Bypath does not support.")
    slides = settings.get("use_sliding_window") and settings.get("sliding_window", 0) is not None
    kinds = settings.get("layer_types") or ["sliding_attention" if slides else "full_attention"]
    # A window as long as the context hides nothing.
    is_idle = (settings.get("sliding_window") or 0) >= settings.get("max_position_embeddings", math.inf)
    if unknown := set(kinds) - {"full_attention", *recurrent, *["sliding_attention"] * is_idle}:
        raise UsageError(
            f"This model has layers of type {', '.join(sorted(map(str, unknown)))}, which Bypath does not support."
        )
