"""Puts one model's tensors into their places in a packed file."""

import mmap
from collections.abc import Callable
from typing import BinaryIO, cast

import numpy as np

from bypath.backends.cpu.formats.base import BlockFormat, in_tiles, to_bytes
from bypath.backends.cpu.ggml.base import GgmlFormat
from bypath.backends.cpu.kernels.compiled import callable_routine
from bypath.backends.cpu.kernels.weights import ROW_HEADER_BYTES
from bypath.backends.cpu.placement import Floats, Matrix, Placer, RowTable, Swiglu
from bypath.backends.cpu.sizes import BLOCK, LANES, padded
from bypath.checkpoint.tensor_source import ALL, TensorSource

WEIGHTS_AT_ONCE = 2**17  # so that quantising works within a core's own cache
TABLE_ROWS = 1024  # of the embedding or the head, that are read at once

Arrange = Callable[[np.ndarray], np.ndarray]


class Writer:
    def __init__(self, file: BinaryIO | mmap.mmap, placer: Placer, source: TensorSource, base: int = 0) -> None:
        """The offsets of matrices count from `base`."""
        self._file, self.placer, self.source, self._base = file, placer, source, base

    def read(self, name: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        return self.source.read(name, expert, rows).astype(np.float32, copy=False)

    def put_floats(self, place: Floats, values: np.ndarray) -> None:
        assert values.size <= place.length
        self.put_bytes(place.offset, values)

    def put_if_stored(self, place: Floats, name: str) -> None:
        if name in self.source.tensors:
            self.put_floats(place, self.read(name))

    def put_table(self, place: Matrix) -> None:
        for start in range(0, self.placer.spec.vocab, TABLE_ROWS):
            rows = self._read_matrix(place, None, slice(start, start + TABLE_ROWS))
            self._put_rows(place, rows, None, start // LANES * place.format.tile_bytes(place.columns))

    def put_matrix(self, place: Matrix, gain: np.ndarray | None = None, arrange: Arrange = np.asarray) -> None:
        """`gain` is that of the norm which makes the matrix's input, if one does. `arrange` moves or pads its rows."""
        self._put_rows(place, arrange(self._read_matrix(place)), gain, 0)

    def put_swiglu(self, place: Swiglu, gain: np.ndarray, expert: int | None = None, base: int = 0) -> None:
        for matrix, input_gain in zip(place, (gain, gain, None)):
            self._put_rows(matrix, self._read_matrix(matrix, expert), input_gain, base)

    def put_low_rank(self, place: RowTable, prefix: str) -> None:
        rows = np.stack([self.read(prefix + "reads"), self.read(prefix + "writes")], 1).reshape(2 * place.ranks, -1)
        scales, blocks = place.format.encode_rows(padded(rows, BLOCK))
        self.put_bytes(
            self._base + place.offset, np.concatenate([padded(to_bytes(scales), ROW_HEADER_BYTES), blocks], 1)
        )

    def _read_matrix(self, place: Matrix, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        """Its weights; or GGUF's bytes; or each block's stored levels and then its scale, 33 columns for 32.

        In each form a row stays a row, so all are padded and moved alike.
        """
        if isinstance(place.format, GgmlFormat):
            return self.source.read_bytes(place.name, place.format.name, expert, rows)
        if place.name not in self.placer.stored:
            return self.read(place.name, expert, rows)
        levels, scales, _ = self.source.read_quantised(place.name, expert, rows)
        return np.concatenate([levels, scales[..., None]], 2, dtype=np.float32).reshape(len(levels), -1)

    def _put_rows(self, place: Matrix, matrix: np.ndarray, gain: np.ndarray | None, base: int) -> None:
        offset, step = self._base + base + place.offset, LANES * max(1, WEIGHTS_AT_ONCE // (LANES * place.columns))
        gain = None if gain is None else padded(gain, BLOCK)
        for start in range(0, len(matrix), step):
            rows = padded(matrix[start : start + step], LANES, 0)
            if isinstance(place.format, GgmlFormat):
                tiles = lay_out(place.format, rows, place.columns)
            elif place.name in self.placer.stored:
                blocks = rows.reshape(len(rows), -1, BLOCK + 1)
                tiles = cast(BlockFormat, place.format).encode_levels(blocks[..., :BLOCK], blocks[..., BLOCK])
            else:
                tiles = place.format.encode_tiles(in_tiles(np.ascontiguousarray(padded(rows, BLOCK))), gain)
            offset += self.put_bytes(offset, tiles)

    def put_bytes(self, offset: int, array: np.ndarray) -> int:
        self._file.seek(offset)
        return self._file.write(np.ascontiguousarray(array).data)


def gain_left_out(source: TensorSource, place: Matrix) -> float:
    """What a matrix's products must still be multiplied by, since GGUF's bytes are packed as they are."""
    return source.gain(place.name) if isinstance(place.format, GgmlFormat) else 1.0


def column_places(source: TensorSource, place: Matrix) -> np.ndarray:
    """Where the packed matrix has each of our columns, padding aside. GGUF's bytes keep the file's order."""
    moved = source.byte_columns(place.name) if isinstance(place.format, GgmlFormat) else None
    return np.arange(source.tensors[place.name].shape[-1]) if moved is None else moved


def lay_out(weights: GgmlFormat, rows: np.ndarray, columns: int) -> np.ndarray:
    """[rows, bytes] of a GGUF file, in whole tiles -> [tiles, bytes]"""
    rows, tiles = np.ascontiguousarray(rows), np.empty((len(rows) // LANES, weights.tile_bytes(columns)), np.uint8)
    callable_routine(weights, "lay_out")(tiles.ctypes.data, rows.ctypes.data, len(tiles), columns)
    return tiles
