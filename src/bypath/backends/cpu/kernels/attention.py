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
from bypath.backends.cpu.kernels.vectors import exp, filled, lanes_between, largest, load, maximum, store, total
from bypath.backends.cpu.sizes import BLOCK, LANES

QUERIES = 64  # that share a pass over a KV head's cache. They come from a *span* of one sequence's tokens
SLOT_WORK, ANGLE_WORK = 8, 256  # for `run_job`: of a query's number against one slot, and of a sine

# Layers with the same frequencies share one, so that a step works out its tokens' rotations once.
Rope = Struct("Rope", frequencies=FloatPointer, magnitudes=FloatPointer, rotations=FloatPointer, step_number=int64)

# A layer's state is [chunk, kv_head].
Attention = Struct(
    "Attention",
    **dict.fromkeys(("find_rotations", "rotate", "attend"), int64),  # the addresses of the jobs below
    heads=int64,
    kv_heads=int64,
    head_dim=int64,  # each half is padded, so that rotation pairs whole vectors
    true_head_dim=int64,
    # A row of `Step.projected` has so many heads: the queries, any gates, and the keys and values if it makes them.
    row_heads=int64,
    first_key=int64,
    first_value=int64,  # which may be the first key
    is_gated=int64,
    cache_layer=int64,  # whose state it reads
    window=int64,
    scale=float32,
    sinks=FloatPointer,  # [heads]; minus infinity for none
    value_norm=int64,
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
# Of one query, which sees the slots from `first` up to `slots`, over the chunks so far. The last two scale its sum of
# values, and those of the chunk under way.
Softmax = Struct(
    "Softmax", first=int64, slots=int64, **dict.fromkeys(("scale", "peak", "total", "fade", "gain"), float32)
)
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
            magnitude = own.rope.magnitudes[pair]
            rotation[pair], rotation[half + pair] = math.cos(angle) * magnitude, math.sin(angle) * magnitude


def rotate(step: Address, first: int, last: int, thread: int) -> None:
    for index in range(first, last):
        _rotate_and_cache(
            step, _attention_at(step.layers[step.layer].mixer), step.active[index], step.scratch[thread].floats
        )


def attend(step: Address, first: int, last: int, thread: int) -> None:
    own = _attention_at(step.layers[step.layer].mixer)
    for unit in range(first, last):
        _attend(step, own, unit % own.span_count, unit // own.span_count, step.scratch[thread])


@kernel
def _chunk(step: Address, own: Address, sequence: Address, head: int, slot: int) -> Address:
    return bytes_at(sequence.states[own.cache_layer]) + (slot // CHUNK * own.kv_heads + head) * own.chunk_bytes


@kernel
def _rotate_and_cache(step: Address, own: Address, number: int, values: Address) -> None:
    """`values` has room for the token's, which may start as its keys."""
    token, dim, half = step.tokens[number], own.head_dim, own.head_dim // 2
    row, rotation = step.projected + number * own.row_heads * dim, own.rope.rotations + number * dim
    kv_heads = own.kv_heads if own.cache_layer == step.layer else 0
    for head in range(kv_heads):
        value = row + (own.first_value + head) * dim
        scale = inverse_rms(value, dim, own.true_head_dim, step.eps) if own.value_norm else float32(1)
        for at in range(0, dim, LANES):
            store(values + (head * dim + at), load(value + at) * scale)

    scale = float32(1)
    for head in range(own.heads + kv_heads):
        x, gain = row + (head if head < own.heads else head - own.heads + own.first_key) * dim, own.qk_gain + head * dim
        if own.qk_norm and (not own.qk_norm_across_heads or head in (0, own.heads)):
            heads = 1 if not own.qk_norm_across_heads else own.heads if head == 0 else own.kv_heads
            scale = inverse_rms(x, heads * dim, heads * own.true_head_dim, step.eps)
        for at in range(0, half, LANES):
            a, b = load(x + at) * scale * load(gain + at), load(x + half + at) * scale * load(gain + half + at)
            cos, sin = load(rotation + at), load(rotation + half + at)
            store(x + at, a * cos - b * sin)
            store(x + half + at, b * cos + a * sin)
        if own.is_integer and head < own.heads:
            x[dim - 1] = row_to_integers(x, dim)

    for head in range(kv_heads):
        chunk, key = _chunk(step, own, token.sequence, head, token.slot), row + (own.first_key + head) * dim
        store_slot(chunk, token.slot % CHUNK, key, values + head * dim, dim, own.is_integer != 0)


@kernel
def _find_spans(step: Address, own: Address) -> int:
    """Group the active tokens into spans. Return how many slots they will read in all."""
    count = slots = 0
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        slots += min(token.slot + 1, own.window)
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
        scratch.index[query] = numbers[query // group] * own.row_heads + head * group + query % group
        softmax = softmaxes[query]
        softmax.slots, softmax.peak, softmax.total = step.tokens[numbers[query // group]].slot + 1, -math.inf, 0
        softmax.first, softmax.scale = max(0, softmax.slots - own.window), own.scale
        if own.is_integer:
            softmax.scale *= step.projected[(scratch.index[query] + 1) * dim - 1]
    for at in range(0, queries * dim, LANES):
        store(mixed + at, filled(0))
    query_rows, score_rows = (
        (as_bytes(step.projected), 4 * dim, scratch.index),
        (as_bytes(scores), 4 * CHUNK, step.counting),
    )

    # Only the tiles of slots that some query sees are multiplied. The others would add exactly 0.
    start = softmaxes.first // LANES * LANES
    for chunk in range(start // CHUNK * CHUNK, last.slot + 1, CHUNK):
        first, memory = max(start, chunk), _chunk(step, own, last.sequence, head, chunk)
        skipped, slots = first - chunk, min(chunk + CHUNK, last.slot + 1) - first
        keys, values = memory + size * skipped * dim, memory + size * (CHUNK * dim + skipped * LANES)
        scales = as_floats(memory + 2 * size * CHUNK * dim) + skipped if own.is_integer else own.ones
        tiles = (slots + LANES - 1) // LANES
        multiply_tiles(own.cache_format, (keys, size * LANES * dim, dim, tiles), query_rows, score_rows, queries, False)
        for query in range(queries):
            if _sees(softmaxes[query], chunk):
                _weigh(softmaxes[query], scores + query * CHUNK, scales, first, tiles * LANES, own.is_integer != 0)
        value_tiles = (values, size * LANES * CHUNK, (slots + 1) // 2 * 2, dim // LANES)
        multiply_tiles(
            own.cache_format, value_tiles, score_rows, (as_bytes(products), 4 * dim, step.counting), queries, False
        )
        for query in range(queries):
            softmax = softmaxes[query]
            for at in range(query * dim, (query + 1) * dim if _sees(softmax, chunk) else 0, LANES):
                store(mixed + at, load(mixed + at) * softmax.fade + load(products + at) * softmax.gain)

    reader = step.layers[step.layer].mixer_out.reader
    for query in range(queries):
        operand = step.operands + numbers[query // group] * step.operand_stride
        softmax, own_head, x = softmaxes[query], head * group + query % group, mixed + query * dim
        factor = float32(1) / (softmax.total + math.exp(own.sinks[own_head] - softmax.peak * softmax.scale))
        gate = step.projected + (scratch.index[query] + own.heads) * dim
        for at in range(0, dim if own.is_gated else 0, LANES):
            store(x + at, load(x + at) / (exp(load(gate + at) * -1) + 1))
        for at in range(0, dim, BLOCK):
            low, high = load(x + at) * factor, load(x + (at + LANES)) * factor
            store_operand(reader, operand, (own_head * dim + at) // BLOCK, low, high)


@kernel
def _sees(softmax: Address, chunk: int) -> bool:
    return chunk < softmax.slots and softmax.first < chunk + CHUNK


@kernel
def _weigh(softmax: Address, row: Address, scales: Address, slot: int, size: int, is_integer: bool) -> None:
    """From a query's products with the keys from `slot` on, to the weights of their values. Those unseen get zeros."""
    peaks, first, end = filled(-math.inf), softmax.first - slot, softmax.slots - slot
    for at in range(0, size, LANES):
        scores = load(row + at) * load(scales + at)
        if at < first or at + LANES > end:
            scores = lanes_between(scores, first - at, end - at, -math.inf)
        store(row + at, scores)
        peaks = maximum(peaks, scores)
    peak, scale, sums, scaled_sums = largest(peaks), softmax.scale, filled(0), filled(0)
    for at in range(0, size, LANES):
        weights = exp((load(row + at) - peak) * scale)
        scaled = weights * load(scales + (CHUNK + at))
        if at < first or at + LANES > end:
            weights = lanes_between(weights, first - at, end - at, 0)
            scaled = lanes_between(scaled, first - at, end - at, 0)
        store(row + at, scaled)
        sums, scaled_sums = sums + weights, scaled_sums + scaled

    # Whichever has the lower peak fades. A peak that is not a number makes both so.
    fading = math.exp(max(-abs(peak - softmax.peak) * scale, float32(-60))) + peak * float32(0) * scale
    softmax.fade, softmax.gain = (fading, float32(1)) if peak > softmax.peak else (float32(1), fading)
    softmax.peak, softmax.total = max(peak, softmax.peak), softmax.total * softmax.fade + total(sums) * softmax.gain
    if is_integer:
        softmax.gain *= to_integers(row, size, total(scaled_sums))
