"""Where each of GGUF's types keeps its bits. Offsets are in bytes from the start of a span in the file."""

from collections.abc import Iterable
from functools import cache

import numpy as np
from llvmlite import ir

from bypath.backends.cpu.ggml.base import GgmlFormat
from bypath.backends.cpu.ggml.words import EACH_BYTE, SourceBlock, Words
from bypath.backends.cpu.kernels.isa import FLOATS, I8, INTS, constant
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import LANES


def _nibbles(source: SourceBlock, start: int, quad: int) -> Words:
    """16 bytes hold a block: its first half in their low nibbles, and its second in their high ones."""
    return source.word(start + 4 * (quad % 4)).in_bytes(4 * (quad // 4), 4)


def _plane(source: SourceBlock, start: int, block: int, quad: int, bits: int) -> Words:
    """32 bytes hold `bits` for each column of as many blocks as fit."""
    run, first = divmod(block * bits, 8)
    return source.word(start + 32 * run + 4 * quad).in_bytes(first, bits)


class Q4_0(GgmlFormat):
    size, bits, zero_point = 18, 4, 8

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        return _nibbles(source, self.size - 16, quad)


class Q4_1(Q4_0):
    size, zero_point, units, offset_sign = 20, 0, (0, 2), 1.0


class Q5_0(GgmlFormat):
    size, bits, zero_point = 22, 5, 16

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        return source.word(self.size - 20).spread(4 * quad) << 4 | _nibbles(source, self.size - 16, quad)


class Q5_1(Q5_0):
    size, zero_point, units, offset_sign = 24, 0, (0, 2), 1.0


class Q8_0(GgmlFormat):
    size, bits, zero_point = 34, 8, 128

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        return source.word(2 + 4 * quad) ^ 128 * EACH_BYTE


class IQ4_NL(Q4_0):
    table, zero_point = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), 128


class MXFP4(Q4_0):
    size, zero_point, unit_size = 17, 16, 1
    table = tuple(sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12))

    def read_unit(self, builder: ir.IRBuilder, span: ir.Value, index: int) -> ir.Value:
        """A float32's exponent alone, halved since the levels are doubled. An exponent of 0, 3e-39, reads as zero."""
        exponents = builder.zext(read(builder, span, ir.VectorType(I8, LANES)), INTS)
        return builder.fmul(builder.bitcast(builder.shl(exponents, constant(INTS, 23)), FLOATS), constant(FLOATS, 0.5))


class Q2_K(GgmlFormat):
    span, size, bits, units, parts, count_bits = 256, 84, 2, (80, 82), 2, 4

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        return _plane(source, 16, block, quad, 2)

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        return source.bits(part, 0, 4), source.bits(part, 4, 4)


