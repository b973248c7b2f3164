"""A token-routed model as the first stock architecture that computes the same."""

import copy
from typing import Any

import torch
from torch import Tensor

from bypath.checkpoint.translate import Translation, translate
from bypath.config import BypathConfig
from bypath.errors import UsageError, log

CLASSES = {
    "mixtral": "MixtralForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "olmoe": "OlmoeForCausalLM",
}


def to_stock(config: BypathConfig) -> Translation:
    if config.qk_norm_across_heads and config.num_attention_heads * config.head_dim != config.hidden_size:
        raise UsageError("This model would export as an OLMoE, whose heads must add up to its hidden size.")
    if merges_shared_expert(config):
        log.warning("No stock model has this shared expert, so each expert gets a copy of it, and runs more slowly.")
        config = copy.deepcopy(config)
        config.token_expert_intermediate_size += config.shared_expert_intermediate_size
        config.shared_expert_intermediate_size = 0
    candidates = [translate(config, model_type, _own_settings(config, model_type)) for model_type in CLASSES]
    return min(candidates, key=lambda each: len(each.obstacles)).require("a stock model")


def merges_shared_expert(config: BypathConfig) -> bool:
    """A token's weights sum to 1, so neurons that every expert has count exactly once."""
    return bool(config.shared_expert_intermediate_size) and not config.shared_expert_gate and config.normalise_top_k


def merge_shared_expert(config: BypathConfig, tensors: dict[str, Tensor]) -> None:
    for layer in filter(config.has_token_experts, range(config.num_hidden_layers)):
        for projection, axis in (("gate_proj", 1), ("up_proj", 1), ("down_proj", 2)):
            name = f"model.layers.{layer}.moe.{projection}"
            shared = tensors.pop(f"model.layers.{layer}.mlp.{projection}.weight")
            tensors[name] = torch.cat([tensors[name], shared.expand(len(tensors[name]), -1, -1)], axis)


def _own_settings(config: BypathConfig, model_type: str) -> dict[str, Any]:
    dense_layers = [layer for layer in range(config.num_hidden_layers) if not config.has_token_experts(layer)]
    biases = {"attention_bias": config.qkv_bias and config.output_bias}
    # Our weights already hold Granite's other multipliers.
    multipliers = {"embedding_multiplier": config.embedding_scale, "attention_multiplier": config.head_dim**-0.5}
    own: dict[str, dict[str, Any]] = {
        "mixtral": {},
        "granitemoe": biases | multipliers | {"residual_multiplier": 1.0, "logits_scaling": 1.0},
        "qwen3_moe": biases | {"mlp_only_layers": dense_layers},
        "qwen2_moe": {"mlp_only_layers": dense_layers},
        "olmoe": biases,
    }
    return own[model_type] | {"architectures": [CLASSES[model_type]]}
