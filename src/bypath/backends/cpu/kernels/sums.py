"""The innermost loops: tiles of weights times a few tokens, with every sum in a register."""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bypath.backends.cpu.kernels.isa import BYTES, FLOAT, FLOATS, I32, I64, Plain, constant, lanewise, prefetch, splat
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.kernels.weights import FloatFormat, IntegerFormat, WeightFormat
from bypath.backends.cpu.sizes import BLOCK, LINE, OPERAND_BLOCK_BYTES

Sums = list[list[ir.Value]]  # a vector for each tile and token, or its address


class Tiles(NamedTuple):
    addresses: list[ir.Value]
    columns: ir.Value
    ahead: ir.Value  # what each tile prefetches meanwhile, in bytes from its start
    pace: ir.Value  # how far that moves for each 64 bytes of weights

    def prefetch(self, builder: ir.IRBuilder, turn: ir.Value, turn_bytes: int) -> None:
        travelled = builder.lshr(builder.mul(builder.mul(turn, self.pace), I64(turn_bytes)), I64(6))
        for address in self.addresses:
            start = builder.gep(address, [builder.add(self.ahead, travelled)])
            for line in range(-(-turn_bytes // LINE)):
                prefetch(builder, start, builder.mul(self.pace, I64(line)))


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
    isa = isa.with_wide_sums() if weights.needs_wide_sums else isa
    blocks = [block_address(builder, weights, tile, number) for tile in tiles]
    operands = [builder.gep(row, [builder.mul(number, I64(OPERAND_BLOCK_BYTES))]) for row in inputs]

    sums = [[isa.start(builder, read(builder, each, I32, BLOCK + 4)) for each in operands] for _ in blocks]
    for quad in range(BLOCK // 4):
        quads = [weights.read_quad(builder, isa, block, quad) for block in blocks]
        for token, operand in enumerate(operands):
            four = builder.bitcast(splat(builder, read(builder, operand, I32, 4 * quad)), BYTES)
            for tile_sums, columns in zip(sums, quads):
                tile_sums[token] = isa.add(builder, tile_sums[token], columns, four, weights.zero_point)

    for block, tile_totals, tile_sums in zip(blocks, totals, sums):
        scales = weights.read_block_scales(builder, block)
        for total, operand, block_sums in zip(tile_totals, operands, tile_sums):
            scale = splat(builder, read(builder, operand, FLOAT, BLOCK))
            products = builder.sitofp(isa.finish(builder, block_sums), FLOATS)
            _accumulate(builder, total, products, builder.fmul(scale, scales) if scales else scale)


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


def block_address(builder: ir.IRBuilder, weights: WeightFormat, tile: ir.Value, block: ir.Value) -> ir.Value:
    offset = builder.add(builder.mul(block, I64(weights.tile_block_bytes)), I64(weights.tile_header_bytes))
    return builder.gep(tile, [offset])


def _zeros(builder: ir.IRBuilder, tiles: Tiles, inputs: list[ir.Value]) -> Sums:
    return [[cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in inputs] for _ in tiles.addresses]


def _accumulate(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
    builder.store(lanewise(builder, "fmuladd", a, b, builder.load(total)), total)
