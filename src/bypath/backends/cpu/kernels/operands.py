"""Activations, a block at a time, in the form that a matrix of some format multiplies."""

from functools import partial

from llvmlite import ir
from numba import boolean, int64, none

from bypath.backends.cpu.kernels.isa import FLOAT, FLOATS, I8, I32, INTS, ISA, constant, lanewise, larger, pick, splat
from bypath.backends.cpu.kernels.memory import Address, BytePointer, as_floats, kernel, primitive, write
from bypath.backends.cpu.kernels.vectors import ROUNDER, Lanes, Vector, fold, hadamard, store
from bypath.backends.cpu.sizes import (
    BLOCK,
    HALF_BLOCK_LENGTH,
    LANES,
    SIX_BIT_HALF_BLOCK_LENGTH,
    SPAN_OPERAND_BLOCK_BYTES,
)


@kernel
def store_operand(weights: Address, row: Address, block: int, low: Lanes, high: Lanes) -> None:
    if weights.rotated:
        low, high = hadamard(low, high)
    size = weights.operand_block_bytes
    if size == 4 * BLOCK:
        store(as_floats(row) + block * BLOCK, low)
        store(as_floats(row) + block * BLOCK + LANES, high)
    else:
        has_plain_sums = size == SPAN_OPERAND_BLOCK_BYTES
        _quantise(row + block * size, low, high, weights.zero_point, weights.wide_sums != 0, has_plain_sums)


@primitive(none, BytePointer, Vector, Vector, int64, boolean, boolean)
def _quantise(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
    """A half block is the columns that meet in one 16-bit sum: the first two of every four, or the last two."""
    target, low, high, zero_point, wide_sums, has_plain_sums = arguments
    is_int8 = builder.icmp_signed("==", zero_point, zero_point.type(128))
    is_long = builder.and_(builder.icmp_signed(">", zero_point, zero_point.type(16)), builder.not_(wide_sums))
    size, top = partial(lanewise, builder, "fabs"), partial(larger, builder)

    def neighbours(vector: ir.Value, distance: int) -> ir.Value:
        return pick(builder, vector, [lane ^ distance for lane in range(vector.type.count)])

    # Two more limits keep AVX2 exact. With 8-bit weights no pair's sum may saturate, and with more than 5 bits no
    # half block's may overflow.
    pairs = top(*(size(builder.fadd(vector, neighbours(vector, 1))) for vector in (low, high)))
    peaks = fold(builder, top, top(top(size(low), size(high)), builder.select(is_int8, pairs, constant(FLOATS, 0))), 4)
    squares = fold(builder, builder.fadd, builder.fadd(builder.fmul(low, low), builder.fmul(high, high)), 4)
    lengths = lanewise(builder, "sqrt", builder.fadd(squares, neighbours(squares, 1)))
    longest = builder.select(is_int8, FLOAT(127 / HALF_BLOCK_LENGTH), FLOAT(127 / SIX_BIT_HALF_BLOCK_LENGTH))
    lengths = builder.fmul(lengths, splat(builder, builder.select(is_long, longest, FLOAT(0)), 4))
    peak = top(builder.extract_element(fold(builder, top, top(peaks, lengths)), I32(0)), FLOAT(1e-15))
    # A maximum can drop a NaN, such as a damaged weight gives. This takes it on to the logits, where it is an error.
    peak = builder.fadd(
        peak, builder.fmul(builder.extract_element(fold(builder, builder.fadd, squares), I32(0)), FLOAT(0))
    )
    inverse = splat(builder, builder.fdiv(FLOAT(126.999), peak))

    rounded = []
    for vector in (low, high):
        shifted = builder.bitcast(lanewise(builder, "fmuladd", vector, inverse, constant(FLOATS, ROUNDER)), INTS)
        rounded.append(builder.sub(shifted, builder.bitcast(constant(FLOATS, ROUNDER), INTS)))
    write(builder, builder.trunc(pick(builder, rounded[0], range(BLOCK), rounded[1]), ir.VectorType(I8, BLOCK)), target)
    write(builder, scale := builder.fmul(peak, FLOAT(1 / 126.999)), target, BLOCK)

    with builder.if_else(has_plain_sums) as (plain, corrected):
        with plain:
            totals = [builder.extract_element(fold(builder, builder.add, vector), I32(0)) for vector in rounded]
            for at, each in enumerate(totals):
                write(builder, builder.neg(each), target, BLOCK + 4 + 4 * at)
            write(builder, builder.fmul(builder.sitofp(builder.add(*totals), FLOAT), scale), target, BLOCK + 12)
        with corrected:
            sums = fold(builder, builder.add, builder.add(*rounded), 4)
            halves = pick(builder, builder.add(sums, neighbours(sums, 1)), [0, 2])
            cancelling = builder.mul(halves, splat(builder, builder.neg(builder.trunc(zero_point, I32)), 2))
            corrections = (isa.correction(builder, cancelling) for isa in (ISA.with_wide_sums(), ISA))
            write(builder, builder.select(wide_sums, *corrections), target, BLOCK + 4)
