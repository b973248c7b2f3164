"""Rotation and attention.

Attention goes through the KV cache a chunk at a time, and merges each chunk's softmax into a running one, so the scores
stay in the CPU's cache. Chunks start at fixed slots, so a query's sums have one order in any step.
"""

import math

from numba import float32, int64

from bypath.backends.cpu.kernels.kv_cache import CHUNK, row_to_integers, store_slot, to_integers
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
from bypath.backends.cpu.kernels.vectors import exp, filled, first_lanes, largest, load, maximum, store, total
from bypath.backends.cpu.sizes import BLOCK, LANES

QUERIES = 64  # that share a pass over a KV head's cache. They come from a *span* of one sequence's tokens
SLOT_WORK, ANGLE_WORK = 8, 256  # for `run_job`: of a query's number against one slot, and of a sine

# Layers with the same frequencies share one, so that a step works out its tokens' rotations once.
Rope = Struct("Rope", frequencies=FloatPointer, rotations=FloatPointer, step_number=int64)

# A layer's state is [kv_head, chunk], with room for the sequence's `capacity`.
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
    is_integer=int64,
    chunk_bytes=int64,
    ones=FloatPointer,  # [2, CHUNK] the scales of a cache of floats
    span_tokens=int64,
    spans=IntPointer,  # where in `Step.active` each starts
    span_count=int64,
)
# Of one query, over the chunks so far. The last two scale its sum of values, and those of the chunk under way.
Softmax = Struct("Softmax", slots=int64, **dict.fromkeys(("scale", "peak", "total", "fade", "gain"), float32))
_attention_at, _softmax_at = struct_at(Attention), struct_at(Softmax)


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
def _chunk(step: Address, own: Address, sequence: Address, head: int, slot: int) -> Address:
    chunks = (sequence.capacity + CHUNK - 1) // CHUNK
    return bytes_at(sequence.states[step.layer]) + (head * chunks + slot // CHUNK) * own.chunk_bytes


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

    for head in range(own.heads if own.is_integer else 0):
        query = qkv + head * dim
        query[dim - 1] = row_to_integers(query, dim)
    for head in range(own.kv_heads):
        key, value = qkv + (own.heads + head) * dim, qkv + (own.heads + own.kv_heads + head) * dim
        chunk = _chunk(step, own, token.sequence, head, token.slot)
        store_slot(chunk, token.slot % CHUNK, key, value, dim, own.is_integer != 0)


@kernel
def _find_spans(step: Address, own: Address) -> int:
    """Group the active tokens into spans. Return how many slots they will read in all."""
    count = slots = 0
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        slots += token.slot + 1
        if (
            not count
            or index - own.spans[count - 1] == own.span_tokens
            or step.tokens[step.active[index - 1]].sequence is not token.sequence
        ):
            own.spans[count] = index
            count += 1
    own.spans[count], own.span_count = step.active_count, count
    return slots


@kernel
def _attend(step: Address, own: Address, span: int, head: int, scratch: Address) -> None:
    """All the queries of one span that share KV head `head`, into their tokens' operand rows."""
    numbers, count = step.active + own.spans[span], own.spans[span + 1] - own.spans[span]
    last, dim, group = step.tokens[numbers[count - 1]], own.head_dim, own.heads // own.kv_heads
    queries, size = count * group, 2 if own.is_integer else 4
    scores = scratch.floats
    mixed = scores + queries * CHUNK
    products = mixed + queries * dim
    softmaxes = _softmax_at(as_bytes(products + queries * dim))
    for query in range(queries):
        scratch.index[query] = numbers[query // group] * (own.heads + 2 * own.kv_heads) + head * group + query % group
        softmax = softmaxes[query]
        softmax.slots, softmax.peak, softmax.total = step.tokens[numbers[query // group]].slot + 1, -math.inf, 0
        softmax.scale = float32(1 / math.sqrt(own.true_head_dim))
        if own.is_integer:
            softmax.scale *= step.projected[(scratch.index[query] + 1) * dim - 1]
    for at in range(0, queries * dim, LANES):
        store(mixed + at, filled(0))
    query_rows, score_rows = (
        (as_bytes(step.projected), 4 * dim, scratch.index),
        (as_bytes(scores), 4 * CHUNK, step.counting),
    )

    for first in range(0, last.slot + 1, CHUNK):
        keys, slots = _chunk(step, own, last.sequence, head, first), min(CHUNK, last.slot + 1 - first)
        values, tiles = keys + size * CHUNK * dim, (slots + LANES - 1) // LANES
        scales = as_floats(values + size * CHUNK * dim) if own.is_integer else own.ones
        multiply_tiles(own.cache_format, (keys, size * LANES * dim, dim, tiles), query_rows, score_rows, queries, False)
        for query in range(queries):
            if softmaxes[query].slots > first:
                visible, row = softmaxes[query].slots - first, scores + query * CHUNK
                _weigh(softmaxes[query], row, scales, visible, tiles * LANES, own.is_integer != 0)
        value_tiles = (values, size * LANES * CHUNK, (slots + 1) // 2 * 2, dim // LANES)
        multiply_tiles(
            own.cache_format, value_tiles, score_rows, (as_bytes(products), 4 * dim, step.counting), queries, False
        )
        for query in range(queries):
            softmax = softmaxes[query]
            for at in range(query * dim, (query + 1) * dim if softmax.slots > first else 0, LANES):
                store(mixed + at, load(mixed + at) * softmax.fade + load(products + at) * softmax.gain)

    reader = step.layers[step.layer].mixer_out.reader
    for query in range(queries):
        operand = step.operands + numbers[query // group] * step.operand_stride
        factor = float32(1) / softmaxes[query].total
        for at in range(0, dim, BLOCK):
            x, block = mixed + (query * dim + at), ((head * group + query % group) * dim + at) // BLOCK
            store_operand(reader, operand, block, load(x) * factor, load(x + LANES) * factor)


@kernel
def _weigh(softmax: Address, row: Address, scales: Address, visible: int, size: int, is_integer: bool) -> None:
    """From a query's products with a chunk's keys to the weights of its values. Past `visible` they are zeros."""
    peaks = filled(-math.inf)
    for at in range(0, size, LANES):
        scores = load(row + at) * load(scales + at)
        if at + LANES > visible:
            scores = first_lanes(scores, visible - at, -math.inf)
        store(row + at, scores)
        peaks = maximum(peaks, scores)
    peak, scale, sums, scaled_sums = largest(peaks), softmax.scale, filled(0), filled(0)
    for at in range(0, size, LANES):
        weights = exp((load(row + at) - peak) * scale)
        scaled = weights * load(scales + (CHUNK + at))
        if at + LANES > visible:
            weights, scaled = first_lanes(weights, visible - at, 0), first_lanes(scaled, visible - at, 0)
        store(row + at, scaled)
        sums, scaled_sums = sums + weights, scaled_sums + scaled

    # Whichever has the lower peak fades. A peak that is not a number makes both so.
    fading = math.exp(max(-abs(peak - softmax.peak) * scale, float32(-60))) + peak * float32(0) * scale
    softmax.fade, softmax.gain = (fading, float32(1)) if peak > softmax.peak else (float32(1), fading)
    softmax.peak, softmax.total = max(peak, softmax.peak), softmax.total * softmax.fade + total(sums) * softmax.gain
    if is_integer:
        softmax.gain *= to_integers(row, size, total(scaled_sums))
