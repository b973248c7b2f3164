"""Four bits a weight, and a scale for each block. A block of a row is 16 bytes, then a float32 scale."""

from typing import TYPE_CHECKING

from llvmlite import ir

from bypath.backends.cpu.formats.base import BlockFormat, to_bytes
from bypath.backends.cpu.kernels.isa import FLOAT, FLOATS, I8, INTS, constant, lanewise, splat
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import BLOCK, LANES

if TYPE_CHECKING:
    from torch import Tensor


class Int4(BlockFormat):
    row_block_bytes = BLOCK // 2 + 4

    def encode_rows(self, rows: "Tensor") -> tuple["Tensor", "Tensor"]:
        import torch

        found = self.quantise(rows, rows.abs())
        low, high = (found.levels + self.zero_point).byte().chunk(2, 2)
        scales = found.scales[..., None].float().contiguous().view(torch.uint8)
        return rows.new_ones(len(rows), 1), to_bytes(torch.cat([low | high << 4, scales], 2))

    def read_row_block(self, builder: ir.IRBuilder, block: ir.Value) -> list[ir.Value]:
        packed = builder.zext(read(builder, block, ir.VectorType(I8, LANES)), INTS)
        scale = read(builder, block, FLOAT, LANES)
        zero = splat(builder, builder.fmul(scale, FLOAT(-self.zero_point)))
        halves = (builder.and_(packed, constant(INTS, 15)), builder.lshr(packed, constant(INTS, 4)))
        return [
            lanewise(builder, "fmuladd", builder.sitofp(each, FLOATS), splat(builder, scale), zero) for each in halves
        ]


FORMAT = Int4("int4", bits=4, trials=[-6.6 - 0.2 * trial for trial in range(14)])
