"""From a size and a routing to a model's shape, and the training defaults that go with it.

Twins of one size share their attention and their active FFN width; they differ only in routing.
"""

import math
from dataclasses import replace
from typing import Any

from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.source import open_source
from bypath.config import BypathConfig
from bypath.errors import UsageError, check_choice
from bypath.train.copying import can_copy
from bypath.train.settings import BUDGETS, MODEL_KEYS, Settings

SIZES = {"tiny": 2, "small": 4, "medium": 8, "large": 16, "1b": 28}
REFERENCE_SIZES = {"qmod-50m": "qmod", "slmoe-25m": "slmoe"}  # and the routing that each has unless another is given
SHORT_SIZES = {"micro": 64, "mini": 96}  # hidden sizes, with two layers and short rows, for a run of minutes on a CPU
SHORT_CONTEXT, SHORT_ROWS = 128, 16
ROUTINGS = ("dense", "depth", "experts", "both", "moe", "qmod", "slmoe")
TOKENS_PER_PARAMETER, TUNING_EPOCHS = 20, 2
ROUTED_TRAINING = {"plan_from_lead": True, "short_prefix_share": 0.25, "routed_rate": 0.5, "routed_period": 4}
REFERENCE_TRAINING = {"plan_from_lead": False, "short_prefix_share": 0.0, "routed_rate": 1.0, "routed_period": 1}
CLUSTER_TRAINING = {"short_prefix_share": 0.0, "dense_share": 0.1, "own_rate": 2.0, "own_period": 8}
WHOLE_TRAINING = {"own_rate": 1.5, "own_period": 4}
ROUTED_IN_A_ROW = 3
LORA_TRAINING = {"learning_rate": 5e-4, "compile": False}
DEPTH_GATE = {"depth_gate": "sigmoid", "depth_tracking": True}
CLUSTERS = {
    **{"num_experts": 8, "experts_per_plan": 1, "planner": "clusters", "plan_reads": "last"},
    **{"balance_loss_weight": 0.0, "z_loss_weight": 0.0},
}
# These are of experts that are only FFNs.
FFN_KEYS = {"expert_intermediate_size", "experts_per_plan", "expert_output_scale"}
# These are of the learned planner, which plans mixtures of narrow experts.
LEARNED_KEYS = {
    *("experts_per_plan", "expert_output_scale", "plan_jitter"),
    *("balance_loss_weight", "balance_bias_rate", "z_loss_weight"),
}


def dense_shape(size: str | int) -> dict[str, Any]:
    """The dial is the hidden size in units of 64."""
    name = str(size).lower()
    if name in REFERENCE_SIZES:
        return _reference_shape(name)
    if name in SHORT_SIZES:
        return _short_shape(SHORT_SIZES[name])
    dial = SIZES.get(name) or (int(name) if name.isdecimal() else 0)
    if not 2 <= dial <= 64:
        names = ", ".join([*SHORT_SIZES, *SIZES, *REFERENCE_SIZES])
        raise UsageError(f"size must be one of {names}, or a number from 2 to 64, not {size!r}.")
    return _dial_shape(dial)


def _reference_shape(name: str) -> dict[str, Any]:
    """The published model without its routing: a dense FFN of the width that a token uses."""
    config = BypathConfig.preset(name)
    width = config.intermediate_size or config.experts_per_plan * config.expert_intermediate_size
    return {key: getattr(config, key) for key in (*_dial_shape(2), "rope_parameters")} | {"intermediate_size": width}


def _short_shape(hidden: int) -> dict[str, Any]:
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), hidden // 32)
    widths = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "head_dim": 32}
    return _dial_shape(2) | heads | widths | {"num_hidden_layers": 2, "max_position_embeddings": SHORT_CONTEXT}


def _dial_shape(dial: int) -> dict[str, Any]:
    return {
        "vocab_size": min(1024 * 2 ** math.floor(math.log2(dial)), 32768),
        "hidden_size": 64 * dial,
        "intermediate_size": 192 * dial,
        "num_hidden_layers": dial + 1,
        "num_attention_heads": dial,
        "num_key_value_heads": dial // 2 if dial % 2 == 0 else dial,
        "head_dim": 64,
        "max_position_embeddings": 512 if dial < 8 else 1024 if dial < 16 else 2048,
        "tie_word_embeddings": False,
        "scale_residual_init": True,
    }


