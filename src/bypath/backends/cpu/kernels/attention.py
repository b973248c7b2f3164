"""Rotation, the KV cache, and attention.

Keys and values are stored as tiles, so both halves of attention are the ordinary matrix product: keys with slots for
rows, and values with slots for columns.
"""

import math

from numba import float32, int64

from bypath.backends.cpu.kernels.matmul import multiply_tiles
from bypath.backends.cpu.kernels.memory import (
    Address,
    FloatPointer,
    IntPointer,
    Struct,
    as_bytes,
    as_floats,
    bytes_at,
    kernel,
    struct_at,
)
from bypath.backends.cpu.kernels.operands import store_operand
from bypath.backends.cpu.kernels.residual import inverse_rms
from bypath.backends.cpu.kernels.structs import Format
from bypath.backends.cpu.kernels.threads import ROW_WORK, run_job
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

SPAN = 4  # consecutive tokens of one sequence that attend together
SLOT_WORK, ANGLE_WORK = 8, 256  # for `run_job`: of a query's number against one slot, and of a sine

# Layers with the same frequencies share one, so that a step works out its tokens' rotations once.
Rope = Struct("Rope", frequencies=FloatPointer, rotations=FloatPointer, step_number=int64)

# A layer's state is [kv_head, keys | values], each with room for the sequence's `capacity`.
Attention = Struct(
    "Attention",
    **dict.fromkeys(("find_rotations", "rotate", "attend"), int64),  # the addresses of the jobs below
    heads=int64,
    kv_heads=int64,
    head_dim=int64,  # each half is padded, so that rotation pairs whole vectors
    true_head_dim=int64,
    rope=Rope,
    qk_norm=int64,
    qk_norm_across_heads=int64,
    qk_gain=FloatPointer,  # [query and key heads, head_dim]
    cache_format=Format,
    cache_number_bytes=int64,
    spans=IntPointer,  # where in `Step.active` each starts
    span_count=int64,
)
_attention_at = struct_at(Attention)


def mix(step: Address, first: int, last: int, thread: int) -> None:
    layer = step.layers[step.layer]
    own = _attention_at(layer.mixer)
    if own.rope.step_number != step.number:
        own.rope.step_number = step.number
        run_job(step, own.find_rotations, step.count, step.count * own.head_dim * ANGLE_WORK)
    run_job(step, own.rotate, step.active_count, 2 * step.active_count * step.width * ROW_WORK)
    slots = _find_spans(step, own)
    run_job(step, own.attend, own.span_count * own.kv_heads, slots * own.heads * own.head_dim * SLOT_WORK)


def find_rotations(step: Address, first: int, last: int, thread: int) -> None:
    own = _attention_at(step.layers[step.layer].mixer)
    half = own.head_dim // 2
    for number in range(first, last):
        rotation = own.rope.rotations + number * own.head_dim
        for pair in range(half):
            angle = float32(step.tokens[number].position) * own.rope.frequencies[pair]
            rotation[pair], rotation[half + pair] = math.cos(angle), math.sin(angle)


def rotate(step: Address, first: int, last: int, thread: int) -> None:
    for index in range(first, last):
        _rotate_and_cache(step, _attention_at(step.layers[step.layer].mixer), step.active[index])


