"""Other formats in Bypath's terms: their settings as a BypathConfig, and their tensor names as ours."""

import math
import re
from typing import Any

from transformers import AutoConfig

from bypath.config import BypathConfig
from bypath.errors import UsageError, check_choice

MODEL_TYPES = ("bypath", "llama", "qwen2", "qwen3", "qmod", "slmoe")
SHAPE_FIELDS = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
SAME_NAME_FIELDS = (
    *SHAPE_FIELDS,
    *("intermediate_size", "num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps"),
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "initializer_range"),
    *("tie_word_embeddings", "use_cache", "pad_token_id", "bos_token_id", "eos_token_id"),
)
# Each stock feature that the decoder lacks, with the values that leave it off.
FEATURES_OFF: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "use_sliding_window": (False,),
    "quantization_config": (),
    "per_layer_config": ({},),
}
REFERENCE_FIELDS = {
    "qmod": {
        "mod_layers": "depth_layers",
        "mod_capacity": "depth_capacity",
        "mod_intermediate_size": "depth_intermediate_size",
        "router_aux_coef": "depth_loss_weight",
    },
    "slmoe": {
        "num_experts": "num_experts",
        "num_experts_per_sequence": "experts_per_plan",
        "expert_intermediate_size": "expert_intermediate_size",
        "expert_output_scale": "expert_output_scale",
        "router_prefix_length": "plan_prefix",
        "router_jitter_noise": "plan_jitter",
        "router_aux_loss_coeff": "balance_loss_weight",
        "router_z_loss_coeff": "z_loss_weight",
    },
}
# From our names to SLMoE's, applied in order.
SLMOE_NAMES = (
    (r"^model\.embed_tokens", "transformer.wte"),
    (r"^model\.norm", "transformer.ln_f"),
    (r"^model\.planner\.weight", "router.proj.weight"),
    (r"^model\.planner", "router"),
    (r"^model\.layers", "transformer.h"),
    (r"_layernorm", "_norm"),
    (r"self_attn", "attention"),
    (r"experts\.(\w+)_proj", r"experts.\1_weight"),
)


def import_config(settings: dict[str, Any]) -> BypathConfig:
    """`settings` is the content of a config.json."""
    kind = settings.get("model_type")
    check_choice("The model_type in config.json", kind, MODEL_TYPES)
    renamed = REFERENCE_FIELDS.get(str(kind), {})
    if missing := [name for name in (*SHAPE_FIELDS, *renamed) if name not in settings]:
        raise UsageError(f"config.json lacks {', '.join(missing)}.")
    if kind == "bypath":
        return BypathConfig(**settings)

    for name, off in FEATURES_OFF.items():
        if settings.get(name) not in (None, *off):
            raise UsageError(f"This model sets {name} to {settings[name]!r}, which Bypath does not support.")
    if unknown := set(settings.get("layer_types") or ()) - {"full_attention"}:
        raise UsageError(f"This model has layers of type {', '.join(sorted(unknown))}, which Bypath does not support.")
    if not renamed:
        settings = _with_stock_defaults(settings)

    fields = {name: settings[name] for name in SAME_NAME_FIELDS if settings.get(name) is not None}
    fields |= {ours: settings[theirs] for theirs, ours in renamed.items()}
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    biased = bool(settings.get("attention_bias"))
    fields |= {"qk_norm": kind not in ("llama", "qwen2"), "qkv_bias": biased, "output_bias": biased}
    if kind == "qwen2":
        fields |= {"qkv_bias": True, "output_bias": False}
    if kind == "slmoe":
        fields |= {"intermediate_size": 0, "embedding_scale": math.sqrt(fields["hidden_size"])}
        fields |= {"scale_residual_init": True, "freeze_pad_embedding": False}
    return BypathConfig(**fields)


def stored_name(kind: str, name: str) -> str:
    """What a checkpoint of model_type `kind` calls our tensor `name`."""
    for pattern, replacement in SLMOE_NAMES if kind == "slmoe" else ():
        name = re.sub(pattern, replacement, name)
    return name


def has_interleaved_pairs(kind: str, name: str) -> bool:
    """SLMoE rotates features (2j, 2j + 1), where we rotate (j, j + head_dim / 2)."""
    return kind == "slmoe" and bool(re.search(r"\.[qk]_(proj|norm)\.", name))


def _with_stock_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    try:
        return AutoConfig.for_model(**settings).to_dict()
    except Exception as error:  # its validators raise classes of their own
        raise UsageError(f"config.json is not a valid {settings['model_type']} config: {error}") from error
