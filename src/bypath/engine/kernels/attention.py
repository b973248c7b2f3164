"""Rotation, the key/value cache, and attention.

Keys and values are stored as tiles, so both halves of attention are the ordinary matrix product: keys with slots for
rows, and values with slots for columns.
"""

import math

from numba import float32

from bypath.engine.formats import BLOCK, F32, LANES
from bypath.engine.kernels.matmul import multiply
from bypath.engine.kernels.memory import Address, as_bytes, as_floats, kernel
from bypath.engine.kernels.operands import store_operand
from bypath.engine.kernels.residual import add_to, inverse_rms
from bypath.engine.kernels.structs import SPAN
from bypath.engine.kernels.vectors import (
    exp,
    filled,
    first_lanes,
    largest,
    load,
    maximum,
    scatter_float16,
    store,
    total,
)


@kernel
def _head_cache(step: Address, sequence: Address, head: int) -> tuple[Address, Address, int]:
    """Where a head's keys and values start, and the bytes of one number."""
    size = 4 if step.cache_kind == F32 else 2
    room = sequence.capacity * step.head_dim * size
    keys = sequence.cache + 2 * room * (step.layer * step.kv_heads + head)
    return keys, keys + room, size


@kernel
def _scatter(target: Address, size: int, stride: int, source: Address) -> None:
    if size == 2:
        scatter_float16(target, 2 * stride, load(source))
    else:
        for lane in range(LANES):
            as_floats(target)[lane * stride] = source[lane]


@kernel
def rotate_and_cache(step: Address, layer: Address, number: int) -> None:
    token, dim, half = step.tokens[number], step.head_dim, step.head_dim // 2
    qkv, rotation = step.qkv + number * layer.qkv.tiles * LANES, step.rotations + number * dim
    if step.biased:
        add_to(qkv, layer.qkv_bias, layer.qkv.tiles * LANES)
    for head in range(step.heads + step.kv_heads):
        x, gain = qkv + head * dim, layer.query_gain if head < step.heads else layer.key_gain
        scale = inverse_rms(x, dim, step.true_head_dim, step.eps) if step.qk_norm else float32(1)
        for at in range(0, half, LANES):
            a, b = load(x + at), load(x + half + at)
            if step.qk_norm:
                a, b = a * scale * load(gain + at), b * scale * load(gain + half + at)
            cos, sin = load(rotation + at), load(rotation + half + at)
            store(x + at, a * cos - b * sin)
            store(x + half + at, b * cos + a * sin)

    tile, lane = token.slot // LANES, token.slot % LANES
    for head in range(step.kv_heads):
        keys, values, size = _head_cache(step, token.sequence, head)
        key, value = qkv + (step.heads + head) * dim, qkv + (step.heads + step.kv_heads + head) * dim
        for at in range(0, dim, LANES):
            _scatter(keys + size * ((tile * dim + at) * LANES + lane), size, LANES, key + at)
            _scatter(values + size * (at * token.sequence.capacity + token.slot * LANES), size, 1, value + at)


@kernel
def find_spans(step: Address) -> int:
    """Group the active tokens into spans. Return how many slots they will read in all."""
    count = slots = 0
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        slots += token.slot + 1
        if (
            not count
            or index - step.spans[count - 1] == SPAN
            or step.tokens[step.active[index - 1]].sequence is not token.sequence
        ):
            step.spans[count] = index
            count += 1
    step.spans[count], step.span_count = step.active_count, count
    return slots


@kernel
def _exponentiate(scores: Address, visible: int, size: int, scale: float) -> float:
    """The softmax of the first `visible` scores but for its division, then zeros. Return 1 / their sum."""
    peaks = filled(-math.inf)
    for at in range(0, visible, LANES):
        peaks = maximum(peaks, first_lanes(load(scores + at), visible - at, -math.inf))
    peak, sums = largest(peaks), filled(0)
    for at in range(0, size, LANES):
        weights = first_lanes(exp((load(scores + at) - peak) * scale), visible - at, 0)
        store(scores + at, weights)
        sums = sums + weights
    return float32(1) / total(sums)


@kernel
def attend(step: Address, layer: Address, span: int, head: int, scratch: Address) -> None:
    """All the queries of one span that share key/value head `head`, into their tokens' operand rows."""
    numbers, count = step.active + step.spans[span], step.spans[span + 1] - step.spans[span]
    last, dim, group = step.tokens[numbers[count - 1]], step.head_dim, step.heads // step.kv_heads
    queries, slots = count * group, (last.slot // LANES + 1) * LANES
    for query in range(queries):
        scratch.index[query] = numbers[query // group] * (step.heads + 2 * step.kv_heads) + head * group + query % group
    mixed = scratch.floats
    factors = mixed + queries * dim
    scores = factors + (queries // LANES + 1) * LANES
    score_rows = (as_bytes(scores), 4 * slots, step.counting)

    keys, values, size = _head_cache(step, last.sequence, head)
    matrix = scratch.matrix
    matrix.kind, matrix.weights, matrix.tile_bytes, matrix.columns = step.cache_kind, keys, size * LANES * dim, dim
    multiply(matrix, 0, slots // LANES, (as_bytes(step.qkv), 4 * dim, scratch.index), score_rows, queries, False)
    scale = float32(1 / math.sqrt(step.true_head_dim))
    for query in range(queries):
        factors[query] = _exponentiate(
            scores + query * slots, step.tokens[numbers[query // group]].slot + 1, slots, scale
        )
    matrix.weights, matrix.tile_bytes, matrix.columns = (
        values,
        size * LANES * last.sequence.capacity,
        last.slot // 2 * 2 + 2,
    )
    multiply(matrix, 0, dim // LANES, score_rows, (as_bytes(mixed), 4 * dim, step.counting), queries, False)

    for query in range(queries):
        operand, factor = step.operands + numbers[query // group] * step.operand_stride, factors[query]
        for at in range(0, dim, BLOCK):
            x, block = mixed + (query * dim + at), ((head * group + query % group) * dim + at) // BLOCK
            store_operand(layer.output.kind, operand, block, load(x) * factor, load(x + LANES) * factor)