def attend(step: Address, first: int, last: int, thread: int) -> None:
    own = _attention_at(step.layers[step.layer].mixer)
    for unit in range(first, last):
        _attend(step, own, unit % own.span_count, unit // own.span_count, step.scratch[thread])


@kernel
def _head_cache(step: Address, own: Address, sequence: Address, head: int) -> tuple[Address, Address, int]:
    """Where a head's keys and values start, and the bytes of one number."""
    size = own.cache_number_bytes
    room = sequence.capacity * own.head_dim * size
    keys = bytes_at(sequence.states[step.layer]) + 2 * room * head
    return keys, keys + room, size


@kernel
def _scatter(step: Address, size: int, token: Address, target: Address, stride: int, source: Address) -> None:
    if size == 2:
        if not fits_float16(load(source)):
            token.sequence.overflowed = step.overflowed = 1
        scatter_float16(target, 2 * stride, load(source))
    else:
        for lane in range(LANES):
            as_floats(target)[lane * stride] = source[lane]


@kernel
def _rotate_and_cache(step: Address, own: Address, number: int) -> None:
    token, dim, half = step.tokens[number], own.head_dim, own.head_dim // 2
    qkv, rotation = step.projected + number * (own.heads + 2 * own.kv_heads) * dim, own.rope.rotations + number * dim
    scale = float32(1)
    for head in range(own.heads + own.kv_heads):
        x, gain = qkv + head * dim, own.qk_gain + head * dim
        if own.qk_norm and (not own.qk_norm_across_heads or head in (0, own.heads)):
            heads = 1 if not own.qk_norm_across_heads else own.heads if head == 0 else own.kv_heads
            scale = inverse_rms(x, heads * dim, heads * own.true_head_dim, step.eps)
        for at in range(0, half, LANES):
            a, b = load(x + at) * scale * load(gain + at), load(x + half + at) * scale * load(gain + half + at)
            cos, sin = load(rotation + at), load(rotation + half + at)
            store(x + at, a * cos - b * sin)
            store(x + half + at, b * cos + a * sin)

    tile, lane, capacity = token.slot // LANES, token.slot % LANES, token.sequence.capacity
    for head in range(own.kv_heads):
        keys, values, size = _head_cache(step, own, token.sequence, head)
        key, value = qkv + (own.heads + head) * dim, qkv + (own.heads + own.kv_heads + head) * dim
        for at in range(0, dim, LANES):
            _scatter(step, size, token, keys + size * ((tile * dim + at) * LANES + lane), LANES, key + at)
            _scatter(step, size, token, values + size * (at * capacity + token.slot * LANES), 1, value + at)


@kernel
def _find_spans(step: Address, own: Address) -> int:
    """Group the active tokens into spans. Return how many slots they will read in all."""
    count = slots = 0
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        slots += token.slot + 1
        if (
            not count
            or index - own.spans[count - 1] == SPAN
            or step.tokens[step.active[index - 1]].sequence is not token.sequence
        ):
            own.spans[count] = index
            count += 1
    own.spans[count], own.span_count = step.active_count, count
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
def _attend(step: Address, own: Address, span: int, head: int, scratch: Address) -> None:
    """All the queries of one span that share KV head `head`, into their tokens' operand rows."""
    numbers, count = step.active + own.spans[span], own.spans[span + 1] - own.spans[span]
    last, dim, group = step.tokens[numbers[count - 1]], own.head_dim, own.heads // own.kv_heads
    queries, slots = count * group, (last.slot // LANES + 1) * LANES
    for query in range(queries):
        scratch.index[query] = numbers[query // group] * (own.heads + 2 * own.kv_heads) + head * group + query % group
    mixed = scratch.floats
    factors = mixed + queries * dim
    scores = factors + (queries // LANES + 1) * LANES
    score_rows = (as_bytes(scores), 4 * slots, step.counting)

    keys, values, size = _head_cache(step, own, last.sequence, head)
    key_tiles, query_rows = (
        (keys, size * LANES * dim, dim, slots // LANES),
        (as_bytes(step.projected), 4 * dim, scratch.index),
    )
    multiply_tiles(own.cache_format, key_tiles, query_rows, score_rows, queries, False)
    scale = float32(1 / math.sqrt(own.true_head_dim))
    for query in range(queries):
        factors[query] = _exponentiate(
            scores + query * slots, step.tokens[numbers[query // group]].slot + 1, slots, scale
        )
    value_tiles = (values, size * LANES * last.sequence.capacity, last.slot // 2 * 2 + 2, dim // LANES)
    multiply_tiles(own.cache_format, value_tiles, score_rows, (as_bytes(mixed), 4 * dim, step.counting), queries, False)

    reader = step.layers[step.layer].mixer_out.reader
    for query in range(queries):
        operand, factor = step.operands + numbers[query // group] * step.operand_stride, factors[query]
        for at in range(0, dim, BLOCK):
            x, block = mixed + (query * dim + at), ((head * group + query % group) * dim + at) // BLOCK
            store_operand(reader, operand, block, load(x) * factor, load(x + LANES) * factor)