class Q3_K(GgmlFormat):
    span, size, bits, zero_point, units, parts, count_bits, count_start = 256, 110, 3, 4, (108,), 2, 6, -32

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        return _plane(source, 0, block, quad, 1) << 2 | _plane(source, 32, block, quad, 2)

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        yield source.bits(96 + part % 8, 4 * (part // 8), 4) | source.bits(104 + part % 4, 2 * (part // 4), 2) << 4


class Q4_K(GgmlFormat):
    span, size, bits, units, count_bits = 256, 144, 4, (0, 2), 6

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        return _plane(source, self.size - 128, block, quad, 4)

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        for first in (0, 4):
            byte = 4 + first + part % 4
            yield (
                source.bits(byte, 0, 6) if part < 4 else source.bits(8 + part, first, 4) | source.bits(byte, 6, 2) << 4
            )


class Q5_K(Q4_K):
    size, bits = 176, 5

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        return _plane(source, 16, block, quad, 1) << 4 | super().codes(source, block, quad)


class Q6_K(GgmlFormat):
    span, size, bits, zero_point, units, parts, count_bits, count_start = 256, 210, 6, 32, (208,), 2, 8, -128

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        low = _plane(source, 0, (0, 2, 1, 3, 4, 6, 5, 7)[block], quad, 4)
        return low | _plane(source, 128, block, quad, 2) << 4

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        yield source.bits(192 + part, 0, 8) ^ 128


class IQ4_XS(IQ4_NL):
    span, size, count_bits, count_start = 256, 136, 6, -32

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        return _nibbles(source, 8 + 16 * block, quad)

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        yield source.bits(4, 4 * part, 4) | source.bits(2, 2 * part, 2) << 4


class GridFormat(GgmlFormat):
    """The file has an index into a grid of magnitudes for each few weights, and their signs.

    A look-up for every product would be slow, so a tile has each weight's own code: its magnitude, below its sign.
    """

    span, zero_point, count_bits = 256, 64, 4

    def entry(self, source: SourceBlock, block: int, quad: int) -> Words:
        """The index of these four columns' magnitudes, in the grid as a list of fours."""
        raise NotImplementedError

    def signs(self, source: SourceBlock, block: int, eighth: int) -> Words:
        """Of eight columns, in the low bits."""
        raise NotImplementedError

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        magnitudes = self.entry(source, block, quad).look_up(self.name + "_grid", _grid(self.name))
        return magnitudes | self.signs(source, block, quad // 2).spread(4 * (quad % 2)) << self.bits - 1


def _signed(*magnitudes: int) -> tuple[int, ...]:
    return *magnitudes, *(-each for each in magnitudes)


def _with_parity(seven: Words) -> Words:
    """The eighth sign makes the number of negative weights even."""
    odd = seven
    for shift in (4, 2, 1):
        odd ^= odd >> shift
    return seven | odd << 7


@cache
def _grid(name: str) -> list[int]:
    """Each four magnitudes, as their ranks in the bytes of a word."""
    from gguf import quants

    (kind := getattr(quants, name)).init_grid()
    return np.searchsorted(kind.grid_map, kind.grid.ravel()).astype(np.uint8).view("<u4").tolist()


class IQ2_XXS(GridFormat):
    size, bits, table, count_step, count_start = 66, 3, _signed(8, 25, 43, 0), 1 / 4, 1 / 8

    def entry(self, source: SourceBlock, block: int, quad: int) -> Words:
        return source.word(2 + 8 * block).bits(8 * (quad // 2), 8) << 1 | quad % 2

    def signs(self, source: SourceBlock, block: int, eighth: int) -> Words:
        return _with_parity(source.word(6 + 8 * block).bits(7 * eighth, 7))

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        yield source.word(6 + 8 * part) >> 28


class IQ2_XS(IQ2_XXS):
    size, parts = 74, 2

    def entry(self, source: SourceBlock, block: int, quad: int) -> Words:
        return source.bits(2 + 8 * block + quad // 2 * 2, 0, 9) << 1 | quad % 2

    def signs(self, source: SourceBlock, block: int, eighth: int) -> Words:
        return _with_parity(source.bits(2 + 8 * block + 2 * eighth, 9, 7))

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        yield source.bits(self.size - 8, 4 * part, 4)


class IQ2_S(IQ2_XS):
    size = 82

    def entry(self, source: SourceBlock, block: int, quad: int) -> Words:
        index = source.bits(2 + 4 * block + quad // 2, 0, 8) | source.bits(66 + block, quad // 2 * 2, 2) << 8
        return index << 1 | quad % 2

    def signs(self, source: SourceBlock, block: int, eighth: int) -> Words:
        return source.bits(34 + 4 * block + eighth, 0, 8)


class IQ3_XXS(GridFormat):
    size, bits, table, count_step, count_start = 98, 4, _signed(4, 12, 20, 28, 36, 44, 52, 62), 1 / 2, 1 / 4

    def entry(self, source: SourceBlock, block: int, quad: int) -> Words:
        return source.bits(2 + 8 * block + quad, 0, 8)

    def signs(self, source: SourceBlock, block: int, eighth: int) -> Words:
        return _with_parity(source.word(66 + 4 * block).bits(7 * eighth, 7))

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        yield source.word(66 + 4 * part) >> 28


class IQ3_S(GridFormat):
    size, bits, table, zero_point, count_step, count_start = 110, 4, _signed(*range(1, 16, 2)), 16, 2, 1

    def entry(self, source: SourceBlock, block: int, quad: int) -> Words:
        return source.bits(2 + 8 * block + quad, 0, 8) | source.bits(66 + block, quad, 1) << 8

    def signs(self, source: SourceBlock, block: int, eighth: int) -> Words:
        return source.bits(74 + 4 * block + eighth, 0, 8)

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        yield source.bits(106, 4 * part, 4)


_TYPES = Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4
GGML_FORMATS = {kind.__name__: kind() for kind in (*_TYPES, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)}
