"""Weights stored a row at a time, against float activations: what a plan reads in place, a neuron here and there."""

from llvmlite import ir
from numba import float32, none, types

from bypath.engine.formats import BLOCK, INT4, INT4_OFFSET, INT8, LANES, ROW_BLOCK_BYTES, ROW_HEADER_BYTES
from bypath.engine.kernels.isa import FLOAT, FLOATS, I8, I64, INTS, constant, lanewise, splat
from bypath.engine.kernels.memory import Address, BytePointer, as_floats, kernel, primitive, read
from bypath.engine.kernels.tiles import prefetch
from bypath.engine.kernels.vectors import Lanes, Vector, filled, load, store, total

SIXTEEN_BYTES = ir.VectorType(I8, LANES)
INT4_BLOCK_BYTES = ROW_BLOCK_BYTES[INT4]


@primitive(Vector, Vector, Vector, Vector)
def _multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return lanewise(builder, "fmuladd", a, b, c)


@primitive(none, BytePointer)
def _fetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    # Only into the second cache, which can wait for many more scattered lines at once than the first.
    prefetch(builder, address, I64(0), level=2)


@primitive(Vector, BytePointer)
def _load_int8(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.sitofp(builder.sext(read(builder, address, SIXTEEN_BYTES), INTS), FLOATS)


@primitive(types.UniTuple(Vector, 2), BytePointer)
def _load_int4(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    packed = builder.zext(read(builder, address, SIXTEEN_BYTES), INTS)
    scale = read(builder, address, FLOAT, LANES)
    zero = splat(builder, builder.fmul(scale, FLOAT(-INT4_OFFSET)))
    pair = ir.ArrayType(FLOATS, 2)(ir.Undefined)
    for half, levels in enumerate((builder.and_(packed, constant(INTS, 15)), builder.lshr(packed, constant(INTS, 4)))):
        weights = lanewise(builder, "fmuladd", builder.sitofp(levels, FLOATS), splat(builder, scale), zero)
        pair = builder.insert_value(pair, weights, half)
    return pair


@kernel
def _block(kind: int, row: Address, block: int) -> tuple[Lanes, Lanes]:
    """A block's weights, still without the row's scale."""
    weights = row + ROW_HEADER_BYTES
    if kind == INT8:
        return _load_int8(weights + block * BLOCK), _load_int8(weights + (block * BLOCK + LANES))
    if kind == INT4:
        return _load_int4(weights + block * INT4_BLOCK_BYTES)
    return load(as_floats(weights) + block * BLOCK), load(as_floats(weights) + (block * BLOCK + LANES))


@kernel
def row_dot(rows: Address, row: Address, x: Address, ahead: Address) -> float:
    """`ahead` is a row to fetch meanwhile."""
    kind, pace, first, second = rows.kind, rows.block_bytes, filled(0), filled(0)
    for block in range(rows.blocks):
        _fetch(ahead + block * pace)
        low, high = _block(kind, row, block)
        first = _multiply_add(low, load(x + block * BLOCK), first)
        second = _multiply_add(high, load(x + (block * BLOCK + LANES)), second)
    return total(first + second) * as_floats(row)[0]


@kernel
def add_row(rows: Address, row: Address, factor: float, target: Address, ahead: Address) -> None:
    kind, pace, scale = rows.kind, rows.block_bytes, filled(float32(factor) * as_floats(row)[0])
    for block in range(rows.blocks):
        _fetch(ahead + block * pace)
        low, high = _block(kind, row, block)
        at = target + block * BLOCK
        store(at, _multiply_add(low, scale, load(at)))
        store(at + LANES, _multiply_add(high, scale, load(at + LANES)))


@kernel
def add_low_rank(rows: Address, first: int, last: int, x: Address, sign: float, target: Address) -> None:
    """Ranks `first` to `last` of a linear map, each a row that reads and a row that writes."""
    size = rows.row_bytes
    for rank in range(first, last):
        row = rows.weights + 2 * rank * size
        add_row(rows, row + size, sign * row_dot(rows, row, x, row + 2 * size), target, row + 3 * size)
