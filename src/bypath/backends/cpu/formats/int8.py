"""Eight bits a weight, with one float32 scale for each row. A block of a tile is 8 cache lines of 16 rows x 4 bytes."""

import numpy as np
from llvmlite import ir

from bypath.backends.cpu.formats.base import to_bytes
from bypath.backends.cpu.kernels.isa import BYTES, FLOATS, I8, INTS, Plain
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.kernels.weights import IntegerFormat
from bypath.backends.cpu.sizes import BLOCK, HALF_BLOCK_LENGTH, LANES, LINE

# [32, 2] the half of its block that each column is summed in.
HALVES = np.eye(2, dtype=np.float32)[np.arange(BLOCK) // 2 % 2]


class Int8(IntegerFormat):
    name = fine = "int8"
    tile_header_bytes, tile_block_bytes, row_block_bytes = 4 * LANES, LANES * BLOCK, BLOCK
    zero_point = 128

    def encode_tiles(self, tiles: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        squares = (np.square(tiles).reshape(*tiles.shape[:2], -1, BLOCK) @ HALVES).reshape(*tiles.shape[:2], -1)
        peaks = np.maximum(tiles.max(2), -tiles.min(2))
        scales = np.maximum(peaks / 127, np.sqrt(squares.max(2)) / HALF_BLOCK_LENGTH).clip(min=1e-20)
        levels = tiles / scales[..., None]
        codes = np.rint(levels, out=levels).astype(np.int8).view(np.uint8) + np.uint8(self.zero_point)
        return np.concatenate([to_bytes(scales), to_bytes(codes.view(np.int32).mT)], 1)

    def encode_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales = (abs(rows).max(1, keepdims=True) / 127).clip(min=1e-20)
        return scales, to_bytes(np.rint(rows / scales).astype(np.int8))

    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        return read(builder, block, BYTES, LINE * quad)

    def read_row_scales(self, builder: ir.IRBuilder, tile: ir.Value) -> ir.Value:
        return read(builder, tile, FLOATS)

    def read_row_block(self, builder: ir.IRBuilder, block: ir.Value) -> list[ir.Value]:
        halves = (read(builder, block, ir.VectorType(I8, LANES), LANES * half) for half in range(2))
        return [builder.sitofp(builder.sext(half, INTS), FLOATS) for half in halves]


FORMAT = Int8()
