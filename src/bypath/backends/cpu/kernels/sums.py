"""The innermost loops: tiles of weights times a few tokens, with every sum in a register."""

from functools import reduce
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bypath.backends.cpu.kernels.isa import (
    BYTES,
    FLOAT,
    FLOATS,
    I32,
    I64,
    INTS,
    SHORTS,
    Plain,
    constant,
    lanewise,
    prefetch,
    splat,
)
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.kernels.weights import FloatFormat, IntegerFormat, PairFormat, SpanFormat
from bypath.backends.cpu.sizes import BLOCK, LINE

Sums = list[list[ir.Value]]  # a vector for each tile and token, or its address


class Tiles(NamedTuple):
    addresses: list[ir.Value]
    columns: ir.Value
    ahead: ir.Value  # what each tile prefetches meanwhile, in bytes from its start
    pace: ir.Value  # how far that moves for each 64 bytes of weights
    level: int = 1  # of the cache

    def prefetch(self, builder: ir.IRBuilder, turn: ir.Value, turn_bytes: int) -> None:
        travelled = builder.lshr(builder.mul(builder.mul(turn, self.pace), I64(turn_bytes)), I64(6))
        for address in self.addresses:
            start = builder.gep(address, [builder.add(self.ahead, travelled)])
            for line in range(-(-turn_bytes // LINE)):
                prefetch(builder, start, builder.mul(self.pace, I64(line)), self.level)


def integer_sums(
    builder: ir.IRBuilder, isa: Plain, weights: IntegerFormat, tiles: Tiles, inputs: list[ir.Value]
) -> Sums:
    totals = _zeros(builder, tiles, inputs)
    with cgutils.for_range(builder, builder.udiv(tiles.columns, I64(BLOCK))) as loop:
        tiles.prefetch(builder, loop.index, weights.tile_block_bytes)
        add_block(builder, isa, weights, tiles.addresses, inputs, loop.index, totals)
    return [scaled(builder, weights, tile, each) for tile, each in zip(tiles.addresses, totals)]


def add_block(
    builder: ir.IRBuilder,
    isa: Plain,
    weights: IntegerFormat,
    tiles: list[ir.Value],
    inputs: list[ir.Value],
    number: ir.Value,
    totals: Sums,
) -> None:
    """Add one block of columns to the totals at these addresses."""
    operands = [builder.gep(row, [builder.mul(number, I64(weights.operand_block_bytes))]) for row in inputs]
    if isinstance(weights, SpanFormat):
        for part in range(weights.parts):
            _add_part(builder, isa, weights, tiles, operands, number, part, totals)
        return
    isa = isa.with_wide_sums() if weights.needs_wide_sums else isa
    blocks = [weights.block_address(builder, tile, number) for tile in tiles]
    starts = [isa.start(builder, read(builder, each, I32, BLOCK + 4)) for each in operands]
    sums = _products(builder, isa, weights, blocks, operands, range(BLOCK // 4), starts)
    for block, tile_totals, tile_sums in zip(blocks, totals, sums):
        scales = weights.read_block_scales(builder, block)
        for total, operand, block_sums in zip(tile_totals, operands, tile_sums):
            scale = splat(builder, read(builder, operand, FLOAT, BLOCK))
            products = builder.sitofp(block_sums, FLOATS)
            _accumulate(builder, total, products, builder.fmul(scale, scales) if scales else scale)


def _add_part(
    builder: ir.IRBuilder,
    isa: Plain,
    weights: SpanFormat,
    tiles: list[ir.Value],
    operands: list[ir.Value],
    number: ir.Value,
    part: int,
    totals: Sums,
) -> None:
    count, halves = BLOCK // 4 // weights.parts, [0, 1] if weights.parts == 1 else [part]
    isa = isa.with_wide_sums() if 2 * count * 127 * weights.largest >= 2**15 else isa
    blocks = [weights.block_address(builder, tile, number) for tile in tiles]
    starts = [isa.start(builder, I32(0))] * len(operands)
    sums = _products(builder, isa, weights, blocks, operands, range(part * count, (part + 1) * count), starts)
    for tile, tile_totals, tile_sums in zip(tiles, totals, sums):
        scales, *offsets = weights.read_scales(builder, tile, number, part)
        for total, operand, products in zip(tile_totals, operands, tile_sums):
            scale = splat(builder, read(builder, operand, FLOAT, BLOCK))
            negated = reduce(
                builder.add, (splat(builder, read(builder, operand, I32, BLOCK + 4 + 4 * at)) for at in halves)
            )
            if weights.zero_point:
                products = isa.cancel(builder, products, builder.mul(negated, constant(INTS, weights.zero_point)))
            _accumulate(builder, total, builder.sitofp(products, FLOATS), builder.fmul(scale, scales))
            if offsets and weights.parts == 1:
                _accumulate(builder, total, offsets[0], splat(builder, read(builder, operand, FLOAT, BLOCK + 12)))
            elif offsets:
                _accumulate(
                    builder, total, offsets[0], builder.fmul(builder.sitofp(builder.neg(negated), FLOATS), scale)
                )


def _products(
    builder: ir.IRBuilder,
    isa: Plain,
    weights: IntegerFormat,
    blocks: list[ir.Value],
    operands: list[ir.Value],
    quads: range,
    starts: list[ir.Value],
) -> Sums:
    sums = [list(starts) for _ in blocks]
    for quad in quads:
        found = [weights.read_quad(builder, isa, block, quad) for block in blocks]
        for token, operand in enumerate(operands):
            four = builder.bitcast(splat(builder, read(builder, operand, I32, 4 * quad)), BYTES)
            for tile_sums, columns in zip(sums, found):
                tile_sums[token] = isa.add(builder, tile_sums[token], columns, four, weights.zero_point)
    return [[isa.finish(builder, each) for each in tile_sums] for tile_sums in sums]


def scaled(builder: ir.IRBuilder, weights: IntegerFormat, tile: ir.Value, totals: list[ir.Value]) -> list[ir.Value]:
    """A tile's results, once all its blocks have been added."""
    scales = weights.read_row_scales(builder, tile)
    return [builder.fmul(builder.load(total), scales) if scales else builder.load(total) for total in totals]


def float_sums(builder: ir.IRBuilder, weights: FloatFormat, tiles: Tiles, inputs: list[ir.Value]) -> Sums:
    """Two columns a turn, so their number must be even."""
    totals = _zeros(builder, tiles, inputs)
    with cgutils.for_range_slice(builder, I64(0), tiles.columns, I64(2)) as (first, turn):
        tiles.prefetch(builder, turn, 2 * weights.tile_block_bytes // BLOCK)
        for column in (first, builder.add(first, I64(1))):
            columns = [weights.read_column(builder, address, column) for address in tiles.addresses]
            for token, row in enumerate(inputs):
                value = splat(builder, read(builder, row, FLOAT, builder.mul(column, I64(4))))
                for tile_totals, values in zip(totals, columns):
                    _accumulate(builder, tile_totals[token], values, value)
    return [[builder.load(total) for total in tile_totals] for tile_totals in totals]


def pair_sums(builder: ir.IRBuilder, isa: Plain, weights: PairFormat, tiles: Tiles, inputs: list[ir.Value]) -> Sums:
    totals = [[cgutils.alloca_once_value(builder, constant(INTS, 0)) for _ in inputs] for _ in tiles.addresses]
    with cgutils.for_range(builder, builder.udiv(tiles.columns, I64(2))) as loop:
        tiles.prefetch(builder, loop.index, LINE)
        pairs = [weights.read_pair(builder, tile, builder.mul(loop.index, I64(LINE))) for tile in tiles.addresses]
        for token, row in enumerate(inputs):
            two = builder.bitcast(splat(builder, read(builder, row, I32, builder.mul(loop.index, I64(4)))), SHORTS)
            for tile_totals, columns in zip(totals, pairs):
                builder.store(
                    isa.add_pairs(builder, builder.load(tile_totals[token]), columns, two), tile_totals[token]
                )
    return [[builder.sitofp(builder.load(total), FLOATS) for total in tile_totals] for tile_totals in totals]


def _zeros(builder: ir.IRBuilder, tiles: Tiles, inputs: list[ir.Value]) -> Sums:
    return [[cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in inputs] for _ in tiles.addresses]


def _accumulate(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
    builder.store(lanewise(builder, "fmuladd", a, b, builder.load(total)), total)
