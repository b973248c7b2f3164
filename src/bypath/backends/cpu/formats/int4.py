"""Four bits a weight, with a scale for each row and block.

A block of a tile is 4 cache lines of 16 rows x 8 nibbles, then 16 float16 scales. A block of a row is 16 bytes, then a
float32 scale.
"""

from typing import TYPE_CHECKING

from llvmlite import ir

from bypath.backends.cpu.formats.base import IntegerFormat, quantise_blocks, to_bytes
from bypath.backends.cpu.kernels.isa import (
    BYTES,
    FLOAT,
    FLOATS,
    HALVES,
    I8,
    INTS,
    ISA,
    SHORTS,
    constant,
    lanewise,
    splat,
)
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import BLOCK, LANES, LINE

if TYPE_CHECKING:
    from torch import Tensor

# What a block's largest weight may map to, in place of -8. Clipping it a little buys a finer step for the others.
EXTREMES = [-6.6 - 0.2 * trial for trial in range(14)]


class Int4(IntegerFormat):
    name, fine = "int4", "int8"
    tile_block_bytes, row_block_bytes = LANES * (BLOCK // 2 + 2), BLOCK // 2 + 4
    zero_point = 8

    def encode_tiles(self, tiles: "Tensor", gain: "Tensor | None") -> "Tensor":
        import torch

        # An error costs most on a large weight, and in a column whose inputs are large.
        importance = tiles.abs() * (1 if gain is None else gain.square() + 1e-8)
        levels, scales = quantise_blocks(tiles, importance, EXTREMES, self.zero_point)
        quads = levels.unflatten(3, (-1, 2, 4))
        nibbles = (quads[..., 0, :] | quads[..., 1, :] << 4).permute(0, 2, 3, 1, 4)  # [tiles, blocks, lines, lanes, 4]
        return to_bytes(torch.cat([nibbles.flatten(2), scales[..., 0].mT.contiguous().view(torch.uint8)], 2))

    def encode_rows(self, rows: "Tensor") -> tuple["Tensor", "Tensor"]:
        import torch

        tiles = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % LANES)).unflatten(0, (-1, LANES))
        found = quantise_blocks(tiles, tiles.abs(), EXTREMES, self.zero_point)
        levels, scales = (each.flatten(0, 1)[: len(rows)] for each in found)
        low, high = levels.chunk(2, 2)
        return rows.new_ones(len(rows), 1), to_bytes(
            torch.cat([low | high << 4, scales.float().contiguous().view(torch.uint8)], 2)
        )

    def read_quad(self, builder: ir.IRBuilder, block: ir.Value, quad: int) -> ir.Value:
        packed = read(builder, block, SHORTS, LINE * (quad // 2))
        packed = builder.lshr(packed, constant(SHORTS, 4)) if quad % 2 else packed
        return builder.bitcast(builder.and_(packed, constant(SHORTS, 0x0F0F)), BYTES)

    def read_block_scales(self, builder: ir.IRBuilder, block: ir.Value) -> ir.Value:
        return ISA.widen(builder, read(builder, block, HALVES, LANES * BLOCK // 2))

    def read_row_block(self, builder: ir.IRBuilder, block: ir.Value) -> list[ir.Value]:
        packed = builder.zext(read(builder, block, ir.VectorType(I8, LANES)), INTS)
        scale = read(builder, block, FLOAT, LANES)
        zero = splat(builder, builder.fmul(scale, FLOAT(-self.zero_point)))
        halves = (builder.and_(packed, constant(INTS, 15)), builder.lshr(packed, constant(INTS, 4)))
        return [
            lanewise(builder, "fmuladd", builder.sitofp(each, FLOATS), splat(builder, scale), zero) for each in halves
        ]


FORMAT = Int4()
