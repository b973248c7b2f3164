"""What an architecture must say: its settings as ours, and where it stores each of our tensors."""

import math
import re
from collections.abc import Container
from typing import Any, NamedTuple, Protocol

import numpy as np

from bypath.errors import UsageError, check_choice, check_integer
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
    "attn_logit_softcapping": (),
    "use_bidirectional_attention": (False, "vision"),  # the second is only among the tokens of an image
}
EXPERT_COUNTS = ("num_local_experts", "num_experts")
MOST_LAYERS, MOST_EXPERTS = 1024, 4096  # far past any real model, so that a mistyped config is refused at once
# What transformers assumes, in most architectures, of a setting that config.json leaves out.
USUAL_DEFAULTS = {"tie_word_embeddings": False, "attention_bias": False}
LLAMA_DEFAULTS = {"intermediate_size": 11008, "bos_token_id": 1, "eos_token_id": 2}
SLIDING, FULL = "sliding_attention", "full_attention"  # as `layer_types` names them
# What a wrapper's config.json may say of its text model, beside `text_config`.
WRAPPER_FIELDS = ("tie_word_embeddings", "quantization_config", "pad_token_id", "bos_token_id", "eos_token_id")


class Slice(NamedTuple):
    """A stored tensor, or a part of one."""

    name: str
    shape: list[int]  # of the whole stored tensor
    part: tuple[int | slice, ...] = ()
    pick: tuple[Any, ...] = ()  # a NumPy index into that part
    transposed: bool = False  # what is picked


class GgufPart(NamedTuple):
    """Where a GGUF file has one of our tensors."""

    name: str  # within the layer, if ours is in one
    rows: np.ndarray | None = None  # the stored row of each of ours
    stored_rows: int = 0  # if it has others too
    columns: np.ndarray | None = None  # the stored column of each of ours
    is_negated_exp: bool = False  # of our values


class GgufHeader(Protocol):
    """See gguf/file.py."""

    tensors: Any
    rope_factors: np.ndarray | None

    def setting(self, key: str, kind: type = ..., default: Any = ...) -> Any: ...

    def per_layer(self, key: str, default: Any = ...) -> list[Any]: ...

    def shape(self, name: str) -> list[int]: ...


