"""Codes of a few bits in a block of a tile, which has a cache line for each bit.

A quad is four columns of the 16 rows, a byte each. Each line holds one quad in its low bits, which one instruction
unpacks. The other quads are pieced together from the bits that are left.
"""

from functools import cache, reduce
from typing import NamedTuple

from llvmlite import ir

from bypath.backends.cpu.kernels.isa import BYTES, SHORTS, constant
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import LINE


class Field(NamedTuple):
    """Where some bits of a quad's codes lie, in every byte of a line."""

    line: int
    in_line: int
    in_code: int
    width: int


@cache
def quad_fields(bits: int) -> list[list[Field]]:
    """A pieced quad comes right after the lines that it reads, while those are still in registers."""
    quads, pieces, filled = [], list[Field](), 0
    for line in range(bits):
        quads.append([Field(line, 0, 0, bits)])
        used = bits
        while width := min(8 - used, bits - filled):
            pieces.append(Field(line, used, filled, width))
            used, filled = used + width, (filled + width) % bits
            if not filled:
                quads, pieces = [*quads, pieces], []
    return quads


def read_codes(builder: ir.IRBuilder, bits: int, block: ir.Value, quad: int) -> ir.Value:
    def moved(field: Field) -> ir.Value:
        line, shift = read(builder, block, SHORTS, LINE * field.line), field.in_line - field.in_code
        mask = constant(SHORTS, 0x0101 * (2**field.width - 1) << field.in_code)
        return builder.and_(builder.lshr(line, constant(SHORTS, shift)), mask)

    return builder.bitcast(reduce(builder.or_, map(moved, quad_fields(bits)[quad])), BYTES)
