"""Tiny random models of the architectures with Llama's block, made by transformers."""

import torch
from families import YARN
from support import DENSE
from transformers import AutoConfig, AutoModelForCausalLM

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
GRANITE = {
    **{"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 1.7},
    "head_dim": 8,
}
STOCK = {
    "llama": ("llama", {}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    "llama3 rope": ("llama", {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen3 with windows": ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "yarn": ("qwen2", {"rope_parameters": YARN | {"original_max_position_embeddings": 100}}),
    "yarn with its options": (
        "llama",
        {
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 100, "beta_fast": 4.0, "attention_factor": 1.3}
        },
    ),
    "granite": ("granite", GRANITE | {"attention_bias": True}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 8, "tie_word_embeddings": True}),
    "lfm2 with biases": (
        "lfm2",
        {"layer_types": ["conv", "conv", "full_attention"], "conv_bias": True, "conv_L_cache": 4},
    ),
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3}
QWEN_EXPERTS = EXPERTS | {"moe_intermediate_size": 20}
SLIDING = {"use_sliding_window": True, "sliding_window": 30}
MOES = {
    "granitemoe": GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 6},
    "olmoe": EXPERTS | {"head_dim": 8},
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 24, "mlp_only_layers": [1]} | SLIDING,
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 2, "num_hidden_layers": 4} | SLIDING,
}


def save_stock(folder, kind, published=True, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **DENSE | {"hidden_size": 48} | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size="50KB", save_original_format=published)
    return model.eval()
