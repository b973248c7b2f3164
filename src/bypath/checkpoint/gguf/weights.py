"""The tensors of a GGUF file, read in place."""

import math
from collections.abc import Sequence

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.gguf.importer import FLOAT_TYPES, GgufSnapshot
from bypath.checkpoint.snapshot import Shard
from bypath.checkpoint.tensor_source import ALL, TensorSource
from bypath.rope import pairs_to_halves

BYTES_AT_ONCE = 2**18  # of a matrix that is rounded again
DTYPES = dict(zip(FLOAT_TYPES, (np.float32, np.float16, ml_dtypes.bfloat16)))


class GgufSource(TensorSource):
    def __init__(self, folder: GgufSnapshot) -> None:
        super().__init__(folder_architecture(folder).config.spec())
        self.parts, self._places = folder.shards, folder.places
        types = {name: self._places[name].stored.type.name for name, tensor in self.tensors.items() if tensor.role}
        self.ggml_types = {name: kind for name, kind in types.items() if kind not in DTYPES}

    def gain(self, name: str) -> float:
        return self._places[name].gain

    def locate(self, name: str) -> tuple[Shard, int, int]:
        """A bank's file, where its first expert starts, and the bytes of one."""
        stored = self._places[name].stored
        return self.parts[stored.part], stored.offset, stored.nbytes // stored.shape[0]

    def read_floats(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        """A 16-bit tensor stays so, unless it is scaled."""
        tensor, head_dim = self.tensors[name], self._places[name].paired_head_dim
        values = self._floats(name, self._read_rows(name, expert, rows)).reshape(
            -1, *tensor.shape[1 + tensor.is_bank :]
        )
        values = pairs_to_halves(values, head_dim) if head_dim else values
        return values if self.gain(name) == 1 else values.astype(np.float32) * self.gain(name)

    def read_bytes(self, name: str, kind: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        stored, head_dim = self._read_rows(name, expert, rows), self._places[name].paired_head_dim
        if kind != self.ggml_types.get(name):
            parts = np.array_split(stored, 1 + stored.size // BYTES_AT_ONCE)
            stored = np.concatenate(
                [gguf.quantize(self._floats(name, each).astype(np.float32), Type[kind]) for each in parts]
            )
        return pairs_to_halves(stored, head_dim) if head_dim else stored

    def read_some(self, name: str, rows: Sequence[int]) -> np.ndarray:
        """Rows of the embedding, as float32."""
        stored = np.concatenate([self._read_rows(name, None, slice(row, row + 1)) for row in rows])
        return self._floats(name, stored).astype(np.float32, copy=False)

    @np.errstate(all="ignore")  # what is not finite is refused later
    def _floats(self, name: str, stored: np.ndarray) -> np.ndarray:
        kind = self._places[name].stored.type
        return stored.view(DTYPES[kind.name]) if kind.name in DTYPES else gguf.dequantize(stored, kind)

    def _read_rows(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        """[rows, the bytes of one]. A vector is one row."""
        stored = self._places[name].stored
        start, stop, _ = rows.indices(count := math.prod(stored.shape[self.tensors[name].is_bank : -1]))
        found = np.empty((stop - start, stored.row_bytes), np.uint8)
        self.parts[stored.part].read_into(
            found.data, stored.offset + ((expert or 0) * count + start) * stored.row_bytes
        )
        return found
