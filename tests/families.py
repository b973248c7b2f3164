"""Tiny random models of the newer families, made by transformers. No size fills a tile, and each window is short."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from support import DENSE
from transformers import AutoConfig, AutoModelForCausalLM

BASE = DENSE | {"hidden_size": 48, "num_hidden_layers": 4, "max_position_embeddings": 1000, "eos_token_id": None}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 250}
QWEN = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 10, "linear_value_head_dim": 14},
    **{"head_dim": 24, "layer_types": ["linear_attention", "full_attention"] * 2},
}
QWEN_MOE = QWEN | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
QWEN_MOE |= {"shared_expert_intermediate_size": 24}
GEMMA = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"] * 2, "tie_word_embeddings": True}
GEMMA4 = GEMMA | {"global_head_dim": 40, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 9.0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA3_ROPE = {
    "rope_theta": 900.0,
    "rope_local_base_freq": 70.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", QWEN | {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_MOE),
    "qwen3_next": ("qwen3_next", QWEN_MOE | {"mlp_only_layers": [1], "attention_bias": True}),
    "gemma3": ("gemma3_text", GEMMA | GEMMA3_ROPE | {"query_pre_attn_scalar": 20}),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 20},
    ),
    "gemma4_e": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": BASE["vocab_size"]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA | KEYS_AS_VALUES | {"global_head_dim": 40}),
    "gpt_oss": (
        "gpt_oss",
        {"sliding_window": 21, "num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 20}
        | {"rope_parameters": YARN | {"truncate": False}, "swiglu_limit": 1.5},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 1, "moe_intermediate_size": 20}
        | {"num_experts": 6, "num_experts_per_tok": 3, "routed_scaling_factor": 1.5, "head_dim": 8}
        | {"tie_word_embeddings": True},
    ),
}
_models = tempfile.TemporaryDirectory(prefix="bypath-families-")


def disturbed(model, deviation=0.1):
    """Every norm, bias and scale leaves its neutral value, and the logits get a deviation above 2."""
    with torch.no_grad():
        for name, tensor in dict(model.state_dict(keep_vars=True)).items():
            if not (name == "lm_head.weight" and model.config.tie_word_embeddings):
                tensor.add_((deviation if tensor.ndim > 1 else 0.2) * torch.randn_like(tensor))
            if name.endswith("A_log"):  # from heads that forget at once to heads that hardly do
                tensor.uniform_(-5, 2)
            if name.endswith(("model.norm.weight", "embedding_norm.weight")):
                tensor.add_(1.5)
    return model.eval()


def new_family(name, deviation=0.1, **changes):
    torch.manual_seed(0)
    kind, settings = FAMILIES[name]
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(BASE | settings | changes)))
    return disturbed(AutoModelForCausalLM.from_config(config), deviation)


@cache
def saved_family(name):
    """The model, and its folder. Do not change either."""
    with torch.random.fork_rng(devices=[]):
        (model := new_family(name)).save_pretrained(folder := Path(_models.name, name))
    return model, folder


@torch.no_grad()
def add_outliers(model, where):
    """In one feature of a few tokens' residual streams; or in one of every key, which its queries make up for."""
    if where == "stream":
        embedding = model.model.embed_tokens.weight
        embedding[::9, 5] = 1000 * embedding.std()
        return
    one = float(model.config.model_type.startswith(("qwen", "gemma3")))  # which their norms add to the gain
    for attention in (each for each in model.modules() if hasattr(each, "k_norm")):
        last = attention.head_dim - 1
        pair = [last] if model.config.model_type.startswith("qwen") else [last // 2, last]  # that rotate together
        for norm, factor in ((attention.k_norm, 1000), (attention.q_norm, 1 / 1000)):
            norm.weight[pair] = (norm.weight[pair] + one) * factor - one


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def in_mxfp4(model, folder):
    """Save a gpt-oss with random experts in MXFP4, as it is published, and give the model the same."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model.save_pretrained(folder)
    packed = {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = weight.shape
            blocks = packed[f"{name}_blocks"] = torch.randint(
                256, (experts, rows, columns // 32, 16), dtype=torch.uint8
            )
            scales = packed[f"{name}_scales"] = torch.randint(120, 122, blocks.shape[:-1], dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(folder, lambda old: {name: old[name] for name in old if f"{name}_blocks" not in packed} | packed)
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(settings))
