"""Writing a checkpoint in the engine's layout, holding one tensor, or one expert, at a time."""

import mmap
from collections.abc import Sequence
from typing import BinaryIO

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.backends.cpu.ffn.sequence_moe import pack_planner
from bypath.backends.cpu.formats import AS_STORED, block_format
from bypath.backends.cpu.formats.base import ROW_HEADER_BYTES, BlockFormat, to_bytes
from bypath.backends.cpu.layout import LayerLayout, Layout
from bypath.backends.cpu.placement import Floats, Matrix, RowTable, Swiglu
from bypath.backends.cpu.sizes import BLOCK, LANES
from bypath.checkpoint.reader import EMBEDDING, HEAD, Checkpoint
from bypath.checkpoint.roles import matrix_roles
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.whole_experts import expert_checkpoints
from bypath.model.layers import rotary_frequencies
from bypath.progress import with_progress

WEIGHTS_AT_ONCE = 2**17  # so that quantising works within a core's own cache
VECTORS = {  # from the fields of structs.Layer to tensors that a layer may have
    "depth_router": "router.weight",
    "input_gain": "input_layernorm.weight",
    "ffn_gain": "post_attention_layernorm.weight",
    "output_bias": "self_attn.o_proj.bias",
    "bypass_bias": "bypass.bias",
}


