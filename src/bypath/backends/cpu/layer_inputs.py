"""Gemma's per-layer embeddings. Their table is larger than the rest of the model, so it stays on disk.

A packed row has, for each layer, a float32 scale and then its numbers: bytes, or floats in an unquantised model.
"""

from typing import Any

import numpy as np

from bypath.backends.cpu.placement import Placer, Projection
from bypath.backends.cpu.sizes import BLOCK, padded, round_up
from bypath.backends.cpu.writer import TABLE_ROWS, Writer
from bypath.tensors import LAYER_EMBEDDING, LAYER_MAP, LAYER_NORM


class LayerInputs:
    def __init__(self, placer: Placer) -> None:
        spec, self.true_size = placer.spec, placer.spec.layer_input_size
        self.layers, self.size = len(spec.layers), round_up(self.true_size, BLOCK)
        self.map = placer.place(LAYER_MAP, self.layers * self.size, spec.hidden, usual=placer.format.fine)
        self.gain = placer.floats(self.size)
        number = np.int8 if placer.format.zero_point else np.float32
        self.entry = np.dtype([("scale", np.float32), ("numbers", number, self.true_size)])
        self.row_bytes = self.layers * self.entry.itemsize
        self.table_bytes = 0 if placer.in_place else spec.vocab * self.row_bytes

    def pack(self, writer: Writer, table_offset: int) -> None:
        writer.put_floats(self.gain, writer.read(LAYER_NORM))
        writer.put_matrix(self.map, None, self.pad_layers)
        for start in range(0, self.table_bytes // self.row_bytes, TABLE_ROWS):
            rows = writer.read(LAYER_EMBEDDING, rows=slice(start, start + TABLE_ROWS)).reshape(-1, self.true_size)
            entries = np.ones(len(rows), self.entry)
            if self.entry["numbers"].base == np.int8:
                entries["scale"] = (abs(rows).max(1) / 127).clip(min=1e-20)
                rows = np.rint(rows / entries["scale"][:, None])
            entries["numbers"] = rows
            writer.put_bytes(table_offset + start * self.row_bytes, entries.view(np.uint8))

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """From [tokens, row_bytes] to [tokens, layers, true_size]."""
        entries = rows.view(self.entry)
        return entries["numbers"] * entries["scale"][..., None]

    def fields(self) -> dict[str, Any]:
        """Its part of structs.Step."""
        sizes = {"layer_input_size": self.size, "true_layer_input_size": self.true_size}
        return sizes | {"layer_input_map": Projection([self.map]), "layer_input_gain": self.gain}

    def pad_layers(self, rows: np.ndarray) -> np.ndarray:
        return padded(rows.reshape(self.layers, self.true_size, *rows.shape[1:]), BLOCK, 1).reshape(
            self.layers * self.size, *rows.shape[1:]
        )
