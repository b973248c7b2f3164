"""Rotation, the KV cache, and attention.

Keys and values are stored as tiles, so both halves of attention are the ordinary matrix product: keys with slots for
rows, and values with slots for columns.
"""

import math

from numba import float32

from bypath.backends.cpu.kernels.matmul import multiply_tiles
from bypath.backends.cpu.kernels.memory import Address, as_bytes, as_floats, kernel
from bypath.backends.cpu.kernels.operands import store_operand
from bypath.backends.cpu.kernels.residual import add_to, inverse_rms
from bypath.backends.cpu.kernels.structs import SPAN
from bypath.backends.cpu.kernels.vectors import (
    exp,
    filled,
    first_lanes,
    fits_float16,
    largest,
    load,
    maximum,
    scatter_float16,
    store,
    total,
)
from bypath.backends.cpu.sizes import BLOCK, LANES


@kernel
def _head_cache(step: Address, sequence: Address, head: int) -> tuple[Address, Address, int]:
    """Where a head's keys and values start, and the bytes of one number."""
    size = step.cache_number_bytes
    room = sequence.capacity * step.head_dim * size
    keys = sequence.cache + 2 * room * (step.layer * step.kv_heads + head)
    return keys, keys + room, size


@kernel
def _scatter(step: Address, token: Address, target: Address, stride: int, source: Address) -> None:
    if step.cache_number_bytes == 2:
        if not fits_float16(load(source)):
            token.sequence.overflowed = step.overflowed = 1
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
    scale = float32(1)
    for head in range(step.heads + step.kv_heads):
        x, gain = qkv + head * dim, layer.qk_gain + head * dim
        if step.qk_norm and (not step.qk_norm_across_heads or head in (0, step.heads)):
            heads = 1 if not step.qk_norm_across_heads else step.heads if head == 0 else step.kv_heads
            scale = inverse_rms(x, heads * dim, heads * step.true_head_dim, step.eps)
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
            _scatter(step, token, keys + size * ((tile * dim + at) * LANES + lane), LANES, key + at)
            _scatter(step, token, values + size * (at * token.sequence.capacity + token.slot * LANES), 1, value + at)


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
    """All the queries of one span that share KV head `head`, into their tokens' operand rows."""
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
    key_tiles, query_rows = (
        (keys, size * LANES * dim, dim, slots // LANES),
        (as_bytes(step.qkv), 4 * dim, scratch.index),
    )
    multiply_tiles(step.cache_format, key_tiles, query_rows, score_rows, queries, False)
    scale = float32(1 / math.sqrt(step.true_head_dim))
    for query in range(queries):
        factors[query] = _exponentiate(
            scores + query * slots, step.tokens[numbers[query // group]].slot + 1, slots, scale
        )
    value_tiles = (values, size * LANES * last.sequence.capacity, last.slot // 2 * 2 + 2, dim // LANES)
    multiply_tiles(
        step.cache_format, value_tiles, score_rows, (as_bytes(mixed), 4 * dim, step.counting), queries, False
    )

    for query in range(queries):
        operand, factor = step.operands + numbers[query // group] * step.operand_stride, factors[query]
        for at in range(0, dim, BLOCK):
            x, block = mixed + (query * dim + at), ((head * group + query % group) * dim + at) // BLOCK
            store_operand(layer.output.format, operand, block, load(x) * factor, load(x + LANES) * factor)
