"""The KV cache, whose keys and values are tiles, so that both halves of attention are the ordinary matrix product.

A head's cache is a run of chunks, each for CHUNK slots: the keys with slots for rows, and then the values with slots
for columns. Beside quantised weights a number is a 16-bit integer, since CPUs multiply twice as many of those as of
floats. The chunk then ends with a float32 scale for each key, and one for each value.
"""

import math

from llvmlite import ir
from numba import float32, int16, int32, none

from bypath.backends.cpu.kernels.isa import FLOATS, HALVES, INTS, SHORTS, constant, lanewise
from bypath.backends.cpu.kernels.memory import (
    Address,
    BytePointer,
    FloatPointer,
    Pointer,
    as_bytes,
    as_floats,
    kernel,
    primitive,
    read,
    write,
)
from bypath.backends.cpu.kernels.residual import dot
from bypath.backends.cpu.kernels.vectors import ROUNDER, Vector, filled, load
from bypath.backends.cpu.kernels.weights import PairFormat
from bypath.backends.cpu.sizes import BLOCK, LANES

CHUNK = 256
# Rows are scaled to this length, and a chunk's weights to this sum. So no sum of their products can pass 2 ** 31.
FULL_SCALE = 32000


class Int16(PairFormat):
    """A line holds two columns of the 16 rows."""

    name = "int16"
    tile_block_bytes = 2 * LANES * BLOCK

    def read_pair(self, builder: ir.IRBuilder, tile: ir.Value, offset: ir.Value) -> ir.Value:
        return read(builder, tile, SHORTS, offset)


_as_shorts, _as_pairs = (primitive(Pointer(kind), BytePointer)(lambda builder, at: at) for kind in (int16, int32))


@primitive(none, FloatPointer, Vector, Vector)
def _store_rounded(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value, factor: ir.Value) -> None:
    shifted = lanewise(builder, "fmuladd", vector, factor, constant(FLOATS, ROUNDER))
    write(builder, builder.trunc(builder.bitcast(shifted, INTS), HALVES), address)


@kernel
def to_integers(x: Address, size: int, full: float) -> float:
    """Overwrite the start of a row of floats with them as int16, in which `full` is FULL_SCALE. Return the scale."""
    scale = full * float32(1 / FULL_SCALE) + float32(1e-30)
    factor = filled(float32(1) / scale)
    for at in range(0, size, LANES):
        _store_rounded(x + at // 2, load(x + at), factor)
    return scale


@kernel
def row_to_integers(x: Address, size: int) -> float:
    return to_integers(x, size, math.sqrt(dot(x, x, size)))


@kernel
def store_slot(chunk: Address, slot: int, key: Address, value: Address, dim: int, is_integer: bool) -> None:
    """`slot` counts within the chunk. The two rows may be overwritten."""
    tile, lane = slot // LANES, slot % LANES
    if not is_integer:
        for at in range(dim):
            as_floats(chunk)[(tile * dim + at) * LANES + lane] = key[at]
            as_floats(chunk)[CHUNK * dim + (at // LANES * CHUNK + slot) * LANES + at % LANES] = value[at]
        return
    scales = as_floats(chunk + 4 * CHUNK * dim)
    scales[slot] = row_to_integers(key, dim)
    # A softmax can drop a key that is not a number, so the value carries that on.
    scales[CHUNK + slot] = row_to_integers(value, dim) + scales[slot] * float32(0)
    for pair in range(dim // 2):
        _as_pairs(chunk)[(tile * (dim // 2) + pair) * LANES + lane] = _as_pairs(as_bytes(key))[pair]
    values = _as_shorts(chunk) + (CHUNK * dim + slot // 2 * 2 * LANES + slot % 2)
    for first in range(0, dim, LANES):
        for at in range(LANES):
            values[first * CHUNK + 2 * at] = _as_shorts(as_bytes(value))[first + at]
