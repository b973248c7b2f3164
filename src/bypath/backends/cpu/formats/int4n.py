"""Four bits that choose among unevenly spaced levels, close together near 0, where most weights lie.

A tile starts with a float32 unit for each row. A block of it is four lines, then each row's scale as a byte, in units.
"""

import numpy as np
from llvmlite import ir

from bypath.backends.cpu.formats.base import BlockFormat, in_tiles, to_bytes
from bypath.backends.cpu.kernels.isa import FLOATS, I8, INTS, Plain
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import LANES, LINE
from bypath.checkpoint.quantised import from_units, in_units, uneven_codes
from bypath.spec import UNEVEN_LEVELS


class UnevenInt4(BlockFormat):
    table, tile_header_bytes = UNEVEN_LEVELS, 4 * LANES

    def __init__(self, name: str, trials: list[float]) -> None:
        super().__init__(name, 4, trials)
        self.zero_point, self.tile_block_bytes = -self.table[0], 4 * LINE + LANES
        table, centres = np.array(self.table, np.float32), np.arange(-self.zero_point + 0.25, self.zero_point, 0.5)
        self._level_of_half = table[abs(centres[:, None] - table).argmin(1)]

    def storable(self, scales: np.ndarray) -> np.ndarray:
        return from_units(*in_units(scales))

    def nearest(self, values: np.ndarray) -> np.ndarray:
        # The midpoints between levels are multiples of a half, so each half between two integers has one answer.
        values *= 2
        values += 2 * self.zero_point
        return self._level_of_half.take(np.fmax(values, 0, out=values).clip(max=255).astype(np.uint8), mode="clip")

    def encode_levels(self, levels: np.ndarray, scales: np.ndarray) -> np.ndarray:
        counts, exponents = map(in_tiles, in_units(scales))
        blocks = np.concatenate([*self.lines(uneven_codes(levels)), counts.mT.view(np.uint8)], 2)
        return np.concatenate([to_bytes(np.ldexp(np.float32(1), exponents)), to_bytes(blocks)], 1)

    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        codes = super().read_quad(builder, isa, block, quad)
        return isa.look_up(builder, [level + self.zero_point for level in self.table], codes)

    def read_block_scales(self, builder: ir.IRBuilder, block: ir.Value) -> ir.Value:
        return builder.sitofp(builder.sext(read(builder, block, ir.VectorType(I8, LANES), 4 * LINE), INTS), FLOATS)

    def read_row_scales(self, builder: ir.IRBuilder, tile: ir.Value) -> ir.Value:
        return read(builder, tile, FLOATS)


# The largest weight of a block may lie at either end.
FORMAT = UnevenInt4("int4n", trials=[*range(-36, -28), *(24.5 + trial for trial in range(6))])
