"""Unquantised weights. A tile is the 16 floats of column 0, then those of column 1, and so on."""

import numpy as np
from llvmlite import ir

from bypath.backends.cpu.formats.base import to_bytes
from bypath.backends.cpu.kernels.isa import FLOATS, I64
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.kernels.weights import FloatFormat
from bypath.backends.cpu.sizes import BLOCK, LANES


class Float32(FloatFormat):
    name = fine = "f32"
    tile_block_bytes, row_block_bytes = 4 * LANES * BLOCK, 4 * BLOCK

    def encode_tiles(self, tiles: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        return to_bytes(tiles.mT)

    def encode_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.ones((len(rows), 1), np.float32), to_bytes(rows)

    def read_column(self, builder: ir.IRBuilder, tile: ir.Value, column: ir.Value) -> ir.Value:
        return read(builder, tile, FLOATS, builder.mul(column, I64(4 * LANES)))

    def read_row_block(self, builder: ir.IRBuilder, block: ir.Value) -> list[ir.Value]:
        return [read(builder, block, FLOATS, 4 * LANES * half) for half in range(2)]


FORMAT = Float32()
