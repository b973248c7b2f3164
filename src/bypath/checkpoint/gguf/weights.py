"""The tensors of a GGUF file, read in place."""

from collections.abc import Sequence

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.gguf.file import StoredTensor
from bypath.checkpoint.gguf.importer import FLOAT_TYPES, GgufSnapshot
from bypath.checkpoint.snapshot import Shard
from bypath.checkpoint.tensor_source import ALL, TensorSource, bfloat16

BYTES_AT_ONCE = 2**18  # of a matrix that is rounded again


class GgufSource(TensorSource):
    is_gguf = True

    def __init__(self, folder: GgufSnapshot) -> None:
        super().__init__(folder_architecture(folder).config.spec())
        self.parts, self._places = folder.shards, folder.places
        types = {name: self._places[name].stored.type.name for name, tensor in self.tensors.items() if tensor.role}
        self.ggml_types = {name: kind for name, kind in types.items() if kind not in FLOAT_TYPES}

    def gain(self, name: str) -> float:
        return self._places[name].gain

    def byte_columns(self, name: str) -> np.ndarray | None:
        return self._places[name].columns

    def locate(self, name: str) -> tuple[Shard, int, int, int]:
        """A bank's file, where its first expert starts, the bytes of one, and how far it is to the next."""
        stored, rows, *_ = self._places[name]
        start, size = stored.offset + int(rows[0]) * stored.row_bytes, len(rows) * stored.row_bytes
        return self.parts[stored.part], start, size, stored.nbytes // stored.shape[0]

    @np.errstate(all="ignore")  # what is not finite is refused later
    def read_floats(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        """A 16-bit tensor stays so, unless it is scaled."""
        tensor, place = self.tensors[name], self._places[name]
        if len(tensor.shape) == 1:
            values = self._floats(name, self._read_run(place.stored, 0, 1))[0][place.rows]
        else:
            values = self._floats(name, self._read_rows(name, expert, rows))
            values = values.reshape(-1, *tensor.shape[1 + tensor.is_bank :])
        values = values if place.columns is None else values[:, place.columns]
        values = np.log(-values.astype(np.float32)) if place.is_negated_exp else values
        return values if place.gain == 1 else values.astype(np.float32) * place.gain

    def read_bytes(self, name: str, kind: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        stored = self._read_rows(name, expert, rows)
        if kind == self.ggml_types.get(name):
            return stored
        parts = np.array_split(stored, min(len(stored), 1 + stored.size // BYTES_AT_ONCE))
        return np.concatenate(
            [gguf.quantize(self._floats(name, each).astype(np.float32), Type[kind]) for each in parts]
        )

    def read_some(self, name: str, rows: Sequence[int]) -> np.ndarray:
        """Rows of an embedding, as float32."""
        stored = np.concatenate([self._read_rows(name, None, slice(row, row + 1)) for row in rows])
        return self._floats(name, stored).astype(np.float32, copy=False)

    def read_row_into(self, target: memoryview, name: str, row: int) -> None:
        """One row of an embedding, as the file has it."""
        stored, rows, *_ = self._places[name]
        self.parts[stored.part].read_into(target, stored.offset + int(rows[row]) * stored.row_bytes)

    @np.errstate(all="ignore")  # what is not finite is refused later
    def _floats(self, name: str, stored: np.ndarray) -> np.ndarray:
        kind = self._places[name].stored.type
        if kind.name not in FLOAT_TYPES:
            return gguf.dequantize(stored, kind)
        return stored.view(bfloat16() if kind == Type.BF16 else np.float16 if kind == Type.F16 else np.float32)

    def _read_rows(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        """[rows, the bytes of one]"""
        stored, wanted = self._places[name].stored, self._places[name].rows[rows]
        before = (expert or 0) * stored.shape[self.tensors[name].is_bank]
        if isinstance(wanted, range):
            return self._read_run(stored, before + wanted.start, len(wanted))
        return self._read_run(stored, before, int(wanted.max()) + 1)[wanted]

    def _read_run(self, stored: StoredTensor, first: int, count: int) -> np.ndarray:
        found = np.empty((count, stored.row_bytes), np.uint8)
        self.parts[stored.part].read_into(found.data, stored.offset + first * stored.row_bytes)
        return found
