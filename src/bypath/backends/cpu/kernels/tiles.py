"""The innermost loops: tiles of weights times tokens, with every sum in a register.

They are written as Python that emits LLVM IR, so a loop over tokens here is unrolled there. Decoding, batches and
prefill use the same loop with another number of tokens, and so give the same bits.
"""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bypath.backends.cpu.formats.base import FloatFormat, IntegerFormat, WeightFormat
from bypath.backends.cpu.kernels.isa import (
    BYTES,
    FLOAT,
    FLOATS,
    HALVES,
    I8,
    I32,
    I64,
    INTS,
    ISA,
    Plain,
    constant,
    lanewise,
    prefetch,
    splat,
)
from bypath.backends.cpu.kernels.memory import read, write
from bypath.backends.cpu.sizes import BLOCK, LANES, LINE, OPERAND_BLOCK_BYTES

# The tiles and the tokens of one pass: as many as fit the registers. Two tiles share each load of an activation.
TILES, INTEGER_TOKENS, FLOAT_TOKENS = (2, 6, 8) if ISA.registers == 1 else (1, 4, 6)
STREAMING_TOKENS = 4  # so few wait for memory, which is fastest when it is read one tile after another
CACHED_TOKENS = 192  # whose activations stay in the second cache while the tiles go by
PREFETCH_BYTES = 2048

Sums = list[list[ir.Value]]  # a vector for each tile and token


class Float16(FloatFormat):
    """The KV cache beside quantised weights. It is not a choice for weights."""

    name = "f16"
    tile_block_bytes = 2 * LANES * BLOCK

    def read_column(self, builder: ir.IRBuilder, tile: ir.Value, column: ir.Value) -> ir.Value:
        return ISA.widen(builder, read(builder, tile, HALVES, builder.mul(column, I64(2 * LANES))))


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


class Rows(NamedTuple):
    """Token i's row is at `base + stride * index[i]`, in bytes."""

    base: ir.Value
    stride: ir.Value
    index: ir.Value

    def addresses(self, builder: ir.IRBuilder, first: ir.Value, count: int) -> list[ir.Value]:
        index = builder.gep(self.index, [builder.mul(first, I64(8))])
        rows = [read(builder, index, I64, 8 * token) for token in range(count)]
        return [builder.gep(self.base, [builder.mul(self.stride, row)]) for row in rows]


def emit_multiply(builder: ir.IRBuilder, weights: WeightFormat, *arguments: ir.Value) -> None:
    """A run of tiles times any number of tokens. The arguments are those of `matmul.multiply_tiles`."""
    tokens = arguments[-2]
    if isinstance(weights, FloatFormat):
        _emit_passes(builder, weights, TILES, FLOAT_TOKENS, *arguments)
    elif TILES == 1:
        _emit_passes(builder, weights, 1, INTEGER_TOKENS, *arguments)
    else:
        with builder.if_else(builder.icmp_signed("<=", tokens, I64(STREAMING_TOKENS))) as (few, many):
            with few:
                _emit_passes(builder, weights, 1, STREAMING_TOKENS, *arguments)
            with many:
                _emit_passes(builder, weights, TILES, INTEGER_TOKENS, *arguments)


def _emit_passes(builder: ir.IRBuilder, weights: WeightFormat, width: int, most: int, *arguments: ir.Value) -> None:
    """Each pass multiplies `width` tiles by a group of up to `most` tokens."""
    start, tile_bytes, columns, count, *rest, tokens, adding = arguments
    inputs, outputs = Rows(*rest[:3]), Rows(*rest[3:])
    with cgutils.for_range_slice(builder, I64(0), tokens, I64(CACHED_TOKENS)) as (batch, _):
        batch_tokens = _least(builder, builder.sub(tokens, batch), I64(CACHED_TOKENS))
        groups = _divide_up(builder, batch_tokens, I64(most))
        group_tokens = _divide_up(builder, batch_tokens, groups)
        # With several groups, each fetches its part of the next tiles, so that memory is never idle.
        pace, part = _divide_up(builder, I64(LINE), groups), builder.udiv(tile_bytes, groups)
        is_alone = builder.icmp_signed("==", groups, I64(1))
        distance = builder.select(is_alone, I64(width * PREFETCH_BYTES), builder.mul(tile_bytes, I64(width)))
        tile_loop = cgutils.for_range_slice(builder, I64(0), count, I64(width))
        with tile_loop as (first_tile, _), cgutils.for_range(builder, groups) as group:
            numbers = [builder.add(first_tile, I64(at)) for at in range(width)]
            # A pass that is a tile short computes the last one again, and does not store it.
            offsets = [builder.mul(_least(builder, each, builder.sub(count, I64(1))), tile_bytes) for each in numbers]
            ahead = builder.add(distance, builder.mul(group.index, part))
            tiles = Tiles([builder.gep(start, [offset]) for offset in offsets], columns, ahead, pace)
            done = builder.mul(group.index, group_tokens)
            first, left = builder.add(batch, done), _least(builder, builder.sub(batch_tokens, done), group_tokens)
            for size in range(1, most + 1):
                with builder.if_then(builder.icmp_signed("==", left, I64(size))):
                    sums = _sums(builder, weights, tiles, inputs.addresses(builder, first, size))
                    targets = outputs.addresses(builder, first, size)
                    for number, results in zip(numbers, sums):
                        with builder.if_then(builder.icmp_signed("<", number, count), likely=True):
                            _store(builder, results, targets, builder.mul(number, I64(4 * LANES)), adding)


