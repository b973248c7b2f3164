"""One tile layout for all of GGUF's types, and the routine that makes it from a file's rows.

A *span* is what GGML calls a block: 32 or 256 columns under one float16 *unit*. Each part of 16 or 32 columns in it may
have a *count*, which is its scale in units, and likewise an offset. A weight is (level - zero point) x scale + offset.

In a tile, a span is its units, then its counts as a stream of bits in 16-bit pieces, then each block's lines.
"""

from collections.abc import Iterable
from functools import reduce
from operator import or_

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from bypath.backends.cpu.ggml.words import SourceBlock, Words
from bypath.backends.cpu.kernels.isa import FLOATS, HALVES, I32, I64, INTS, ISA, Plain, constant, lanewise, splat
from bypath.backends.cpu.kernels.lines import quad_fields, read_codes
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.kernels.weights import SpanFormat
from bypath.backends.cpu.sizes import BLOCK, LANES, LINE

HALF_BYTES = 2 * LANES  # of 16 bits for each row


class GgmlFormat(SpanFormat):
    """A subclass is named as GGML names its type."""

    size: int  # the bytes of a span in one row of the file
    bits: int  # of a code
    table: tuple[int, ...] = ()  # the level of each code, if that is not the code itself
    units: tuple[int, ...] = (0,)  # where the file has the scales' unit, and the offsets' if there are any
    unit_size = 2
    count_bits = 0
    count_step, count_start = 1.0, 0.0  # a scale is (count x step + start) units
    offset_sign = -1.0

    def __init__(self) -> None:
        self.name, self.has_offsets = type(self).__name__, len(self.units) > 1
        self.largest = max(self.table) + self.zero_point if self.table else 2**self.bits - 1
        self._block_bits = self.parts * len(self.units) * self.count_bits
        self._counts_at = LANES * self.unit_size * len(self.units)
        self._lines_at = self._counts_at + LANES * self._block_bits  # for eight blocks
        self._span_bytes = self._lines_at + self.span // BLOCK * self.bits * LINE
        self.tile_block_bytes = self._span_bytes * BLOCK // self.span

    def codes(self, source: SourceBlock, block: int, quad: int) -> Words:
        """Those of four columns, a byte each."""
        raise NotImplementedError

    def counts(self, source: SourceBlock, part: int) -> Iterable[Words]:
        """Of a part's scale, and then of its offset."""
        raise NotImplementedError

    def emit_lay_out(self, builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        target, rows, tiles, columns = arguments
        spans = builder.udiv(columns, I64(self.span))
        row_bytes = builder.mul(spans, I64(self.size))
        with cgutils.for_range(builder, tiles) as tile, cgutils.for_range(builder, spans) as span:
            first = builder.mul(tile.index, spans)
            start = builder.mul(builder.add(builder.mul(first, I64(LANES)), span.index), I64(self.size))
            at = builder.mul(builder.add(first, span.index), I64(self._span_bytes))
            source = SourceBlock(builder, builder.gep(rows, [start]), row_bytes, self.size)
            self._write_span(source, builder.gep(target, [at]))

    def block_address(self, builder: ir.IRBuilder, tile: ir.Value, number: ir.Value) -> ir.Value:
        span, block = self._find(builder, tile, number)
        return builder.gep(span, [builder.add(builder.mul(block, I64(self.bits * LINE)), I64(self._lines_at))])

    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        codes = read_codes(builder, self.bits, block, quad)
        if not self.table:
            return codes
        return isa.look_up(builder, (np.resize(self.table, 16) + self.zero_point).tolist(), codes)

    def read_scales(self, builder: ir.IRBuilder, tile: ir.Value, number: ir.Value, part: int) -> list[ir.Value]:
        span, block = self._find(builder, tile, number)
        found = [self.read_unit(builder, span, index) for index in range(len(self.units))]
        for index, unit in enumerate(found if self.count_bits else ()):
            count = self._read_counts(builder, span, block).bits(
                (part * len(found) + index) * self.count_bits, self.count_bits
            )
            scale = builder.sitofp(count.value, FLOATS)
            if self.count_start:
                scale = lanewise(
                    builder, "fmuladd", scale, *(constant(FLOATS, x) for x in (self.count_step, self.count_start))
                )
            found[index] = builder.fmul(scale, unit)
        return [found[0], *(builder.fmul(offset, constant(FLOATS, self.offset_sign)) for offset in found[1:])]

    def read_unit(self, builder: ir.IRBuilder, span: ir.Value, index: int) -> ir.Value:
        return ISA.widen(builder, read(builder, span, HALVES, index * HALF_BYTES))

    def _write_span(self, source: SourceBlock, target: ir.Value) -> None:
        for index, offset in enumerate(self.units):
            source.bits(offset, 0, 8 * self.unit_size).store(target, index * HALF_BYTES, self.unit_size)
        halves: list[list[Words]] = [[] for _ in range(self._block_bits // 2)]
        parts = range(8 * self.parts if self.count_bits else 0)
        for index, count in enumerate(count for part in parts for count in self.counts(source, part)):
            half, first = divmod(index * self.count_bits, 16)
            halves[half].append(count << first)
            if first + self.count_bits > 16:
                halves[half + 1].append(count >> 16 - first)
        for index, pieces in enumerate(halves):
            reduce(or_, pieces).store(target, self._counts_at + index * HALF_BYTES, 2)
        for block in range(self.span // BLOCK):
            lines: list[list[Words]] = [[] for _ in range(self.bits)]
            for quad, fields in enumerate(quad_fields(self.bits)):
                codes = self.codes(source, block, quad)
                for field in fields:
                    lines[field.line].append(codes.in_bytes(field.in_code, field.width) << field.in_line)
            for index, pieces in enumerate(lines):
                reduce(or_, pieces).store(target, self._lines_at + (block * self.bits + index) * LINE)

    def _find(self, builder: ir.IRBuilder, tile: ir.Value, number: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The address of a block's span, and its place in that."""
        blocks = I64(self.span // BLOCK)
        start = builder.mul(builder.udiv(number, blocks), I64(self._span_bytes))
        return builder.gep(tile, [start]), builder.urem(number, blocks)

    def _read_counts(self, builder: ir.IRBuilder, span: ir.Value, block: ir.Value) -> Words:
        """All of a block's, in the low bits."""
        first = builder.mul(block, I64(self._block_bits))
        start = builder.gep(span, [builder.mul(builder.udiv(first, I64(16)), I64(HALF_BYTES))])
        low, high = (
            Words(builder, builder.zext(read(builder, start, HALVES, self._counts_at + at), INTS))
            for at in (0, HALF_BYTES)
        )
        shift = Words(builder, splat(builder, builder.trunc(builder.urem(first, I64(16)), I32)))
        return (low | high << 16 if 16 % self._block_bits else low) >> shift
