"""A matrix times tokens: the order in which its tiles and the tokens go through the loops of sums.py.

This is Python that emits LLVM IR, so a loop over tokens here is unrolled there. Decoding, batches and prefill add the
same numbers in the same order, and so give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from bypath.backends.cpu.kernels.isa import (
    FLOAT,
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    ISA,
    NON_TEMPORAL,
    TARGET,
    X86,
    constant,
    splat,
)
from bypath.backends.cpu.kernels.memory import read, write
from bypath.backends.cpu.kernels.sums import Sums, Tiles, add_block, float_sums, integer_sums, pair_sums, scaled
from bypath.backends.cpu.kernels.weights import FloatFormat, IntegerFormat, PairFormat, SpanFormat, WeightFormat
from bypath.backends.cpu.sizes import BLOCK, LANES, LINE, STREAMING_TOKENS

# The tiles and the tokens of one pass: as many as fit the registers. Two tiles share each load of an activation.
TILES, INTEGER_TOKENS, FLOAT_TOKENS = (2, 6, 8) if ISA.registers == 1 else (1, 4, 6)
IS_INTEL = isinstance(ISA, X86) and "+sse4a" not in TARGET[2]  # only AMD's CPUs have SSE4a
# How many places of a matrix a few tokens read at once. A Xeon is fastest with eight, each prefetched. On a Zen 3, four
# are faster than eight, or than one prefetched.
STREAMS = 8 if IS_INTEL else 4 if ISA.registers == 2 else 1
STREAM_PREFETCH_BYTES = 1024
CACHED_TOKENS = 192  # whose activations stay in the second cache while the tiles go by
PREFETCH_BYTES = 4096 if ISA.registers == 1 else 2048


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
    if isinstance(weights, FloatFormat | PairFormat):
        return _emit_passes(builder, weights, TILES, FLOAT_TOKENS, *arguments)
    assert isinstance(weights, IntegerFormat)
    if TILES == STREAMS == 1:
        return _emit_passes(builder, weights, 1, INTEGER_TOKENS, *arguments)
    with builder.if_else(builder.icmp_signed("<=", tokens, I64(STREAMING_TOKENS))) as (few, many):
        with few:
            if STREAMS == 1:
                # No GGUF model fits a CPU's cache, so its weights need not pass through the last level. Others may.
                level = NON_TEMPORAL if isinstance(weights, SpanFormat) else 1
                _emit_passes(builder, weights, 1, STREAMING_TOKENS, *arguments, level=level)
            else:
                for size in range(1, STREAMING_TOKENS + 1):
                    with builder.if_then(builder.icmp_signed("==", tokens, I64(size))):
                        _emit_streams(builder, weights, size, *arguments)
        with many:
            _emit_passes(builder, weights, TILES, INTEGER_TOKENS, *arguments)


def _emit_streams(builder: ir.IRBuilder, weights: IntegerFormat, tokens: int, *arguments: ir.Value) -> None:
    """The tiles are cut into runs, which take turns block by block. The CPU then fetches ahead in all of them."""
    start, tile_bytes, columns, count, *rest, _, adding = arguments
    inputs, outputs = (Rows(*each).addresses(builder, I64(0), tokens) for each in (rest[:3], rest[3:]))
    length, memory = _divide_up(builder, count, I64(STREAMS)), cgutils.alloca_once(builder, FLOATS, STREAMS * tokens)

    @contextmanager
    def each_run(first: ir.Value) -> Iterator[tuple[ir.Value, ir.Value, list[ir.Value]]]:
        """The number and the address of the run's present tile, and the addresses of its totals."""
        with cgutils.for_range_slice(builder, first, count, length) as (number, run):
            totals = builder.gep(memory, [builder.mul(run, I64(tokens))])
            tile = builder.gep(start, [builder.mul(number, tile_bytes)])
            yield number, tile, [builder.gep(totals, [I64(token)]) for token in range(tokens)]

    with cgutils.for_range(builder, length) as turn:
        with each_run(turn.index) as (_, _, totals):
            for total in totals:
                builder.store(constant(FLOATS, 0), total)
        blocks = cgutils.for_range(builder, builder.udiv(columns, I64(BLOCK)))
        with blocks as block, each_run(turn.index) as (_, tile, totals):
            if IS_INTEL:
                stream = Tiles([tile], columns, I64(STREAM_PREFETCH_BYTES), I64(LINE))
                stream.prefetch(builder, block.index, weights.tile_block_bytes)
            add_block(builder, ISA, weights, [tile], inputs, block.index, [totals])
        with each_run(turn.index) as (number, tile, totals):
            results = scaled(builder, weights, tile, totals)
            _store(builder, results, outputs, builder.mul(number, I64(4 * LANES)), adding)


