"""Four bits that choose among unevenly spaced levels, close together near 0, where most weights lie.

A tile starts with a float32 unit for each row. A block of it is four lines, then each row's scale as a byte, in units.
"""

from functools import cached_property
from typing import TYPE_CHECKING

from llvmlite import ir

from bypath.backends.cpu.formats.base import BlockFormat, to_bytes
from bypath.backends.cpu.kernels.isa import FLOATS, I8, INTS, Plain
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import LANES, LINE
from bypath.spec import UNEVEN_LEVELS

if TYPE_CHECKING:
    from torch import Tensor


class UnevenInt4(BlockFormat):
    table, tile_header_bytes = UNEVEN_LEVELS, 4 * LANES

    def __init__(self, name: str, trials: list[float]) -> None:
        super().__init__(name, 4, trials)
        self.zero_point, self.tile_block_bytes = -self.table[0], 4 * LINE + LANES

    def storable(self, scales: "Tensor") -> "Tensor":
        from bypath.checkpoint.quantised import in_units

        counts, exponents = in_units(scales)
        return (counts * exponents.float().exp2()).half()

    def nearest(self, values: "Tensor") -> "Tensor":
        # The midpoints between levels are multiples of a half, so each half between two integers has one answer.
        halves = values.mul_(2).add_(2 * self.zero_point).clamp_(0, 4 * self.zero_point - 1)
        return self._level_of_half.take(halves.nan_to_num_().long())

    @cached_property
    def _level_of_half(self) -> "Tensor":
        import torch

        table, centres = torch.tensor(self.table).float(), torch.arange(-self.zero_point + 0.25, self.zero_point, 0.5)
        return table[(centres[:, None] - table).abs().argmin(1)]

    def encode_levels(self, levels: "Tensor", scales: "Tensor") -> "Tensor":
        import torch

        from bypath.checkpoint.quantised import in_units, uneven_codes

        counts, exponents = (each.unflatten(0, (-1, LANES)) for each in in_units(scales))
        blocks = torch.cat([*self.lines(uneven_codes(levels)), counts.mT.view(torch.uint8)], 2)
        return torch.cat([to_bytes(exponents.float().exp2()), to_bytes(blocks)], 1)

    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        codes = super().read_quad(builder, isa, block, quad)
        return isa.look_up(builder, [level + self.zero_point for level in self.table], codes)

    def read_block_scales(self, builder: ir.IRBuilder, block: ir.Value) -> ir.Value:
        return builder.sitofp(builder.sext(read(builder, block, ir.VectorType(I8, LANES), 4 * LINE), INTS), FLOATS)

    def read_row_scales(self, builder: ir.IRBuilder, tile: ir.Value) -> ir.Value:
        return read(builder, tile, FLOATS)


# The largest weight of a block may lie at either end.
FORMAT = UnevenInt4("int4n", trials=[*range(-36, -28), *(24.5 + trial for trial in range(6))])