def emit_read_row(builder: ir.IRBuilder, weights: WeightFormat, *arguments: ir.Value) -> None:
    """One row of a tile as floats, which is how an embedding is looked up."""
    tile, columns, lane, target = arguments
    if isinstance(weights, FloatFormat):
        with cgutils.for_range(builder, columns) as loop:
            value = builder.extract_element(weights.read_column(builder, tile, loop.index), lane)
            write(builder, value, target, builder.mul(loop.index, I64(4)))
        return
    assert isinstance(weights, IntegerFormat)
    four_ints, four_floats = ir.VectorType(I32, 4), ir.VectorType(FLOAT, 4)
    with cgutils.for_range(builder, builder.udiv(columns, I64(BLOCK))) as loop:
        block = _block_address(builder, weights, tile, loop.index)
        scales = (weights.read_block_scales(builder, block), weights.read_row_scales(builder, tile))
        for quad in range(BLOCK // 4):
            word = builder.extract_element(builder.bitcast(weights.read_quad(builder, block, quad), INTS), lane)
            stored = builder.zext(builder.bitcast(word, ir.VectorType(I8, 4)), four_ints)
            values = builder.sitofp(builder.sub(stored, constant(four_ints, weights.zero_point)), four_floats)
            for scale in filter(None, scales):
                values = builder.fmul(values, splat(builder, builder.extract_element(scale, lane), 4))
            write(builder, values, target, builder.add(builder.mul(loop.index, I64(4 * BLOCK)), I64(16 * quad)))


def integer_sums(
    builder: ir.IRBuilder, isa: Plain, weights: IntegerFormat, tiles: Tiles, inputs: list[ir.Value]
) -> Sums:
    isa, totals = isa.with_wide_sums() if weights.needs_wide_sums else isa, _zeros(builder, tiles, inputs)
    with cgutils.for_range(builder, builder.udiv(tiles.columns, I64(BLOCK))) as loop:
        blocks = [_block_address(builder, weights, address, loop.index) for address in tiles.addresses]
        operands = [builder.gep(row, [builder.mul(loop.index, I64(OPERAND_BLOCK_BYTES))]) for row in inputs]
        tiles.prefetch(builder, loop.index, weights.tile_block_bytes)

        sums = [[isa.start(builder, read(builder, each, I32, BLOCK + 4)) for each in operands] for _ in blocks]
        for quad in range(BLOCK // 4):
            quads = [weights.read_quad(builder, block, quad) for block in blocks]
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
    row_scales = [weights.read_row_scales(builder, address) for address in tiles.addresses]
    return [
        [builder.fmul(builder.load(total), scales) if scales else builder.load(total) for total in tile_totals]
        for tile_totals, scales in zip(totals, row_scales)
    ]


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


def _sums(builder: ir.IRBuilder, weights: WeightFormat, tiles: Tiles, inputs: list[ir.Value]) -> Sums:
    if isinstance(weights, IntegerFormat):
        return integer_sums(builder, ISA, weights, tiles, inputs)
    assert isinstance(weights, FloatFormat)
    return float_sums(builder, weights, tiles, inputs)


def _zeros(builder: ir.IRBuilder, tiles: Tiles, inputs: list[ir.Value]) -> Sums:
    return [[cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in inputs] for _ in tiles.addresses]


def _accumulate(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
    builder.store(lanewise(builder, "fmuladd", a, b, builder.load(total)), total)


def _store(
    builder: ir.IRBuilder, results: list[ir.Value], rows: list[ir.Value], offset: ir.Value, adding: ir.Value
) -> None:
    is_adding = builder.icmp_signed("!=", adding, I64(0))
    for result, row in zip(results, rows):
        before = builder.select(is_adding, read(builder, row, FLOATS, offset), constant(FLOATS, 0))
        write(builder, builder.fadd(before, result), row, offset)


def _block_address(builder: ir.IRBuilder, weights: WeightFormat, tile: ir.Value, block: ir.Value) -> ir.Value:
    offset = builder.add(builder.mul(block, I64(weights.tile_block_bytes)), I64(weights.tile_header_bytes))
    return builder.gep(tile, [offset])


def _least(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _divide_up(builder: ir.IRBuilder, count: ir.Value, size: ir.Value) -> ir.Value:
    return builder.udiv(builder.add(count, builder.sub(size, I64(1))), size)