def routing_fields(routing: str, dense: BypathConfig, given: dict[str, Any]) -> dict[str, Any]:
    """`given` is the model's fields that the user set, which say what kind of experts is meant."""
    check_choice("routing", routing, ROUTINGS)
    width = dense.intermediate_size
    qmod = every_other_layer(dense)
    depth = qmod | DEPTH_GATE
    expert_width = max(1, width // 6)
    learned = {
        "intermediate_size": width - 2 * expert_width,
        "num_experts": 4,
        "experts_per_plan": 2,
        "expert_intermediate_size": expert_width,
        "expert_output_scale": 2.0,
        "plan_reads": "last",
        "balance_loss_weight": 0.0,
        "balance_bias_rate": 0.01,
    }
    if routing in ("experts", "both"):
        _check_recipe_is_named(dense, given)
    ffns: dict[str, Any] = {"intermediate_size": 0, "expert_intermediate_size": max(1, width)}
    clusters: dict[str, Any] = ({"whole_experts": True} if given.get("whole_experts", True) else ffns) | CLUSTERS
    experts = clusters if given.get("planner", "clusters") == "clusters" else learned
    moe = {
        "num_token_experts": 16,
        "experts_per_token": 2,
        "token_expert_intermediate_size": max(1, width // 2),
        "balance_bias_rate": 0.01,
    }
    slmoe = {
        "intermediate_size": 0,
        "num_experts": 64,
        "experts_per_plan": 13,
        "expert_intermediate_size": max(1, round(width / 13)),
        "embedding_scale": math.sqrt(dense.hidden_size),
    }
    recipes: list[dict[str, Any]] = [{}, depth | _thin_layers(dense, given), experts, depth | experts, moe, qmod, slmoe]
    return recipes[ROUTINGS.index(routing)]


def _thin_layers(dense: BypathConfig, given: dict[str, Any]) -> dict[str, Any]:
    """Three routed layers in place of every second one, paid for by narrower FFNs in the full layers.

    A number of layers that the user gave stays, and so do two full ones, which the copying start needs.
    """
    if "depth_layers" in given:
        return {}
    layers, width = dense.num_hidden_layers, dense.intermediate_size
    if "num_hidden_layers" in given:
        full = max(math.ceil(layers / (1 + ROUTED_IN_A_ROW)), min(2, layers - 1))
    else:
        full, layers = math.ceil(layers / 2), layers + (ROUTED_IN_A_ROW - 1) * (layers // 2)
    routed = sorted({*range(layers)} - {math.ceil(number * layers / full) for number in range(full)})
    fields: dict[str, Any] = {"num_hidden_layers": layers, "depth_layers": routed}
    if len(routed) <= full or "intermediate_size" in given:
        return fields
    # An eighth of a further block costs about 3/16 of an FFN.
    narrower = 8 * max(1, round(width * (1 - 3 / 16 * (len(routed) / full - 1)) / 8))
    return fields | {"intermediate_size": narrower, "depth_intermediate_size": width}


def _check_recipe_is_named(dense: BypathConfig, given: dict[str, Any]) -> None:
    """A setting that whole experts cannot have must not choose another recipe by itself."""
    if "planner" not in given and (learned := sorted(given.keys() & LEARNED_KEYS)):
        raise UsageError(
            f"{learned[0]} is a setting of the learned planner, and the default recipe has whole experts that clusters "
            "choose. Add --set planner=learned for that other recipe, or leave the setting out."
        )
    causes = [*sorted(given.keys() & FFN_KEYS), *["tie_word_embeddings"] * dense.tie_word_embeddings]
    causes += ["intermediate_size=0"] * (given.get("intermediate_size") == 0)
    if causes and "whole_experts" not in given and given.get("planner", "clusters") == "clusters":
        raise UsageError(
            f"The default recipe's experts are whole models, which cannot have {causes[0]}. "
            "Add --set whole_experts=false for experts that are only FFNs."
        )


def model_config(settings: Settings, base: BypathConfig | None = None) -> BypathConfig:
    """`base` is the config of the model that the run starts from, if that is open already."""
    if settings.start_from:
        base = base or Checkpoint(open_source(settings.start_from)).config
        stock = {"stock_config": base.stock_config} if hasattr(base, "stock_config") else {}
        return BypathConfig(**model_fields(base) | stock | added_routing(settings, base) | settings.model)
    shape = dense_shape(settings.size or "tiny")
    dense = BypathConfig(**shape | {key: value for key, value in settings.model.items() if key in shape})
    routed = routing_fields(_routing(settings), dense, settings.model)
    return BypathConfig(**shape | routed | (as_experts(settings.model) if has_ffn_clusters(routed) else settings.model))


def added_routing(settings: Settings, base: BypathConfig) -> dict[str, Any]:
    """What a routing adds to a trained model: routers on its own layers, and experts that start as copies of it."""
    check_choice("With --from, routing", routing := settings.routing or "dense", ("dense", "depth", "experts", "both"))
    if routing == "dense":
        return {}
    if base.depth_layers or base.has_plan():
        raise UsageError(f"--from keeps the routing that {settings.start_from} has. Leave out --routing.")
    depth = every_other_layer(base) | DEPTH_GATE if routing != "experts" else {}
    return depth | ({**CLUSTERS, "whole_experts": True, "tie_word_embeddings": False} if routing != "depth" else {})


def every_other_layer(dense: BypathConfig) -> dict[str, Any]:
    return {"depth_layers": list(range(1, dense.num_hidden_layers, 2)), "depth_capacity": 0.125}


def has_ffn_clusters(fields: dict[str, Any]) -> bool:
    return fields.get("planner") == "clusters" and not fields.get("whole_experts")


def as_experts(given: dict[str, Any]) -> dict[str, Any]:
    """An expert of a cluster is the whole FFN, so the FFN's width, if given alone, is the expert's."""
    if not given.get("intermediate_size") or "expert_intermediate_size" in given:
        return given
    return given | {"intermediate_size": 0, "expert_intermediate_size": given["intermediate_size"]}


def _routing(settings: Settings) -> str:
    return settings.routing or REFERENCE_SIZES.get(str(settings.size).lower(), "both")


def model_fields(config: BypathConfig) -> dict[str, Any]:
    return {key: getattr(config, key) for key in MODEL_KEYS}


def resolve(settings: Settings, config: BypathConfig) -> Settings:
    """Fill in every choice that shapes the result, so that a replay does not depend on defaults."""
    spec, pretrained = config.spec(), bool(settings.start_from)
    blocks = sum(spec.block_weights(index) for index, layer in enumerate(spec.layers) if not layer.dropped)
    active = spec.vocab * spec.hidden + blocks
    row_length = settings.row_length or min(config.max_position_embeddings, 512 if pretrained else 2048)
    if row_length > config.max_position_embeddings:
        raise UsageError(f"row_length {row_length} is past max_position_embeddings, {config.max_position_embeddings}.")
    if config.has_plan() and row_length <= config.plan_prefix:
        raise UsageError(f"row_length must exceed plan_prefix, {config.plan_prefix}, or no token would be scored.")
    width = spec.hidden / 128
    defaults: dict[str, Any] = {
        "row_length": row_length,
        "batch_rows": 8 if pretrained else 4 * 2 ** math.floor(1.5 * math.log2(max(width, 1))),
        "optimizer": "adamw" if pretrained else "muon",
        "learning_rate": 1e-4 if pretrained else 0.01 / width,
        "muon_learning_rate": 0.001 if pretrained else 0.008 / math.sqrt(width),
    }
    if str(settings.size).lower() in SHORT_SIZES:
        defaults["batch_rows"] = max(1, SHORT_ROWS * SHORT_CONTEXT // row_length)
    defaults |= REFERENCE_TRAINING if _routing(settings) in ("qmod", "slmoe") else ROUTED_TRAINING
    defaults["copying_start"] = not pretrained and _routing(settings) not in ("qmod", "slmoe") and can_copy(config)
    if settings.copying_start and (pretrained or not can_copy(config)):
        raise UsageError(
            "copying_start needs a new model with qk_norm, an untied and unscaled embedding, a hidden size above "
            "head_dim, and two layers that run every token."
        )
    if config.has_clusters():
        defaults |= CLUSTER_TRAINING | ({"dense_share": 0.0} if pretrained else {})
    if config.has_whole_experts():
        defaults |= WHOLE_TRAINING
    if config.has_pools():  # a pool plans from tokens that ran in the same row, and its shapes follow the plan
        defaults |= {"plan_from_lead": False, "compile": False}
    if not pretrained:
        defaults |= {"routing": _routing(settings), "size": "tiny"}
    defaults |= LORA_TRAINING if settings.lora else {}
    if all(getattr(settings, name) is None for name in BUDGETS):
        defaults |= {"epochs": TUNING_EPOCHS} if settings.lora else {"tokens": TOKENS_PER_PARAMETER * active}
    chosen = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return replace(settings, **chosen, model=model_fields(config))
