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

INTEGER_TOKENS = 8 if ISA.registers == 1 else 4  # as many as fit the registers
FLOAT_TOKENS = 6
CACHED_TOKENS = 192  # whose activations stay in the second cache while the tiles go by
PREFETCH_BYTES = 2048


class Float16(FloatFormat):
    """The KV cache beside quantised weights. It is not a choice for weights."""

    name = "f16"
    tile_block_bytes = 2 * LANES * BLOCK

    def read_column(self, builder: ir.IRBuilder, tile: ir.Value, column: ir.Value) -> ir.Value:
        return ISA.widen(builder, read(builder, tile, HALVES, builder.mul(column, I64(2 * LANES))))


class Tile(NamedTuple):
    weights: ir.Value
    columns: ir.Value
    ahead: ir.Value  # what to prefetch meanwhile
    pace: ir.Value  # how far `ahead` moves for each 64 bytes of weights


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
    start, tile_bytes, columns, tiles, *rest, tokens, adding = arguments
    inputs, outputs = Rows(*rest[:3]), Rows(*rest[3:])
    most = INTEGER_TOKENS if isinstance(weights, IntegerFormat) else FLOAT_TOKENS
    with cgutils.for_range_slice(builder, I64(0), tokens, I64(CACHED_TOKENS)) as (batch, _):
        batch_tokens = _least(builder, builder.sub(tokens, batch), I64(CACHED_TOKENS))
        groups = _divide_up(builder, batch_tokens, I64(most))
        # With several groups of tokens, each fetches its part of the next tile, so that memory is never idle.
        pace, part = _divide_up(builder, I64(LINE), groups), builder.udiv(tile_bytes, groups)
        distance = builder.select(builder.icmp_signed("==", groups, I64(1)), I64(PREFETCH_BYTES), tile_bytes)
        with cgutils.for_range(builder, tiles) as tile_loop, cgutils.for_range(builder, groups) as group_loop:
            address = builder.gep(start, [builder.mul(tile_loop.index, tile_bytes)])
            ahead = builder.gep(address, [builder.add(distance, builder.mul(group_loop.index, part))])
            tile, done = Tile(address, columns, ahead, pace), builder.mul(group_loop.index, I64(most))
            landing = outputs._replace(base=builder.gep(outputs.base, [builder.mul(tile_loop.index, I64(4 * LANES))]))
            first, left = builder.add(batch, done), _least(builder, builder.sub(batch_tokens, done), I64(most))
            for count in range(1, most + 1):
                with builder.if_then(builder.icmp_signed("==", left, I64(count))):
                    results = _sums(builder, weights, tile, inputs.addresses(builder, first, count))
                    _store(builder, results, landing.addresses(builder, first, count), adding)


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
    builder: ir.IRBuilder, isa: Plain, weights: IntegerFormat, tile: Tile, inputs: list[ir.Value]
) -> list[ir.Value]:
    totals = [cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in inputs]
    with cgutils.for_range(builder, builder.udiv(tile.columns, I64(BLOCK))) as loop:
        block = _block_address(builder, weights, tile.weights, loop.index)
        operands = [builder.gep(row, [builder.mul(loop.index, I64(OPERAND_BLOCK_BYTES))]) for row in inputs]
        travelled = builder.lshr(builder.mul(builder.mul(loop.index, tile.pace), I64(weights.tile_block_bytes)), I64(6))
        for line in range(-(-weights.tile_block_bytes // LINE)):
            prefetch(builder, tile.ahead, builder.add(travelled, builder.mul(tile.pace, I64(line))))

        sums = [isa.start(builder, read(builder, operand, I32, BLOCK + 4)) for operand in operands]
        for quad in range(BLOCK // 4):
            columns = weights.read_quad(builder, block, quad)
            for token, operand in enumerate(operands):
                four = builder.bitcast(splat(builder, read(builder, operand, I32, 4 * quad)), BYTES)
                sums[token] = isa.add(builder, sums[token], columns, four, weights.zero_point)

        scales = weights.read_block_scales(builder, block)
        for total, operand, block_sums in zip(totals, operands, sums):
            scale = splat(builder, read(builder, operand, FLOAT, BLOCK))
            scale = builder.fmul(scale, scales) if scales else scale
            products = builder.sitofp(isa.finish(builder, block_sums), FLOATS)
            builder.store(lanewise(builder, "fmuladd", products, scale, builder.load(total)), total)
    results, scales = [builder.load(total) for total in totals], weights.read_row_scales(builder, tile.weights)
    return [builder.fmul(result, scales) for result in results] if scales else results


def float_sums(builder: ir.IRBuilder, weights: FloatFormat, tile: Tile, inputs: list[ir.Value]) -> list[ir.Value]:
    """Two columns a turn, so `columns` must be even."""
    totals = [cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in inputs]
    lines = 2 * weights.tile_block_bytes // BLOCK // LINE  # in two columns
    with cgutils.for_range_slice(builder, I64(0), tile.columns, I64(2)) as (first, turn):
        for line in range(lines):
            prefetch(builder, tile.ahead, builder.mul(builder.add(builder.mul(turn, I64(lines)), I64(line)), tile.pace))
        for column in (first, builder.add(first, I64(1))):
            values = weights.read_column(builder, tile.weights, column)
            for total, row in zip(totals, inputs):
                value = splat(builder, read(builder, row, FLOAT, builder.mul(column, I64(4))))
                builder.store(lanewise(builder, "fmuladd", values, value, builder.load(total)), total)
    return [builder.load(total) for total in totals]


def _sums(builder: ir.IRBuilder, weights: WeightFormat, tile: Tile, inputs: list[ir.Value]) -> list[ir.Value]:
    if isinstance(weights, IntegerFormat):
        return integer_sums(builder, ISA, weights, tile, inputs)
    assert isinstance(weights, FloatFormat)
    return float_sums(builder, weights, tile, inputs)


def _store(builder: ir.IRBuilder, results: list[ir.Value], outputs: list[ir.Value], adding: ir.Value) -> None:
    is_adding = builder.icmp_signed("!=", adding, I64(0))
    for result, output in zip(results, outputs):
        before = builder.select(is_adding, read(builder, output, FLOATS), constant(FLOATS, 0))
        write(builder, builder.fadd(before, result), output)


def _block_address(builder: ir.IRBuilder, weights: WeightFormat, tile: ir.Value, block: ir.Value) -> ir.Value:
    offset = builder.add(builder.mul(block, I64(weights.tile_block_bytes)), I64(weights.tile_header_bytes))
    return builder.gep(tile, [offset])


def _least(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _divide_up(builder: ir.IRBuilder, count: ir.Value, size: ir.Value) -> ir.Value:
    return builder.udiv(builder.add(count, builder.sub(size, I64(1))), size)
