"""Writes a real MoE's shape with random weights, in its usual mix of types. It serves for time, memory and disk."""

import argparse
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from bypath.backends.cpu.ggml.types import GGML_FORMATS
from bypath.checkpoint.arch import read_architecture
from bypath.checkpoint.gguf.places import gguf_parts
from bypath.tensors import TensorSpec, model_tensors


class Shape(NamedTuple):
    architecture: str
    layers: int
    config: dict  # where it differs from transformers' defaults
    metadata: dict  # beside what follows from that


def qwen35(layers):
    metadata = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32}
    metadata |= {"ssm.inner_size": 4096, "full_attention_interval": 4, "expert_shared_feed_forward_length": 512}
    metadata |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "rope.freq_base": 1e7}
    config = {"model_type": "qwen3_5_moe", "vocab_size": 248320, "hidden_size": 2048, "num_attention_heads": 16}
    return Shape("qwen35moe", layers or 40, config, metadata)


def qwen3(layers):
    config = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_attention_heads": 32}
    return Shape("qwen3moe", layers or 48, config | {"head_dim": 128}, {"rope.freq_base": 1e6})


def gemma4(layers):
    slides = [(layer + 1) % 6 > 0 for layer in range(layers or 30)]
    config = {"model_type": "gemma4", "hidden_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 8}
    config |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
    config |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    metadata = {"attention.sliding_window": 1024, "attention.sliding_window_pattern": slides}
    metadata |= {"attention.head_count_kv": [8 if each else 2 for each in slides], "final_logit_softcapping": 30.0}
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: 512, f"{key}_swa": 256}
    metadata |= {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "embedding_length_per_layer_input": 0}
    return Shape("gemma4", len(slides), config | {"intermediate_size": 2112}, metadata)


def gpt_oss(layers):
    config = {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "num_attention_heads": 64}
    metadata = {"attention.sliding_window": 128, "rope.freq_base": 1.5e5, "rope.scaling.type": "yarn"}
    metadata |= {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    return Shape("gpt-oss", layers or 24, config | {"num_local_experts": 32}, metadata)


SHAPES = {"qwen3-30b": qwen3, "qwen3.6-35b": qwen35, "gemma4-26b": gemma4, "gpt-oss-20b": gpt_oss}
# A large embedding and small mixers keep routes varied. Otherwise every token would soon choose the same experts.
DEVIATIONS, USUAL_DEVIATION = {"attn_output": 0.003, "ssm_out": 0.003, "ssm_conv1d": 0.3}, 0.02
FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}  # for a width that 256 does not divide


def stored_type(name, tensor, shape):
    """Q4_K_M has Q6_K for the head, and for the values and the down projections of every other layer."""
    if not tensor.role:
        return Type.F32
    if shape.architecture == "gpt-oss":
        return Type.MXFP4 if tensor.is_bank else Type.Q8_0
    parts = name.split(".")
    is_wide = tensor.role == "head" or (parts[-2].startswith(("attn_v", "attn_qkv", "ffn_down")) and int(parts[1]) % 2)
    kind = Type.Q6_K if is_wide else Type.Q4_K
    return FALLBACKS[kind] if tensor.shape[-1] % 256 else kind


def float_tensor(random, name, shape, has_output_norms):
    own = name.removesuffix(".weight").split(".")[-1]
    if own == "rope_freqs":
        return np.float32(np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30))
    if len(shape) > 1 or own in ("bias", "ffn_gate_inp_shexp"):
        return np.float32(random.normal(0, DEVIATIONS.get(own, USUAL_DEVIATION), shape))
    is_small = has_output_norms and own in ("post_attention_norm", "post_ffw_norm")
    return np.full(shape, 0.1 if is_small else -0.1 if own == "ssm_a" else 1, np.float32)


def quantised_tensor(random, kind, shape, deviation):
    weights = GGML_FORMATS[kind.name]
    count = np.prod(shape) // weights.span * weights.size
    spans = random.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count].reshape(-1, weights.size)
    if kind == Type.MXFP4:
        spans[:, 0] = 127 + round(np.log2(deviation / 3))
        return spans
    units, factors = slice(weights.units[0], weights.units[-1] + 2), [1, 7.5][: len(weights.units)]
    if kind == Type.Q4_K:  # with each offset's count equal to its scale's, 7.5 units centre the levels
        spans[:, 8:12], spans[:, 12:16] = spans[:, 4:8], spans[:, 12:16] % 16 * 17
    spans[:1000, units] = np.float16(factors).view(np.uint8)
    scale = deviation / gguf.dequantize(spans[:1000], kind).std()
    spans[:, units] = np.float16(np.multiply(factors, scale)).view(np.uint8)
    return spans


def write(path, shape):
    architecture = read_architecture(shape.config | {"num_hidden_layers": shape.layers})
    config, ours = architecture.config, model_tensors(architecture.config.spec())
    tensors = {part.name: ours[name] for name, part in gguf_parts(architecture, ours).items()}
    for name, tensor in tensors.items():  # as the converter drops these axes
        tensors[name] = tensor._replace(shape=[size for size in tensor.shape if size > 1] or [1])
    deviations = DEVIATIONS | {"token_embd": 1 / config.embedding_scale}
    if shape.architecture == "gemma4":
        tensors["rope_freqs.weight"] = TensorSpec([256])
        for layer in range(shape.layers):  # its published files join these two
            gate, _ = (tensors.pop(f"blk.{layer}.ffn_{name}_exps.weight") for name in ("gate", "up"))
            experts, rows, columns = gate.shape
            tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = gate._replace(shape=[experts, 2 * rows, columns])
    metadata = {
        **{"block_count": shape.layers, "context_length": 131072, "vocab_size": config.vocab_size},
        **{"embedding_length": config.hidden_size, "feed_forward_length": config.intermediate_size},
        **{"attention.head_count": config.num_attention_heads, "attention.head_count_kv": config.num_key_value_heads},
        **dict.fromkeys(("attention.key_length", "attention.value_length"), config.head_dim),
        **{"expert_count": config.num_token_experts, "expert_used_count": config.experts_per_token},
        "expert_feed_forward_length": config.token_expert_intermediate_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_tokenizer_model("no_vocab")
    for key, value in (metadata | shape.metadata).items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, kind)
    for name, tensor in tensors.items():
        block, size = gguf.GGML_QUANT_SIZES[kind := stored_type(name, tensor, shape)]
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), np.prod(tensor.shape) // block * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, tensor in tensors.items():
        if (kind := stored_type(name, tensor, shape)) == Type.F32:
            writer.write_tensor_data(float_tensor(random, name, tensor.shape, config.output_norms))
        else:
            deviation = deviations.get(name.split(".")[-2], USUAL_DEVIATION)
            writer.write_tensor_data(quantised_tensor(random, kind, tensor.shape, deviation))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--layers", type=int, help="by default, all that the real model has")
    arguments = parser.parse_args()
    write(arguments.path, SHAPES[arguments.shape](arguments.layers))
