"""Writing a model in the engine's layout, holding one layer's matrices, or one expert's, at a time."""

import math
import mmap
from typing import BinaryIO

import numpy as np

from bypath.backends.cpu.ffn.sequence_moe import pack_planner
from bypath.backends.cpu.formats import AS_STORED, UNSTORED, block_format
from bypath.backends.cpu.ggml.types import GGML_FORMATS
from bypath.backends.cpu.layout import VECTORS, LayerLayout, Layout
from bypath.backends.cpu.sizes import BLOCK
from bypath.backends.cpu.writer import Writer
from bypath.checkpoint.tensor_source import TensorSource, dense_sources
from bypath.progress import with_progress
from bypath.tensors import LOOKED_UP, matrix_roles

MOST_ROUNDED = 400 * 10**6  # weights, at each start from a GGUF file


class Packer:
    def __init__(self, source: TensorSource, weights: str) -> None:
        self.source, self._parts = source, dense_sources(source)
        stored = stored_formats(self._parts[0]) if weights == AS_STORED else {}
        in_place = source.is_gguf and bool(stored) and _starts_quickly(source, stored)
        self.layout = Layout(source.spec, UNSTORED if weights == AS_STORED else weights, stored, in_place)

    def write(self, file: BinaryIO | mmap.mmap) -> None:
        """What is not written stays zero."""
        layout = self.layout
        if layout.spec.planned_experts:
            pack_planner(Writer(file, layout, self.source))
        for expert, part in enumerate(self._parts):
            base = layout.expert_offset(expert) if layout.spec.whole_experts else 0
            writer = Writer(file, layout, part, base)
            writer.put_floats(layout.final_gain, writer.read("model.norm.weight"))
            for table in filter(None, {layout.embedding, layout.head}):
                writer.put_table(table)
            if layout.layer_inputs:
                layout.layer_inputs.pack(writer, layout.table_offset)
            work = "Loading" if layout.in_place else "Packing"
            for index, layer in enumerate(with_progress(layout.layers, work, "layers")):
                _put_layer(writer, layer, f"model.layers.{index}.")


def _put_layer(writer: Writer, layer: LayerLayout, prefix: str) -> None:
    for field, name in layer.vector_names.items():
        writer.put_if_stored(layer.vectors[field], prefix + name)
    writer.put_if_stored(layer.threshold, prefix + "router.threshold")
    writer.put_if_stored(layer.quantiles, prefix + "router.quantiles")
    writer.put_floats(
        layer.output_scale, writer.read(prefix + "output_scale") if layer.spec.scaled else np.ones(1, np.float32)
    )
    for projection in layer.input_projections.values():
        writer.put_matrix(projection.matrices[0])
    if layer.bypass.ranks:
        writer.put_low_rank(layer.bypass, prefix + "bypass.")
    if layer.mixer:
        layer.mixer.pack(writer, f"{prefix}{layer.spec.mixer.name}.", writer.read(prefix + VECTORS["input_gain"]))
    for ffn in layer.ffns.values():
        ffn.pack(writer, prefix, writer.read(prefix + VECTORS["ffn_gain"]))


def _starts_quickly(source: TensorSource, stored: dict[str, str]) -> bool:
    """Rounding a matrix again is slow. So that is done once, into the cache, unless it is only a few and no expert."""
    rounded = [
        tensor
        for name, tensor in source.tensors.items()
        if tensor.role not in (None, *LOOKED_UP) and stored.get(name, "") != source.ggml_types.get(name)
    ]
    return not any(each.is_bank for each in rounded) and sum(math.prod(each.shape) for each in rounded) <= MOST_ROUNDED


def stored_formats(source: TensorSource) -> dict[str, str]:
    """By matrix, the format that takes it as it is stored, if it has one. The rest take 8 bits."""
    formats, roles = dict[str, str](), matrix_roles(source.tensors)
    for index, layer in enumerate(source.spec.layers):
        if layer.mixer.output_head_dim % BLOCK:
            roles.pop(f"{index}.mixer_out", None)  # padding the heads moves its columns into other blocks
    for names in roles.values():
        encodings = {source.encodings[name] for name in names if name in source.encodings}
        takes_ggml = source.ggml_types and (source.is_gguf or names[0] in source.ggml_types)
        if takes_ggml and source.tensors[names[0]].shape[-1] % BLOCK == 0:
            formats |= {
                name: kind if (kind := source.ggml_types.get(name, "")) in GGML_FORMATS else "Q8_0" for name in names
            }
        elif all(name in source.encodings for name in names) and len({each.is_uneven for each in encodings}) == 1:
            formats |= dict.fromkeys(names, block_format(max(encodings)).name)
    return formats
