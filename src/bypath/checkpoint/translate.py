"""A model in another architecture's settings and tensors, by running that architecture's importer backwards.

The settings are then imported again. Whatever does not come back the same is what the format cannot hold.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from bypath.checkpoint.arch import architecture_class, read_architecture
from bypath.checkpoint.arch.base import SAME_NAME_FIELDS, Architecture
from bypath.config import BypathConfig
from bypath.errors import UsageError
from bypath.fields import ModelFields
from bypath.tensors import model_tensors

# These change how a model trains, and not what it computes. What the last two have learnt is checked as tensors.
TRAINING_ONLY = (
    *("format_version", "initializer_range", "scale_residual_init", "freeze_pad_embedding", "plan_jitter"),
    *("depth_loss_weight", "balance_loss_weight", "z_loss_weight", "depth_tracking", "balance_bias_rate"),
)
LEARNT_STATE = {"threshold": "depth_tracking", "balance_bias": "balance_bias_rate"}
FOLLOWED_FIELDS = (
    "tie_word_embeddings",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)  # loading or tuning may change
STALE_SETTINGS = ("tie_embedding", "torch_dtype", "auto_map", "transformers_version")
REFERENCE_CLASSES = {"qmod": "QMoDForCausalLM", "slmoe": "SLMoEForCausalLM"}


class Translation(NamedTuple):
    settings: dict[str, Any]  # its config.json
    architecture: Architecture
    obstacles: list[str]

    def require(self, target: str) -> "Translation":
        if self.obstacles:
            raise UsageError(f"This model cannot be {target}: {'; '.join(self.obstacles)}. Try --format standalone.")
        return self


def translate(config: BypathConfig, model_type: str, own: dict[str, Any]) -> Translation:
    """`own` are the settings of `model_type` that do not simply rename one of ours."""
    ours = config.to_dict() | {"depth_intermediate_size": _depth_width(config)}
    settings = {"model_type": model_type} | {name: ours[name] for name in SAME_NAME_FIELDS}
    settings |= {theirs: ours[name] for theirs, name in architecture_class(model_type).renamed_fields.items()}
    # None takes a setting away.
    settings = {name: value for name, value in (settings | own).items() if value is not None or name not in own}
    return _checked(config, settings)


def to_own_architecture(config: BypathConfig) -> Translation:
    """That of the model which it was loaded from, as a text model with no wrapper."""
    settings = config.stock_config | {name: getattr(config, name) for name in FOLLOWED_FIELDS}
    settings = {name: value for name, value in settings.items() if name not in STALE_SETTINGS}
    stock = AutoConfig.for_model(**settings)
    settings["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING[type(stock)].__name__]
    return _checked(config, settings)


def _checked(config: BypathConfig, settings: dict[str, Any]) -> Translation:
    architecture, model_type = read_architecture(settings), settings["model_type"]
    wanted, got = _behaviour(config), _behaviour(architecture.config)
    obstacles = [
        f"its {name} is {value!r}, where {model_type} has {got[name]!r}"
        for name, value in wanted.items()
        if got.get(name, value) != value
    ]
    return Translation(settings, architecture, obstacles)


def to_reference(config: BypathConfig, model_type: str) -> Translation:
    own = {"architectures": [REFERENCE_CLASSES[model_type]], "rope_parameters": None}
    own |= {"rope_theta": (config.rope_parameters or {})["rope_theta"]}
    if model_type == "qmod":
        own |= {"hidden_act": "silu", "attention_bias": False, "attention_dropout": 0.0}  # type: ignore[dict-item]
    elif config.num_experts:
        own |= {"intermediate_size": None}
    else:
        raise UsageError("This model cannot be an slmoe: its num_experts is 0.")
    return translate(config, model_type, own).require(f"saved as {model_type}")


def without_router_state(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """No other format has thresholds or a balancing bias, so they must still be zero."""
    for name, tensor in tensors.items():
        if (setting := LEARNT_STATE.get(name.rpartition(".")[2])) and tensor.any():
            raise UsageError(
                f"This model was trained with {setting}, and the format has no place for its {name}. "
                f"Train it without, or try --format standalone."
            )
    return {name: each for name, each in tensors.items() if name.rpartition(".")[2] not in (*LEARNT_STATE, "quantiles")}


def stored_tensors(architecture: Architecture, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Ours, under the architecture's names and in its layout. `tensors` is emptied, to save memory."""
    for name in tensors:
        tensors[name] = architecture.to_theirs(name, tensors[name])
    return placed_tensors(architecture, tensors)


def placed_tensors(architecture: Architecture, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same, for values that are the architecture's already."""
    stored, specs = dict[str, Tensor](), model_tensors(architecture.config.spec())
    while tensors:
        name, tensor = tensors.popitem()
        slices = architecture.locate(name, specs[name], ())
        for where, part in zip(slices, tensor if specs[name].is_bank else [tensor], strict=True):
            if where.name not in stored:
                stored[where.name] = torch.empty(where.shape, dtype=tensor.dtype)
            stored[where.name][where.part][where.pick] = part.T if where.transposed else part
    return stored


def for_older_readers(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 and other runtimes know these settings by older names, and would silently take defaults."""
    settings = {name: value for name, value in settings.items() if name != "_name_or_path"}
    rope = dict(settings.get("rope_parameters") or {})
    if "rope_theta" not in rope or settings["model_type"] == "bypath":
        return settings
    older = {"rope_theta": rope.pop("rope_theta"), "torch_dtype": settings["dtype"]}
    return settings | older | ({} if rope.get("rope_type", "default") == "default" else {"rope_scaling": rope})


def _behaviour(config: ModelFields) -> dict[str, Any]:
    """The settings that decide what the model computes, each in one spelling."""
    layers = range(config.num_hidden_layers)
    with_experts = [layer for layer in layers if config.has_token_experts(layer)]
    fields = {name: getattr(config, name) for name in ModelFields.__annotations__ if name not in TRAINING_ONLY}
    fields |= {"token_expert_layers": with_experts, "depth_intermediate_size": _depth_width(config)}
    fields |= {"dropped_layers": config.dropped_layers or None}
    idle_prefixes = [
        *(() if config.depth_layers else ("depth_capacity", "depth_gate", "depth_intermediate_size")),
        *(() if config.num_experts else ("plan", "expert_", "experts_per_plan", "whole_experts")),
        *(() if with_experts else ("token_expert_", "experts_per_token", "normalise_top_k", "shared_expert_")),
        *(("intermediate_size",) if len(with_experts) == len(layers) else ()),
    ]
    return {name: value for name, value in fields.items() if not name.startswith(tuple(idle_prefixes))}


def _depth_width(config: ModelFields) -> int:
    return config.intermediate_size if config.depth_intermediate_size is None else config.depth_intermediate_size