def _emit_passes(
    builder: ir.IRBuilder, weights: WeightFormat, width: int, most: int, *arguments: ir.Value, level: int = 1
) -> None:
    """Each pass multiplies `width` tiles by a group of up to `most` tokens."""
    start, tile_bytes, columns, count, *rest, tokens, adding = arguments
    inputs, outputs = Rows(*rest[:3]), Rows(*rest[3:])
    with cgutils.for_range_slice(builder, I64(0), tokens, I64(CACHED_TOKENS)) as (batch, _):
        batch_tokens = _least(builder, builder.sub(tokens, batch), I64(CACHED_TOKENS))
        groups = _divide_up(builder, batch_tokens, I64(most))
        group_tokens = _divide_up(builder, batch_tokens, groups)
        # With several groups, each fetches its part of the next tiles, so that memory is never idle.
        pace, part = _divide_up(builder, I64(LINE), groups), builder.udiv(tile_bytes, groups)
        # One group alone reads as a stream, unless its tiles are so short that it would fetch those of its own pass.
        is_long = builder.icmp_signed(">", tile_bytes, I64(2 * PREFETCH_BYTES * (width - 1)))
        is_stream = builder.and_(builder.icmp_signed("==", groups, I64(1)), is_long)
        distance = builder.select(is_stream, I64(PREFETCH_BYTES), builder.mul(tile_bytes, I64(width)))
        tile_loop = cgutils.for_range_slice(builder, I64(0), count, I64(width))
        with tile_loop as (first_tile, _), cgutils.for_range(builder, groups) as group:
            numbers = [builder.add(first_tile, I64(at)) for at in range(width)]
            # A pass that is a tile short computes the last one again, and does not store it.
            offsets = [builder.mul(_least(builder, each, builder.sub(count, I64(1))), tile_bytes) for each in numbers]
            ahead = builder.add(distance, builder.mul(group.index, part))
            tiles = Tiles([builder.gep(start, [offset]) for offset in offsets], columns, ahead, pace, level)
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
        block = weights.block_address(builder, tile, loop.index)
        scales, offsets = [weights.read_block_scales(builder, block), weights.read_row_scales(builder, tile)], []
        for quad in range(BLOCK // 4):
            if isinstance(weights, SpanFormat):
                scales[0], *offsets = weights.read_scales(builder, tile, loop.index, 4 * quad * weights.parts // BLOCK)
            word = builder.extract_element(builder.bitcast(weights.read_quad(builder, ISA, block, quad), INTS), lane)
            stored = builder.zext(builder.bitcast(word, ir.VectorType(I8, 4)), four_ints)
            values = builder.sitofp(builder.sub(stored, constant(four_ints, weights.zero_point)), four_floats)
            for scale in filter(None, scales):
                values = builder.fmul(values, splat(builder, builder.extract_element(scale, lane), 4))
            for offset in offsets:
                values = builder.fadd(values, splat(builder, builder.extract_element(offset, lane), 4))
            write(builder, values, target, builder.add(builder.mul(loop.index, I64(4 * BLOCK)), I64(16 * quad)))


def _sums(builder: ir.IRBuilder, weights: WeightFormat, tiles: Tiles, inputs: list[ir.Value]) -> Sums:
    if isinstance(weights, IntegerFormat):
        return integer_sums(builder, ISA, weights, tiles, inputs)
    if isinstance(weights, PairFormat):
        return pair_sums(builder, ISA, weights, tiles, inputs)
    assert isinstance(weights, FloatFormat)
    return float_sums(builder, weights, tiles, inputs)


def _store(
    builder: ir.IRBuilder, results: list[ir.Value], rows: list[ir.Value], offset: ir.Value, adding: ir.Value
) -> None:
    is_adding = builder.icmp_signed("!=", adding, I64(0))
    for result, row in zip(results, rows):
        before = builder.select(is_adding, read(builder, row, FLOATS, offset), constant(FLOATS, 0))
        write(builder, builder.fadd(before, result), row, offset)


def _least(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _divide_up(builder: ir.IRBuilder, count: ir.Value, size: ir.Value) -> ir.Value:
    return builder.udiv(builder.add(count, builder.sub(size, I64(1))), size)
