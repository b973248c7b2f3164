"""Weights stored a row at a time, against float activations: the low-rank map of a bypass."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from bypath.backends.cpu.kernels.isa import FLOAT, FLOATS, I32, I64, constant, lanewise, prefetch, splat
from bypath.backends.cpu.kernels.memory import read, write
from bypath.backends.cpu.kernels.vectors import fold
from bypath.backends.cpu.kernels.weights import ROW_HEADER_BYTES, WeightFormat
from bypath.backends.cpu.sizes import BLOCK, LANES


def emit_row_dot(builder: ir.IRBuilder, weights: WeightFormat, *arguments: ir.Value) -> ir.Value:
    row, blocks, ahead, x = arguments
    totals = [cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in range(2)]
    with _each_block(builder, weights, row, blocks, ahead) as halves:
        for total, (values, offset) in zip(totals, halves):
            inputs = read(builder, x, FLOATS, offset)
            builder.store(lanewise(builder, "fmuladd", values, inputs, builder.load(total)), total)
    summed = fold(builder, builder.fadd, builder.fadd(*map(builder.load, totals)))
    return builder.fmul(builder.extract_element(summed, I32(0)), read(builder, row, FLOAT))


def emit_add_row(builder: ir.IRBuilder, weights: WeightFormat, *arguments: ir.Value) -> None:
    row, blocks, ahead, target, factor = arguments
    scale = splat(builder, builder.fmul(factor, read(builder, row, FLOAT)))
    with _each_block(builder, weights, row, blocks, ahead) as halves:
        for values, offset in halves:
            before = read(builder, target, FLOATS, offset)
            write(builder, lanewise(builder, "fmuladd", values, scale, before), target, offset)


@contextmanager
def _each_block(
    builder: ir.IRBuilder, weights: WeightFormat, row: ir.Value, blocks: ir.Value, ahead: ir.Value
) -> Iterator[list[tuple[ir.Value, ir.Value]]]:
    """Loop over a row, and fetch the row at `ahead` meanwhile. Give each half block's weights and offset in floats."""
    with cgutils.for_range(builder, blocks) as loop:
        start = builder.mul(loop.index, I64(weights.row_block_bytes))
        # Only into the second cache, which can wait for many more scattered lines at once than the first.
        prefetch(builder, ahead, start, level=2)
        halves = weights.read_row_block(builder, builder.gep(row, [builder.add(start, I64(ROW_HEADER_BYTES))]))
        offset = builder.mul(loop.index, I64(4 * BLOCK))
        yield [(values, builder.add(offset, I64(4 * LANES * half))) for half, values in enumerate(halves)]
