"""The innermost loops: one tile of weights times a few tokens, with every sum in a register.

They are written as Python that emits LLVM IR, so a loop over tokens here is unrolled there. Decoding, batches and
prefill use the same loop with another number of tokens, and so give the same bits.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import boolean, int64, none, types
from numba.core import cgutils

from bypath.engine import formats
from bypath.engine.formats import BLOCK, F16, F32, INT4, INT8, LANES
from bypath.engine.kernels.isa import (
    BYTES,
    FLOAT,
    FLOATS,
    I16,
    I32,
    I64,
    ISA,
    SHORTS,
    Plain,
    call,
    constant,
    lanewise,
    splat,
)
from bypath.engine.kernels.memory import BytePointer, IntPointer, primitive, read, write

INTEGER_TOKENS = 8 if ISA.registers == 1 else 4  # as many as fit the registers
FLOAT_TOKENS = 6
LINE = 64
HALVES = ir.VectorType(I16, LANES)

# Token i's row is at base + stride * index[i]; the stride is in bytes.
Rows = types.Tuple([BytePointer, int64, IntPointer])


class Tile(NamedTuple):
    weights: ir.Value
    columns: ir.Value
    ahead: ir.Value  # what to prefetch meanwhile
    pace: ir.Value  # how far `ahead` moves for each 64 bytes of weights


def integer_sums(builder: ir.IRBuilder, isa: Plain, kind: int, tile: Tile, inputs: list[ir.Value]) -> list[ir.Value]:
    totals = [cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in inputs]
    header, block_bytes = formats.HEADER_BYTES[kind], formats.BLOCK_BYTES[kind]
    offset, lines = formats.INT8_OFFSET if kind == INT8 else formats.INT4_OFFSET, -(-block_bytes // LINE)
    with cgutils.for_range(builder, builder.udiv(tile.columns, I64(BLOCK))) as loop:
        weights = builder.gep(tile.weights, [builder.add(builder.mul(loop.index, I64(block_bytes)), I64(header))])
        blocks = [builder.gep(row, [builder.mul(loop.index, I64(formats.OPERAND_BLOCK_BYTES))]) for row in inputs]
        travelled = builder.lshr(builder.mul(builder.mul(loop.index, tile.pace), I64(block_bytes)), I64(6))
        for line in range(lines):
            prefetch(builder, tile.ahead, builder.add(travelled, builder.mul(tile.pace, I64(line))))

        sums = [isa.start(builder, read(builder, block, I32, BLOCK + 4)) for block in blocks]
        for quad in range(BLOCK // 4):
            columns = read(builder, weights, BYTES, LINE * quad) if kind == INT8 else _nibbles(builder, weights, quad)
            for token, block in enumerate(blocks):
                four = builder.bitcast(splat(builder, read(builder, block, I32, 4 * quad)), BYTES)
                sums[token] = isa.add(builder, sums[token], columns, four, offset)

        scales = isa.widen(builder, read(builder, weights, HALVES, LANES * BLOCK // 2)) if kind == INT4 else None
        for total, block, block_sums in zip(totals, blocks, sums):
            scale = splat(builder, read(builder, block, FLOAT, BLOCK))
            scale = builder.fmul(scale, scales) if scales else scale
            products = builder.sitofp(isa.finish(builder, block_sums), FLOATS)
            builder.store(lanewise(builder, "fmuladd", products, scale, builder.load(total)), total)
    results = [builder.load(total) for total in totals]
    return (
        [builder.fmul(result, read(builder, tile.weights, FLOATS)) for result in results] if kind == INT8 else results
    )


def float_sums(builder: ir.IRBuilder, isa: Plain, kind: int, tile: Tile, inputs: list[ir.Value]) -> list[ir.Value]:
    """Two columns a turn, so `columns` must be even."""
    totals = [cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in inputs]
    with cgutils.for_range_slice(builder, I64(0), tile.columns, I64(2)) as (first, _):
        for column in (first, builder.add(first, I64(1))):
            if kind == F32:
                weights = read(builder, tile.weights, FLOATS, builder.mul(column, I64(4 * LANES)))
                prefetch(builder, tile.ahead, builder.mul(column, tile.pace))
            else:
                weights = isa.widen(builder, read(builder, tile.weights, HALVES, builder.mul(column, I64(2 * LANES))))
            for total, row in zip(totals, inputs):
                value = splat(builder, read(builder, row, FLOAT, builder.mul(column, I64(4))))
                builder.store(lanewise(builder, "fmuladd", weights, value, builder.load(total)), total)
        if kind == F16:
            prefetch(builder, tile.ahead, builder.mul(builder.lshr(first, I64(1)), tile.pace))
    return [builder.load(total) for total in totals]


def _nibbles(builder: ir.IRBuilder, weights: ir.Value, quad: int) -> ir.Value:
    packed = read(builder, weights, SHORTS, LINE * (quad // 2))
    packed = builder.lshr(packed, constant(SHORTS, 4)) if quad % 2 else packed
    return builder.bitcast(builder.and_(packed, constant(SHORTS, 0x0F0F)), BYTES)


def prefetch(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value, level: int = 1) -> None:
    # Any address will do: a prefetch neither faults nor makes a page resident.
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(address, [offset]), I32(0), I32(4 - level), I32(1))


def _addresses(builder: ir.IRBuilder, rows: ir.Value, count: int) -> list[ir.Value]:
    base, stride, index = cgutils.unpack_tuple(builder, rows)
    return [builder.gep(base, [builder.mul(stride, read(builder, index, I64, 8 * token))]) for token in range(count)]


def _tile_product(kind: int, emit_sums: Callable[..., list[ir.Value]], most: int) -> Callable[..., None]:
    @primitive(none, types.Tuple([BytePointer, int64, BytePointer, int64]), Rows, Rows, int64, boolean)
    def tile_product(
        builder: ir.IRBuilder, tile: ir.Value, inputs: ir.Value, outputs: ir.Value, tokens: ir.Value, adding: ir.Value
    ) -> None:
        parts = Tile(*cgutils.unpack_tuple(builder, tile))
        for count in range(1, most + 1):
            with builder.if_then(builder.icmp_signed("==", tokens, I64(count))):
                results = emit_sums(builder, ISA, kind, parts, _addresses(builder, inputs, count))
                for result, output in zip(results, _addresses(builder, outputs, count)):
                    before = builder.select(adding, read(builder, output, FLOATS), constant(FLOATS, 0))
                    write(builder, builder.fadd(before, result), output)

    return tile_product


int8_tile = _tile_product(INT8, integer_sums, INTEGER_TOKENS)
int4_tile = _tile_product(INT4, integer_sums, INTEGER_TOKENS)
f32_tile = _tile_product(F32, float_sums, FLOAT_TOKENS)
f16_tile = _tile_product(F16, float_sums, FLOAT_TOKENS)