class Packer:
    def __init__(self, folder: Snapshot, weights: str) -> None:
        self.checkpoint = self._source = Checkpoint(folder)
        self._parts, spec = expert_checkpoints(self._source), self._source.config.spec()
        stored = _stored_formats(self._parts[0]) if weights == AS_STORED else {}
        self._as_levels = {
            name for role, names in matrix_roles(self._parts[0].shapes).items() if role in stored for name in names
        }
        self.layout = Layout(spec, block_format(8).name if weights == AS_STORED else weights, stored)

    def write(self, file: BinaryIO | mmap.mmap) -> None:
        """What is not written stays zero."""
        self._file = file
        if self.layout.spec.whole_experts:
            self.checkpoint = self._source
            pack_planner(self)
        for expert, part in enumerate(self._parts):
            self.checkpoint = part
            self._base = self.layout.expert_offset(expert) if self.layout.spec.whole_experts else 0
            self._put_model()

    def read(self, name: str) -> Tensor:
        return self.checkpoint.read(name)

    def _put_model(self) -> None:
        layout = self.layout
        self.put_floats(layout.frequencies, rotary_frequencies(self.checkpoint.config))
        self.put_floats(layout.final_gain, self.read("model.norm.weight"))
        self.put_matrix(layout.embedding, self.read_matrix(EMBEDDING))
        if not layout.spec.tied:
            self.put_matrix(layout.head, self.read_matrix(HEAD))
        for index, layer in enumerate(with_progress(layout.layers, "Packing", "layers")):
            self._put_layer(layer, f"model.layers.{index}.")

    def read_matrix(self, name: str, expert: int | None = None) -> Tensor:
        """Its weights or, if it is packed as stored, each block's levels and then its scale: 33 columns for 32.

        Either way a row stays a row, so matrices are joined and padded alike.
        """
        if name not in self._as_levels:
            return self.read(name) if expert is None else self.checkpoint.read_expert(name, expert)
        levels, scales, *_ = self.checkpoint.read_quantised(name, expert)
        return torch.cat([levels.half(), scales[..., None]], 2).flatten(1)

    def put_floats(self, place: Floats, values: Tensor) -> None:
        self._put(place.offset, values.float().contiguous())

    def put_if_stored(self, place: Floats, name: str) -> None:
        if name in self.checkpoint.shapes:
            self.put_floats(place, self.read(name))

    def put_matrix(self, place: Matrix, matrix: Tensor, gain: Tensor | None = None, base: int = 0) -> None:
        """`gain` is that of the norm which makes the matrix's input, if one does."""
        padding, offset = place.columns - matrix.shape[1], self._base + base + place.offset
        gain = None if gain is None else F.pad(gain.float(), (0, place.columns - len(gain)))
        for rows in matrix.split(LANES * max(1, WEIGHTS_AT_ONCE // (LANES * place.columns))):
            rows = F.pad(rows.float(), (0, max(0, padding), 0, -len(rows) % LANES))
            if padding < 0 and isinstance(place.format, BlockFormat):
                blocks = rows.unflatten(1, (-1, BLOCK + 1))
                offset += self._put(offset, place.format.encode_levels(blocks[..., :BLOCK], blocks[..., BLOCK]))
            else:
                offset += self._put(offset, place.format.encode_tiles(rows.unflatten(0, (-1, LANES)), gain))

    def put_swiglu(self, place: Swiglu, matrices: Sequence[Tensor], gain: Tensor, base: int = 0) -> None:
        """`matrices` are gate, up and down."""
        half = LANES // 2
        eights = [F.pad(rows, (0, 0, 0, -len(rows) % half)).unflatten(0, (-1, half)) for rows in matrices[:2]]
        self.put_matrix(place.gate_up, torch.cat(eights, 1).flatten(0, 1), gain, base)
        self.put_matrix(place.down, matrices[2], base=base)

    def put_rows(self, place: RowTable, matrices: Sequence[Tensor]) -> None:
        """Their first rows, then their second rows, and so on."""
        offset = self._base + place.offset
        for rows in torch.stack(list(matrices), 1).flatten(0, 1).split(max(1, WEIGHTS_AT_ONCE // place.columns)):
            scales, blocks = place.format.encode_rows(F.pad(rows.float(), (0, -rows.shape[1] % BLOCK)))
            offset += self._put(offset, torch.cat([F.pad(to_bytes(scales), (0, ROW_HEADER_BYTES - 4)), blocks], 1))

    def put_low_rank(self, place: RowTable, prefix: str) -> None:
        self.put_rows(place, [self.read(prefix + "reads"), self.read(prefix + "writes")])

    def _put_layer(self, layer: LayerLayout, prefix: str) -> None:
        for field, name in VECTORS.items():
            self.put_if_stored(layer.vectors[field], prefix + name)
        self.put_if_stored(layer.threshold, prefix + "router.threshold")
        self.put_if_stored(layer.quantiles, prefix + "router.quantiles")
        if layer.bypass.items:
            self.put_low_rank(layer.bypass, prefix + "bypass.")
        if not layer.spec.dropped:
            self._put_attention(layer, prefix + "self_attn.", self.read(prefix + VECTORS["input_gain"]))
            for ffn in layer.ffns.values():
                ffn.pack(self, prefix, self.read(prefix + VECTORS["ffn_gain"]))

    def _put_attention(self, layer: LayerLayout, prefix: str, gain: Tensor) -> None:
        spec, projections = self.layout.spec, [f"{prefix}{name}_proj." for name in "qkv"]
        if spec.qk_norm:
            gains = [
                self.read(f"{prefix}{name}_norm.weight").view(-1, spec.head_dim).expand(heads, -1)
                for name, heads in (("q", spec.heads), ("k", spec.kv_heads))
            ]
            self.put_floats(layer.vectors["qk_gain"], self._pad_heads(torch.cat(gains)))
        if self.checkpoint.config.qkv_bias:
            bias = torch.cat([self.read(each + "bias") for each in projections])
            self.put_floats(layer.vectors["qkv_bias"], self._pad_heads(bias))
        qkv = torch.cat([self.read_matrix(each + "weight") for each in projections])
        self.put_matrix(layer.qkv, self._pad_heads(qkv.T).T, gain)
        output = self.read_matrix(prefix + "o_proj.weight")
        self.put_matrix(layer.output, self._pad_heads(output) if spec.head_dim % BLOCK else output)

    def _pad_heads(self, tensor: Tensor) -> Tensor:
        """Pad each half of each head along the last axis."""
        half = self.layout.spec.head_dim // 2
        return F.pad(tensor.unflatten(-1, (-1, half)), (0, self.layout.head_dim // 2 - half)).flatten(-2)

    def _put(self, offset: int, tensor: Tensor) -> int:
        self._file.seek(offset)
        return self._file.write(tensor.numpy().data)


def _stored_formats(checkpoint: Checkpoint) -> dict[str, str]:
    """By role, the format that takes the stored levels as they are, where there is one. The rest take 8 bits."""
    is_padded, formats = checkpoint.config.head_dim % BLOCK, {}  # which moves the columns of the output projection
    for role, names in matrix_roles(checkpoint.shapes).items():
        if all(name in checkpoint.bits for name in names) and not (is_padded and role.endswith(".output")):
            uneven = {name in checkpoint.uneven for name in names}
            if len(uneven) == 1:
                formats[role] = block_format(max(checkpoint.bits[name] for name in names), *uneven).name
    return formats
