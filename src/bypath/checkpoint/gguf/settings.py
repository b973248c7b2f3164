"""A GGUF file's metadata as our settings, and its names for our tensors."""

import math
import re
from typing import Any

import gguf
import numpy as np

from bypath.checkpoint.arch import architecture_class, gguf_families, read_architecture
from bypath.checkpoint.arch.base import SAME_NAME_FIELDS, Architecture
from bypath.checkpoint.gguf.file import GgufFile
from bypath.errors import UsageError, check_number
from bypath.fields import ModelFields
from bypath.rope import RopeSpec

# Those with Llama's block, which are all read here. Mistral and Mixtral are "llama" too. Any other reads its own.
ARCHITECTURES = ("llama", "qwen2", "qwen3", "granite", "granitemoe", "qwen2moe", "qwen3moe", "olmoe")
GRANITES = ("granite", "granitemoe")
ROTATES_NEIGHBOURS = ("llama", *GRANITES)  # features (2j, 2j + 1), where we rotate (j, j + half)
KEEPS_SOFTMAX_WEIGHTS = ("qwen2moe", "olmoe")
ROPE_FACTORS = "rope_freqs.weight"
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
# Settings that change what llama.cpp computes and that Bypath lacks, with the values that leave them off.
SETTINGS_OFF: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.max_alibi_bias": (0.0,),
    "rope.scaling.attn_factor": (1.0,),
    "rope.scaling.alpha": (0.0,),
    "rope.scaling.yarn_log_multiplier": (0.0,),
    "rope.scaling.yarn_ext_factor": (1.0,),
    "attn_logit_softcapping": (0.0,),
    "decision.block_count": (0,),
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0.0, 1.0),
}
YARN_KEYS = {
    **{"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"},
    **{"yarn_truncate": "truncate", "original_context_length": "original_max_position_embeddings"},
}
UNKNOWN_TRANSFORMS = ("prism.",)  # metadata that says the weights are stored rotated
SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
EXPERT_NAMES = (
    (r"moe\.router\.weight", "ffn_gate_inp.weight"),
    (r"moe\.(\w+)_proj", r"ffn_\2_exps.weight"),
    (r"mlp\.router\.weight", "ffn_gate_inp_shexp.weight"),
    (r"mlp\.(\w+)_proj\.weight", r"ffn_\2_shexp.weight"),
)


def gguf_names(names: list[str], layers: int) -> dict[str, str]:
    """From our names to llama.cpp's usual ones."""
    dense_names, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, layers), {}
    with_experts = tuple(name.removesuffix("moe.router.weight") for name in names if name.endswith("moe.router.weight"))
    for name in names:
        theirs = name
        for pattern, replacement in EXPERT_NAMES if name.startswith(with_experts) else ():
            theirs = re.sub(rf"model\.layers\.(\d+)\.{pattern}", rf"blk.\1.{replacement}", theirs)
        found[name] = dense_names.get_name(theirs, try_suffixes=(".weight", ".bias")) or theirs
    return found


def read_config(file: GgufFile) -> Architecture:
    if file.architecture in ARCHITECTURES:
        settings = _like_llama(file, _usual_settings(file))
        architecture = read_architecture(
            settings | {"stock_config": _as_stock(file, read_architecture(settings).config)}
        )
    elif family := gguf_families().get(file.architecture):
        architecture = read_architecture(family.from_gguf(file, _usual_settings(file)))
        _refuse_unless(file, "attention.scale", float, 0.0)
    else:
        raise UsageError(
            f"{file.path} holds a model of the architecture {file.architecture[:40]}. "
            f"Bypath runs {', '.join([*ARCHITECTURES, *gguf_families()])}."
        )
    if not architecture.config.sigmoid_router:
        _refuse_unless(file, "expert_gating_func", int, 0, 1)  # softmax
    if file.rope_factors is not None:
        _check_rope_factors(file, architecture.config, file.rope_factors)
    return architecture


