"""Puts one model's tensors into their places in a packed file."""

import mmap
from collections.abc import Container, Sequence
from typing import BinaryIO

import numpy as np

from bypath.backends.cpu.formats.base import BlockFormat, in_tiles, to_bytes
from bypath.backends.cpu.kernels.weights import ROW_HEADER_BYTES
from bypath.backends.cpu.placement import Floats, Matrix, Placer, RowTable, Swiglu
from bypath.backends.cpu.sizes import BLOCK, LANES, padded
from bypath.checkpoint.tensor_source import ALL, TensorSource

WEIGHTS_AT_ONCE = 2**17  # so that quantising works within a core's own cache
TABLE_ROWS = 1024  # of the embedding or the head, that are read at once


class Writer:
    def __init__(
        self, file: BinaryIO | mmap.mmap, placer: Placer, source: TensorSource, as_stored: Container[str], base: int = 0
    ) -> None:
        """The matrices of the roles `as_stored` keep their levels. The offsets of matrices count from `base`."""
        self._file, self.placer, self._source, self._as_stored, self._base = file, placer, source, as_stored, base

    def read(self, name: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        return self._source.read(name, expert, rows).astype(np.float32, copy=False)

    def read_matrix(self, name: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        """Its weights or, if it is packed as stored, each block's levels and then its scale: 33 columns for 32.

        Either way a row stays a row, so matrices are joined and padded alike.
        """
        if self._source.tensors[name].role not in self._as_stored:
            return self.read(name, expert, rows)
        levels, scales, _ = self._source.read_quantised(name, expert, rows)
        return np.concatenate([levels, scales[..., None]], 2, dtype=np.float32).reshape(len(levels), -1)

    def put_floats(self, place: Floats, values: np.ndarray) -> None:
        assert values.size <= place.length
        self._put(place.offset, values)

    def put_if_stored(self, place: Floats, name: str) -> None:
        if name in self._source.tensors:
            self.put_floats(place, self.read(name))

    def put_table(self, place: Matrix, name: str) -> None:
        for start in range(0, self.placer.spec.vocab, TABLE_ROWS):
            rows = self.read_matrix(name, rows=slice(start, start + TABLE_ROWS))
            self.put_matrix(place, rows, base=start // LANES * place.format.tile_bytes(place.columns))

    def put_matrix(self, place: Matrix, matrix: np.ndarray, gain: np.ndarray | None = None, base: int = 0) -> None:
        """`gain` is that of the norm which makes the matrix's input, if one does."""
        offset, step = self._base + base + place.offset, LANES * max(1, WEIGHTS_AT_ONCE // (LANES * place.columns))
        gain = None if gain is None else padded(gain, BLOCK)
        for start in range(0, len(matrix), step):
            rows = padded(matrix[start : start + step], LANES, 0)
            if rows.shape[1] > place.columns and isinstance(place.format, BlockFormat):
                blocks = rows.reshape(len(rows), -1, BLOCK + 1)
                offset += self._put(offset, place.format.encode_levels(blocks[..., :BLOCK], blocks[..., BLOCK]))
            else:
                tiles = in_tiles(np.ascontiguousarray(padded(rows, BLOCK)))
                offset += self._put(offset, place.format.encode_tiles(tiles, gain))

    def put_swiglu(self, place: Swiglu, matrices: Sequence[np.ndarray], gain: np.ndarray, base: int = 0) -> None:
        """`matrices` are gate, up and down."""
        half, columns = LANES // 2, matrices[0].shape[1]
        eights = [padded(rows, half, 0).reshape(-1, half, columns) for rows in matrices[:2]]
        self.put_matrix(place.gate_up, np.concatenate(eights, 1).reshape(-1, columns), gain, base)
        self.put_matrix(place.down, matrices[2], base=base)

    def put_low_rank(self, place: RowTable, prefix: str) -> None:
        rows = np.stack([self.read(prefix + "reads"), self.read(prefix + "writes")], 1).reshape(2 * place.ranks, -1)
        scales, blocks = place.format.encode_rows(padded(rows, BLOCK))
        self._put(self._base + place.offset, np.concatenate([padded(to_bytes(scales), ROW_HEADER_BYTES), blocks], 1))

    def _put(self, offset: int, array: np.ndarray) -> int:
        self._file.seek(offset)
        return self._file.write(np.ascontiguousarray(array).data)
