"""The search for each block's scale, which is nearly all the time that packing a narrow format takes."""

import math

from llvmlite import ir
from numba import float32

from bypath.backends.cpu.kernels.isa import FLOATS, constant, lanewise
from bypath.backends.cpu.kernels.memory import Address, as_floats, bytes_at, kernel, primitive
from bypath.backends.cpu.kernels.vectors import ROUNDER, Lanes, Vector, filled, load, maximum, store
from bypath.backends.cpu.sizes import BLOCK, LANES
from bypath.spec import UNEVEN_LEVELS

PARTS = 8  # a block's sums go through this many partial ones


@primitive(Vector, Vector, Vector, Vector, Vector)
def _if_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


_absolute = primitive(Vector, Vector)(lambda builder, vector: lanewise(builder, "fabs", vector))


@primitive(Vector, Vector)
def _rounded(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.fsub(builder.fadd(vector, constant(FLOATS, ROUNDER)), constant(FLOATS, ROUNDER))


@kernel
def _nearest(values: Lanes, table: Address, entries: int, zero_point: int) -> Lanes:
    if not entries:
        level, highest = maximum(_rounded(values), filled(-zero_point)), filled(zero_point - 1)
        return _if_greater(level, highest, highest, level)
    level = filled(table[0])
    for at in range(1, len(UNEVEN_LEVELS)):
        level = _if_greater(values, filled((table[at - 1] + table[at]) * float32(0.5)), filled(table[at]), level)
    return level


def search_scales(
    weights_at: int,
    importance_at: int,
    scales_at: int,
    blocks: int,
    trials_at: int,
    trials: int,
    table_at: int,
    entries: int,
    zero_point: int,
) -> None:
    """Weights and their importance are [blocks, BLOCK, LANES]. Write a scale for each block and lane.

    Each trial maps the block's largest weight to that level, rounds the block, and fits a scale to the levels. The
    trial with the least weighted error wins. With no entries in the table, the levels are evenly spaced.
    """
    zero, table = filled(0), as_floats(bytes_at(table_at))
    for block in range(blocks):
        weights = as_floats(bytes_at(weights_at)) + block * BLOCK * LANES
        importance = as_floats(bytes_at(importance_at)) + block * BLOCK * LANES
        extreme = best = best_fit = zero
        for column in range(BLOCK):
            weight = load(weights + column * LANES)
            extreme = _if_greater(_absolute(weight), _absolute(extreme), weight, extreme)
        for trial in range(trials):
            inverse = filled(1) / (extreme / as_floats(bytes_at(trials_at))[trial])
            inverse = _if_greater(filled(math.inf), _absolute(inverse), inverse, zero)
            overlap = length = zero
            for part in range(PARTS):
                part_overlap = part_length = zero
                for at in range(part * LANES, BLOCK * LANES, PARTS * LANES):
                    level = _nearest(load(weights + at) * inverse, table, entries, zero_point)
                    weighted = level * load(importance + at)
                    part_overlap, part_length = (
                        part_overlap + weighted * load(weights + at),
                        part_length + weighted * level,
                    )
                overlap, length = overlap + part_overlap, length + part_length
            scale = overlap / maximum(length, filled(1e-30))
            fit = overlap * scale  # the squared length that these levels explain
            best, best_fit = _if_greater(fit, best_fit, scale, best), maximum(fit, best_fit)
        store(as_floats(bytes_at(scales_at)) + block * LANES, best)