def _usual_settings(file: GgufFile) -> dict[str, Any]:
    """Under the names of a stock config.json."""
    _refuse_unread_settings(file)
    hidden, heads = file.setting("embedding_length"), max(file.per_layer("attention.head_count"))
    head_dim = file.setting("attention.key_length", int, hidden // max(heads, 1))
    rotated = file.setting("rope.dimension_count", int, head_dim)
    # The product with the head's size is rounded down, so it must not fall just short.
    share = math.ceil(10**6 * rotated / max(head_dim, 1)) / 10**6
    return {
        "vocab_size": file.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "intermediate_size": max(file.per_layer("feed_forward_length", 0)),
        "num_hidden_layers": file.layer_count,
        "num_attention_heads": heads,
        "num_key_value_heads": max(file.per_layer("attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "max_position_embeddings": file.setting("context_length"),
        "rope_parameters": _rope(file) | ({"partial_rotary_factor": share} if share != 1 else {}),
        "rms_norm_eps": file.setting("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }


def _like_llama(file: GgufFile, usual: dict[str, Any]) -> dict[str, Any]:
    _refuse_unless(file, "rope.dimension_count", int, usual["head_dim"])
    # Granite scales what each block adds. Scaling the embeddings the other way does the same, and changes no weight.
    residual = multiplier(file, "residual_scale")
    return usual | {
        **_experts(file),
        "model_type": "bypath",
        "attention_window": file.setting("attention.sliding_window", int, 0) or None,
        "rope_parameters": _with_llama3_rope(file, usual["rope_parameters"]),
        "rms_norm_eps": usual["rms_norm_eps"] / residual**2,
        "embedding_scale": multiplier(file, "embedding_scale") / residual,
        "qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
        "qk_norm_across_heads": file.architecture == "olmoe",
        "qkv_bias": "blk.0.attn_q.bias" in file.tensors or "blk.0.attn_qkv.bias" in file.tensors,
        "output_bias": "blk.0.attn_output.bias" in file.tensors,
    }


def _as_stock(file: GgufFile, config: ModelFields) -> dict[str, Any]:
    """The settings of the stock model that computes the same from the file's own weights."""
    kind = re.sub(r"(\d)moe", r"\1_moe", file.architecture)
    kind = "mistral" if kind == "llama" and config.attention_window else kind
    kind = (
        {"llama": "mixtral", "mistral": "mixtral", "granite": "granitemoe"}.get(kind, kind)
        if config.num_token_experts
        else kind
    )
    names = dict(zip(SAME_NAME_FIELDS, SAME_NAME_FIELDS)) | architecture_class(kind).renamed_fields
    settings = {theirs: getattr(config, ours) for theirs, ours in names.items()} | {"model_type": kind}
    if file.architecture in GRANITES:
        settings["attention_multiplier"] = gain_of(file, config, ".q_proj.") / math.sqrt(config.head_dim)
        settings |= {"embedding_multiplier": config.embedding_scale, "logits_scaling": multiplier(file, "logit_scale")}
    return settings | {"attention_bias": config.qkv_bias and config.output_bias}


def sampling_settings(file: GgufFile) -> dict[str, Any]:
    """`general.sampling.*`, under the names of generation_config.json. The file's floats have 32 bits."""
    stored = {ours: file.get(f"general.sampling.{key}", float, None) for key, ours in SAMPLING_KEYS.items()}
    found: dict[str, Any] = {name: max(0.0, float(f"{each:.6g}")) for name, each in stored.items() if each is not None}
    if (top_k := file.get("general.sampling.top_k", int, None)) is not None:
        found["top_k"] = max(0, top_k)
    if found.get("temperature") == 0:
        return {name: each for name, each in found.items() if name == "repetition_penalty"} | {"do_sample": False}
    return found | ({"do_sample": True} if found.keys() - {"repetition_penalty"} else {})


def multiplier(file: GgufFile, key: str) -> float:
    """In llama.cpp, 0 means that there is none, and only Granite has any outside its rope."""
    is_read = file.architecture in GRANITES or key.startswith("rope.")
    value = (file.setting(key, float, 0) if is_read else 0) or 1.0
    check_number(f"{key} in {file.path}", value, positive=True)
    return float(value)


def gain_of(file: GgufFile, config: ModelFields, name: str) -> float:
    """What our tensor `name` is multiplied by, to take in Granite's other two multipliers."""
    if ".q_proj." in name and file.architecture in GRANITES and file.setting("attention.scale", float, 0):
        return multiplier(file, "attention.scale") * math.sqrt(config.head_dim)
    return 1 / multiplier(file, "logit_scale") if name == "model.norm.weight" else 1.0


def rope_factors(rope: RopeSpec, head_dim: int) -> np.ndarray:
    """llama.cpp stores a rope scaling as what each plain frequency is divided by."""
    return RopeSpec("default", rope.theta, share=1 if rope.kind == "proportional" else rope.share).frequencies(
        head_dim
    ) / rope.frequencies(head_dim)


def _experts(file: GgufFile) -> dict[str, Any]:
    if not (count := file.setting("expert_count", int, 0)):
        return {}
    shared = "blk.0.ffn_up_shexp.weight"
    return {
        "num_token_experts": count,
        "experts_per_token": file.setting("expert_used_count"),
        "token_expert_intermediate_size": file.shape("blk.0.ffn_down_exps.weight")[-1],
        "normalise_top_k": file.architecture not in KEEPS_SOFTMAX_WEIGHTS,
        "shared_expert_intermediate_size": file.shape(shared)[0] if shared in file.tensors else 0,
        "shared_expert_gate": "blk.0.ffn_gate_inp_shexp.weight" in file.tensors,
    }


def _rope(file: GgufFile) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", float, 10000.0)}
    _refuse_unless(file, "rope.scaling.type", str, "linear", "none", "yarn")
    is_new = f"{file.architecture}.rope.scaling.factor" in file.metadata
    factor = multiplier(file, "rope.scaling.factor" if is_new else "rope.scale_linear")
    if factor == 1 or (kind := file.setting("rope.scaling.type", str, "linear")) == "none":
        return rope
    stored = {name: file.setting(f"rope.scaling.{key}", float, None) for key, name in YARN_KEYS.items()}
    own = {name: value for name, value in stored.items() if value is not None and kind == "yarn"}
    return rope | own | {"rope_type": kind, "factor": factor}


def _with_llama3_rope(file: GgufFile, rope: dict[str, Any]) -> dict[str, Any]:
    if file.rope_factors is None:
        return rope
    if rope["rope_type"] != "default":
        raise UsageError(
            f"{file.path} has both {ROPE_FACTORS} and a {rope['rope_type']} rope scaling, which Bypath lacks."
        )
    return rope | LLAMA3_ROPE | {"rope_type": "llama3", "factor": float(file.rope_factors.max())}


@np.errstate(divide="ignore")
def _check_rope_factors(file: GgufFile, config: ModelFields, stored: np.ndarray) -> None:
    """The file holds only the outcome of its rope scaling, so the settings that were assumed are tried against that."""
    last = config.of_layer(config.num_hidden_layers - 1)
    ours = rope_factors(RopeSpec.from_parameters(last.rope_parameters or {}), last.head_dim)
    if stored.shape != ours.shape or not np.allclose(1 / stored, 1 / ours, rtol=1e-3):
        raise UsageError(f"{ROPE_FACTORS} in {file.path} is a rope scaling other than Llama 3's or Gemma 4's.")


def _refuse_unread_settings(file: GgufFile) -> None:
    for key, off in SETTINGS_OFF.items():
        _refuse_unless(file, key, type(off[0]), *off)
    if file.architecture == "granite":  # which uses this one to turn rope off
        _refuse_unless(file, "rope.scaling.finetuned", bool, True)
    if unknown := [key for key in file.metadata if key.startswith(UNKNOWN_TRANSFORMS)]:
        raise UsageError(f"{file.path} sets {unknown[0]}, which Bypath does not support.")


def _refuse_unless(file: GgufFile, key: str, kind: type, *allowed: Any) -> None:
    if (value := file.setting(key, kind, allowed[0])) not in allowed:
        raise UsageError(f"{file.path} sets {key} to {value!r}, which Bypath does not support.")
