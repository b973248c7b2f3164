"""Writes Qwen3-30B-A3B's shape in Q4_K_M's mix of types, with random weights. It serves for time, memory and disk."""

import argparse
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from bypath.checkpoint.arch import read_architecture
from bypath.checkpoint.gguf.settings import gguf_names
from bypath.tensors import model_tensors

SETTINGS = {
    **{"context_length": 40960, "embedding_length": 2048, "feed_forward_length": 6144, "vocab_size": 151936},
    **{"attention.head_count": 32, "attention.head_count_kv": 4, "attention.key_length": 128},
    **{"attention.value_length": 128, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6},
    **{"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768},
}
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "head_dim": 128,
}
# A large embedding and a small attention keep routes varied. Otherwise every token would soon choose the same experts.
DEVIATIONS, USUAL_DEVIATION = {"token_embd": 1.0, "attn_output": 0.003}, 0.02


def stored_type(name, tensor):
    """Q6_K for the head, and for the values and the down projections of every other layer."""
    parts = name.split(".")
    is_wide = parts[0] == "output" or (parts[-2] in ("attn_v", "ffn_down_exps") and int(parts[1]) % 2)
    return Type.F32 if not tensor.role else Type.Q6_K if is_wide else Type.Q4_K


def random_tensor(random, kind, shape, deviation):
    if kind == Type.F32:
        return np.float32(random.normal(0, deviation, shape) if len(shape) > 1 else np.ones(shape))
    size = gguf.GGML_QUANT_SIZES[kind][1]
    spans = np.frombuffer(bytearray(random.bytes(np.prod(shape) // 256 * size)), np.uint8).reshape(-1, size)
    units, factors = (slice(0, 4), [1, 7.5]) if kind == Type.Q4_K else (slice(208, 210), [1])
    if kind == Type.Q4_K:  # with each offset's count equal to its scale's, 7.5 units centre the levels
        spans[:, 8:12], spans[:, 12:16] = spans[:, 4:8], spans[:, 12:16] % 16 * 17
    spans[:1000, units] = np.float16(factors).view(np.uint8)
    spans[:, units] = np.float16(np.multiply(factors, deviation / gguf.dequantize(spans[:1000], kind).std())).view(
        np.uint8
    )
    return spans


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, default=48)
    arguments = parser.parse_args()
    spec = read_architecture(CONFIG | {"num_hidden_layers": arguments.layers}).config.spec()
    ours = model_tensors(replace(spec, tied=False))
    tensors = {theirs: ours[name] for name, theirs in gguf_names([*ours], arguments.layers, True).items()}
    writer = gguf.GGUFWriter(arguments.path, "qwen3moe")
    writer.add_tokenizer_model("no_vocab")
    for key, value in (SETTINGS | {"block_count": arguments.layers}).items():
        (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(f"qwen3moe.{key}", value)
    for name, tensor in tensors.items():
        block, size = gguf.GGML_QUANT_SIZES[kind := stored_type(name, tensor)]
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), np.prod(tensor.shape) // block * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, tensor in tensors.items():
        deviation = DEVIATIONS.get(name.split(".")[-2], USUAL_DEVIATION)
        writer.write_tensor_data(random_tensor(random, stored_type(name, tensor), tensor.shape, deviation))
    writer.close()
