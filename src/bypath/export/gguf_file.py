"""A stock model's config, tensors and tokenizer as one GGUF file."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers import PreTrainedConfig

from bypath.checkpoint.gguf.settings import GRANITES, ROTATES_NEIGHBOURS, gguf_names, rope_factors
from bypath.config import BypathConfig
from bypath.errors import UsageError
from bypath.export.gguf_vocabulary import Vocabulary
from bypath.files import atomic_file
from bypath.rope import RopeSpec, halves_to_pairs
from bypath.spec import QUANTISED_BLOCK
from bypath.tensors import EMBEDDING, HEAD

FILE_TYPES = {"f16": "MOSTLY_F16", "f32": "ALL_F32", "q8_0": "MOSTLY_Q8_0", "q4_0": "MOSTLY_Q4_0"}
QUANTISED = {"q8_0": Type.Q8_0, "q4_0": Type.Q4_0}
ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "qwen2_moe": "qwen2moe"}  # where the names differ
NEEDS_OWN_HEAD = ("qwen3moe", "qwen2moe", "olmoe")


def check_gguf(config: BypathConfig) -> None:
    """llama.cpp's architectures have fewer options. Norms on queries and keys mean Qwen3 or OLMoE."""
    is_moe = bool(config.num_token_experts)
    is_olmoe_or_qwen2 = is_moe and (config.qk_norm_across_heads or config.shared_expert_gate)
    is_llama = not config.qk_norm and not (is_moe and (config.shared_expert_gate or config.embedding_scale != 1))
    lacks = {
        "attention biases beside qk_norm": config.qk_norm and (config.qkv_bias or config.output_bias),
        "Llama 3's rope scaling": not is_llama and (config.rope_parameters or {})["rope_type"] == "llama3",
        "dense layers among token_expert_layers": is_moe
        and not all(map(config.has_token_experts, range(config.num_hidden_layers))),
        f"normalise_top_k {config.normalise_top_k}": is_moe and config.normalise_top_k == is_olmoe_or_qwen2,
        "head_dim other than hidden_size / num_attention_heads": is_olmoe_or_qwen2
        and config.head_dim * config.num_attention_heads != config.hidden_size,
        "num_key_value_heads below num_attention_heads": is_moe
        and config.qk_norm_across_heads
        and config.num_key_value_heads < config.num_attention_heads,
    }
    if lacking := [feature for feature, is_used in lacks.items() if is_used]:
        raise UsageError(f"For this kind of model, llama.cpp has no {lacking[0]}. Export with --format hf.")


def write_gguf(
    stock: PreTrainedConfig,
    ours: BypathConfig,
    tensors: dict[str, Tensor],
    vocabulary: Vocabulary,
    precision: str,
    path: Path,
) -> None:
    """`tensors` have Bypath's names, which for a dense model are Llama's too."""
    kind = ARCHITECTURES.get(stock.model_type, stock.model_type)
    if kind in NEEDS_OWN_HEAD:
        tensors = {HEAD: tensors[EMBEDDING]} | tensors
    with atomic_file(path) as temp_path:
        writer = gguf.GGUFWriter(temp_path, kind)
        writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[precision]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_shape(writer, stock, ours.windowless_context())
        if ours.num_token_experts:
            _write_experts(writer, stock, ours)
        _write_multipliers(writer, stock)
        vocabulary.write(writer, stock.vocab_size)
        names = gguf_names([*tensors], stock.num_hidden_layers)
        for name, tensor in tensors.items():
            if kind in ROTATES_NEIGHBOURS and ("q_proj" in name or "k_proj" in name):
                tensor = halves_to_pairs(tensor, stock.head_dim)
            _write_tensor(writer, names[name], tensor.numpy(), precision)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _write_tensor(writer: gguf.GGUFWriter, name: str, values: np.ndarray, precision: str) -> None:
    """What is to stay exact comes as float32. The embedding and the head suffer most, and get 8 bits at least."""
    if precision not in QUANTISED or values.dtype == np.float32 or values.shape[-1] % QUANTISED_BLOCK:
        return writer.add_tensor(name, values)
    kind = QUANTISED[precision] if name.startswith("blk.") else Type.Q8_0
    writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)


def _write_experts(writer: gguf.GGUFWriter, stock: PreTrainedConfig, ours: BypathConfig) -> None:
    writer.add_expert_count(ours.num_token_experts)
    writer.add_expert_used_count(ours.experts_per_token)
    if stock.model_type.startswith("qwen"):
        writer.add_expert_feed_forward_length(stock.moe_intermediate_size)
    if stock.model_type == "qwen2_moe":
        writer.add_expert_shared_feed_forward_length(stock.shared_expert_intermediate_size)


def _write_multipliers(writer: gguf.GGUFWriter, stock: PreTrainedConfig) -> None:
    if stock.model_type in GRANITES:
        writer.add_embedding_scale(stock.embedding_multiplier)
        writer.add_attention_scale(stock.attention_multiplier)
        writer.add_residual_scale(stock.residual_multiplier)
        writer.add_logit_scale(stock.logits_scaling)


def _write_shape(writer: gguf.GGUFWriter, config: PreTrainedConfig, context: int) -> None:
    rope, size = config.rope_parameters, config.head_dim
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", rope_factors(RopeSpec.from_parameters(rope), size))
