"""Small GGUF files, written with the gguf package from our own exports."""

import zlib
from itertools import cycle

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from support import new_model

from bypath.backends.cpu.ggml.types import GGML_FORMATS
from bypath.export.run import export

SHAPE = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "qk_norm": False}
SHAPE |= {"intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 416, "initializer_range": 0.08}
MOE = {"num_token_experts": 4, "experts_per_token": 2, "token_expert_intermediate_size": 32}
# Every row is whole spans of 256 columns, and the vocabulary fills no tile.
WIDE = SHAPE | MOE | {"hidden_size": 256, "head_dim": 128, "token_expert_intermediate_size": 256, "vocab_size": 83}
WIDE |= {"initializer_range": 0.04}
# One of each path through the kernels: 16-bit sums, offsets, half blocks, tables, and the widest levels.
TELLING_TYPES = ("Q4_K", "Q6_K", "Q2_K", "IQ4_XS")


def exported(model, folder, precision="f32"):
    model.save_pretrained(folder)
    export(str(folder), "gguf", folder / "m.gguf", None, False, precision)
    return folder / "m.gguf"


def rewritten(source, path, metadata=(), encode=lambda name, data: (data, None), more=(), **options):
    """A copy with other metadata, or with other tensors: `encode` gives each one's data and type."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= dict(metadata)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        data, kind = encode(tensor.name, np.array(tensor.data))
        writer.add_tensor(tensor.name, data, raw_dtype=kind or tensor.tensor_type if data.dtype == np.uint8 else kind)
    for name in more:
        writer.add_tensor(name, np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_architecture(source, name, more, **options):
    """A copy of a llama's file, with these further settings."""
    own = {key.removeprefix("llama."): field.contents() for key, field in gguf.GGUFReader(source).fields.items()}
    metadata = {f"{name}.{key}": value for key, value in (own | more).items()}
    return rewritten(source, source.with_name(f"{name}.gguf"), metadata | {"general.architecture": name}, **options)


def dequantised(source, path):
    types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(source).tensors}
    return rewritten(source, path, encode=lambda name, data: (gguf.dequantize(data, types[name]), None))


def random_rows(name, shape, seed=0, deviation=0.04):
    """Bytes of that type. The gguf package can quantise few types, so every bit is random but for the units."""
    weights, random = GGML_FORMATS[name], np.random.default_rng(seed)
    spans = random.integers(256, size=(*shape[:-1], shape[-1] // weights.span, weights.size), dtype=np.uint8)
    if name == "MXFP4":
        spans[..., 0] = 120 + spans[..., 0] % 3
        return spans.reshape(*shape[:-1], -1)

    def with_units(units):
        for offset, factor in zip(weights.units, (1, -weights.offset_sign * weights.largest / 2)):  # which centres them
            spans[..., offset : offset + 2] = (units * factor).astype(np.float16)[..., None].view(np.uint8)
        return spans.reshape(*shape[:-1], -1)

    units = random.uniform(0.5, 1, spans.shape[:-1]) * random.choice([-1, 1], spans.shape[:-1])
    return with_units(units * deviation / gguf.dequantize(with_units(units), Type[name]).std())


def quantised(folder, types, metadata=(), **changes):
    """A model with random weights, whose matrices take these types in turn."""
    kinds = cycle(types)

    def encode(name, data):
        if data.ndim < 2 or "_inp" in name:
            return data, None
        return random_rows(kind := next(kinds), data.shape, zlib.crc32(name.encode())), Type[kind]

    return rewritten(exported(new_model("dense", **WIDE | changes), folder), folder / "q.gguf", metadata, encode)
