"""Writing a model in the engine's layout, holding one layer's matrices, or one expert's, at a time."""

import mmap
from typing import BinaryIO

from bypath.backends.cpu.ffn.sequence_moe import pack_planner
from bypath.backends.cpu.formats import AS_STORED, block_format
from bypath.backends.cpu.layout import VECTORS, LayerLayout, Layout
from bypath.backends.cpu.sizes import BLOCK
from bypath.backends.cpu.writer import Writer
from bypath.checkpoint.tensor_source import TensorSource, dense_sources
from bypath.progress import with_progress
from bypath.spec import AttentionSpec
from bypath.tensors import EMBEDDING, HEAD, matrix_roles


class Packer:
    def __init__(self, source: TensorSource, weights: str) -> None:
        self._source, self._parts = source, dense_sources(source)
        roles = _stored_formats(self._parts[0]) if weights == AS_STORED else {}
        self.layout = Layout(source.spec, "int8b" if weights == AS_STORED else weights, roles)

    def write(self, file: BinaryIO | mmap.mmap) -> None:
        """What is not written stays zero."""
        layout = self.layout
        if layout.spec.planned_experts:
            pack_planner(Writer(file, layout, self._source, ()))
        for expert, part in enumerate(self._parts):
            base = layout.expert_offset(expert) if layout.spec.whole_experts else 0
            writer = Writer(file, layout, part, layout.roles, base)
            writer.put_floats(layout.final_gain, writer.read("model.norm.weight"))
            writer.put_table(layout.embedding, EMBEDDING)
            if not layout.spec.tied:
                writer.put_table(layout.head, HEAD)
            for index, layer in enumerate(with_progress(layout.layers, "Packing", "layers")):
                _put_layer(writer, layer, f"model.layers.{index}.")


def _put_layer(writer: Writer, layer: LayerLayout, prefix: str) -> None:
    for field, name in VECTORS.items():
        writer.put_if_stored(layer.vectors[field], prefix + name)
    writer.put_if_stored(layer.threshold, prefix + "router.threshold")
    writer.put_if_stored(layer.quantiles, prefix + "router.quantiles")
    if layer.bypass.ranks:
        writer.put_low_rank(layer.bypass, prefix + "bypass.")
    if layer.mixer:
        layer.mixer.pack(writer, f"{prefix}{layer.spec.mixer.name}.", writer.read(prefix + VECTORS["input_gain"]))
    for ffn in layer.ffns.values():
        ffn.pack(writer, prefix, writer.read(prefix + VECTORS["ffn_gain"]))


def _stored_formats(source: TensorSource) -> dict[str, str]:
    """By role, the format that takes the stored levels as they are, where there is one. The rest take 8 bits."""
    formats = {}
    for role, names in matrix_roles(source.tensors).items():
        encodings = {source.encodings[name] for name in names if name in source.encodings}
        if all(name in source.encodings for name in names) and len({each.is_uneven for each in encodings}) == 1:
            formats[role] = block_format(max(encodings)).name
    for index, layer in enumerate(source.spec.layers):
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.head_dim % BLOCK:
            formats.pop(f"{index}.mixer_out", None)  # padding the heads moves its columns into other blocks
    return formats
