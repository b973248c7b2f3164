"""Writing a checkpoint in the engine's layout, holding one tensor, or one expert, at a time."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from bypath.backends.cpu.formats.base import ROW_HEADER_BYTES, to_bytes
from bypath.backends.cpu.layout import LayerLayout, Layout
from bypath.backends.cpu.placement import Floats, Matrix, RowTable, Swiglu
from bypath.backends.cpu.sizes import BLOCK, LANES
from bypath.checkpoint.reader import EMBEDDING, HEAD, Checkpoint
from bypath.model.layers import rotary_frequencies

WEIGHTS_AT_ONCE = 2**17  # so that quantising works within a core's own cache
PROGRESS_DELAY_SECONDS = 3
VECTORS = {  # from the fields of structs.Layer to tensors that a layer may have
    "depth_router": "router.weight",
    "input_gain": "input_layernorm.weight",
    "ffn_gain": "post_attention_layernorm.weight",
    "output_bias": "self_attn.o_proj.bias",
    "bypass_bias": "bypass.bias",
}


class Packer:
    def __init__(self, folder: Path, weights: str) -> None:
        self.checkpoint = Checkpoint(folder)
        self.layout = Layout(self.checkpoint.config.spec(), weights)
        self.read = self.checkpoint.read

    def write(self, file: BinaryIO | mmap.mmap) -> None:
        """What is not written stays zero."""
        self._file, layout = file, self.layout
        self.put_floats(layout.frequencies, rotary_frequencies(self.checkpoint.config))
        self.put_floats(layout.final_gain, self.read("model.norm.weight"))
        self.put_matrix(layout.embedding, self.read(EMBEDDING))
        if not layout.spec.tied:
            self.put_matrix(layout.head, self.read(HEAD))
        layers = tqdm(layout.layers, "Packing", leave=False, mininterval=1, delay=PROGRESS_DELAY_SECONDS, unit="layer")
        for index, layer in enumerate(layers):
            self._put_layer(layer, f"model.layers.{index}.")

    def put_floats(self, place: Floats, values: Tensor) -> None:
        self._put(place.offset, values.float().contiguous())

    def put_if_stored(self, place: Floats, name: str) -> None:
        if name in self.checkpoint.shapes:
            self.put_floats(place, self.read(name))

    def put_matrix(self, place: Matrix, matrix: Tensor, gain: Tensor | None = None, base: int = 0) -> None:
        """`gain` is that of the norm which makes the matrix's input, if one does."""
        padding, offset = place.columns - matrix.shape[1], base + place.offset
        gain = None if gain is None else F.pad(gain.float(), (0, padding))
        for rows in matrix.split(LANES * max(1, WEIGHTS_AT_ONCE // (LANES * place.columns))):
            tiles = F.pad(rows.float(), (0, padding, 0, -len(rows) % LANES)).unflatten(0, (-1, LANES))
            offset += self._put(offset, place.format.encode_tiles(tiles, gain))

    def put_swiglu(self, place: Swiglu, matrices: Sequence[Tensor], gain: Tensor, base: int = 0) -> None:
        """`matrices` are gate, up and down."""
        half = LANES // 2
        eights = [F.pad(rows, (0, 0, 0, -len(rows) % half)).unflatten(0, (-1, half)) for rows in matrices[:2]]
        self.put_matrix(place.gate_up, torch.cat(eights, 1).flatten(0, 1), gain, base)
        self.put_matrix(place.down, matrices[2], base=base)

    def put_rows(self, place: RowTable, matrices: Sequence[Tensor]) -> None:
        """Their first rows, then their second rows, and so on."""
        offset = place.offset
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
        qkv = torch.cat([self.read(each + "weight") for each in projections])
        self.put_matrix(layer.qkv, self._pad_heads(qkv.T).T, gain)
        self.put_matrix(layer.output, self._pad_heads(self.read(prefix + "o_proj.weight")))

    def _pad_heads(self, tensor: Tensor) -> Tensor:
        """Pad each half of each head along the last axis."""
        half = self.layout.spec.head_dim // 2
        return F.pad(tensor.unflatten(-1, (-1, half)), (0, self.layout.head_dim // 2 - half)).flatten(-2)

    def _put(self, offset: int, tensor: Tensor) -> int:
        self._file.seek(offset)
        return self._file.write(tensor.numpy().data)
