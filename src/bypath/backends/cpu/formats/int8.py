"""Eight bits a weight, with one float32 scale for each row. A block of a tile is 8 cache lines of 16 rows x 4 bytes."""

from typing import TYPE_CHECKING

from llvmlite import ir

from bypath.backends.cpu.formats.base import IntegerFormat, to_bytes
from bypath.backends.cpu.kernels.isa import BYTES, FLOATS, I8, INTS, Plain
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import BLOCK, HALF_BLOCK_LENGTH, LANES, LINE

if TYPE_CHECKING:
    from torch import Tensor


class Int8(IntegerFormat):
    name = fine = "int8"
    tile_header_bytes, tile_block_bytes, row_block_bytes = 4 * LANES, LANES * BLOCK, BLOCK
    zero_point = 128

    def encode_tiles(self, tiles: "Tensor", gain: "Tensor | None") -> "Tensor":
        import torch

        half_blocks = tiles.unflatten(2, (-1, BLOCK // 4, 2, 2)).square().sum((3, 5)).sqrt()
        scales = (tiles.abs().amax(2) / 127).maximum(half_blocks.amax((2, 3)) / HALF_BLOCK_LENGTH).clamp(min=1e-20)
        stored = ((tiles / scales[..., None]).round() + self.zero_point).byte()
        return torch.cat([to_bytes(scales), to_bytes(stored.unflatten(2, (-1, 4)).transpose(1, 2))], 1)

    def encode_rows(self, rows: "Tensor") -> tuple["Tensor", "Tensor"]:
        scales = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=1e-20)
        return scales, to_bytes((rows / scales).round().char())

    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        return read(builder, block, BYTES, LINE * quad)

    def read_row_scales(self, builder: ir.IRBuilder, tile: ir.Value) -> ir.Value:
        return read(builder, tile, FLOATS)

    def read_row_block(self, builder: ir.IRBuilder, block: ir.Value) -> list[ir.Value]:
        halves = (read(builder, block, ir.VectorType(I8, LANES), LANES * half) for half in range(2))
        return [builder.sitofp(builder.sext(half, INTS), FLOATS) for half in halves]


FORMAT = Int8()