class Architecture:
    """The defaults describe a model whose settings and tensors are named as Llama's are."""

    is_stock = True  # transformers has a class for it
    defaults: dict[str, Any] = LLAMA_DEFAULTS  # transformers' own, where they differ from ours and the usual ones
    renamed_fields: dict[str, str] = {}  # from their settings to ours
    layer_types: tuple[str, ...] = (FULL,)  # those that it may have
    rotates_partly = False  # whether transformers reads its partial_rotary_factor
    renamed_tensors: tuple[tuple[str, str], ...] = ()  # patterns from our names to theirs, applied in order
    gguf_architecture = ""  # llama.cpp's name, if `from_gguf` reads it
    gguf_tensors: tuple[tuple[str, str], ...] = ()  # patterns from our names within a layer, where its own are unusual

    def __init__(self, settings: dict[str, Any]) -> None:
        if isinstance(text := settings.get("text_config"), dict):
            outer = {name: settings[name] for name in WRAPPER_FIELDS if settings.get(name) is not None}
            settings = {"model_type": settings["model_type"]} | text | outer
        settings = {name: self.defaults[name] for name in SHAPE_FIELDS if name in self.defaults} | settings
        if missing := [name for name in SHAPE_FIELDS if name not in settings]:
            raise UsageError(f"config.json lacks {', '.join(missing)}.")
        for name in SHAPE_FIELDS:
            check_integer(name, settings[name], most=MOST_LAYERS if name == "num_hidden_layers" else 2**24)
        try:
            self.settings = self.complete(settings)
            self.config = ModelFields.from_settings(self.fields())
        except UsageError:
            raise
        except (
            TypeError,
            ValueError,
            ArithmeticError,
            AttributeError,
            LookupError,
        ) as error:  # a setting that an importer computes with
            raise UsageError(f"config.json is not a valid {settings['model_type']} config: {error}") from error
        experts = max(self.config.num_experts, self.config.num_token_experts)
        check_integer("The number of experts", experts, least=0, most=MOST_EXPERTS)

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings with their defaults filled in."""
        completed = USUAL_DEFAULTS | self.defaults | settings
        refuse_missing_features(completed, self.layer_types)
        return completed

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        """What its config.json would be. `usual` has the settings that all GGUF files state alike."""
        raise NotImplementedError

    def fields(self) -> dict[str, Any]:
        """The settings as those of ModelFields."""
        settings = self.settings
        if missing := [name for name in self.renamed_fields if name not in settings]:
            raise UsageError(f"config.json lacks {', '.join(missing)}.")
        fields = {name: settings[name] for name in SAME_NAME_FIELDS if settings.get(name) is not None}
        fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
        fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
        fields["rope_parameters"] = rope_parameters(vars(ModelFields()) | settings)
        if not self.rotates_partly:
            check_choice("partial_rotary_factor", fields["rope_parameters"].get("partial_rotary_factor", 1), [1])
        biased = settings.get("attention_bias") or False
        fields |= {"qk_norm": False, "qkv_bias": biased, "output_bias": biased}
        if SLIDING in self.layer_types:
            fields["layer_settings"] = [*map(self.layer_settings, range(settings["num_hidden_layers"]))]
        return fields | {ours: settings[theirs] for theirs, ours in self.renamed_fields.items()}

    def stock_fields(self) -> dict[str, Any]:
        """Its settings, by which what is made from it is written back, and takes the stock model's adapters."""
        settings = {name: value for name, value in self.settings.items() if name != "_name_or_path"}
        return {"stock_config": settings} if self.is_stock else {}

    def layer_type(self, layer: int) -> str:
        return self.settings["layer_types"][layer] if self.settings.get("layer_types") else self.usual_type(layer)

    def usual_type(self, layer: int) -> str:
        """In a config that lists no `layer_types`."""
        return FULL

    def layer_settings(self, layer: int) -> dict[str, Any]:
        """Its entry in the field of that name, if some layers may slide."""
        if self.layer_type(layer) != SLIDING:
            return {}
        check_integer(
            f"The sliding_window of layers of type {SLIDING}", window := self.settings.get("sliding_window", 0)
        )
        is_idle = window >= self.settings["max_position_embeddings"]
        return {} if is_idle else {"attention_window": window}

    def stored_name(self, name: str) -> str:
        for pattern, replacement in self.renamed_tensors:
            name = re.sub(pattern, replacement, name)
        return name

    def locate(self, name: str, tensor: TensorSpec, stored: Container[str]) -> list[Slice]:
        """Where our tensor `name` lies: in one slice, in one for each expert of a bank, or in none if it is zero."""
        parts = [(expert,) for expert in range(tensor.shape[0])] if tensor.is_bank else [()]
        return [Slice(self.stored_name(name), tensor.shape, part) for part in parts]

    def is_unused(self, stored_name: str) -> bool:
        """Some stock files repeat what follows from the rest."""
        return stored_name.endswith("rotary_emb.inv_freq")

    def mxfp4_banks(self) -> list[str]:
        """Those of our tensors that it stores in MXFP4, as NAME_blocks and NAME_scales."""
        return []

    def gguf_part(self, name: str, stored: Container[str]) -> GgufPart | None:
        """None if it is where llama.cpp usually has it. Our `name` and those `stored` are within the layer."""
        theirs = (found.expand(each) for pattern, each in self.gguf_tensors if (found := re.fullmatch(pattern, name)))
        return next(map(GgufPart, theirs), None)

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


def refuse_missing_features(settings: dict[str, Any], layer_types: tuple[str, ...]) -> None:
    for name, off in FEATURES_OFF.items():
        if settings.get(name) not in (None, *off):
            raise UsageError(f"This model sets {name} to {settings[name]!r}, which Bypath does not support.")
    kinds, layers = settings.get("layer_types") or [], settings["num_hidden_layers"]
    # A window as long as the context hides nothing.
    is_idle = (settings.get("sliding_window") or 0) >= settings.get("max_position_embeddings", math.inf)
    if unknown := set(kinds) - {*layer_types, *[SLIDING] * is_idle}:
        raise UsageError(
            f"This model has layers of type {', '.join(sorted(map(str, unknown)))}, which Bypath does not support."
        )
    if 0 < len(kinds) < layers:
        raise UsageError(f"layer_types must list {layers} entries, one for each layer.")


def every_nth(layer: int, period: int, usual: str) -> str:
    """The type of a layer, where the last of each `period` attends to all tokens."""
    check_integer("The period of full attention", period)
    return usual if (layer + 1) % period else FULL


def windows_from_gguf(file: GgufHeader, period: int) -> dict[str, Any]:
    """The file's pattern is a flag for each layer, or a period in place of the usual one."""
    window = file.setting("attention.sliding_window", int, 0)
    kinds = [
        (SLIDING if each else FULL) if isinstance(each, bool) else every_nth(layer, each, SLIDING)
        for layer, each in enumerate(file.per_layer("attention.sliding_window_pattern", period))
    ]
    return {"sliding_window": window, "layer_types": kinds} if window else {"layer_types": [FULL] * len(kinds)}
