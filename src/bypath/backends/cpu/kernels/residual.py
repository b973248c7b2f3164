"""Work on one token's residual stream at a time: embedding, norms, the depth router, its gate and the bypass."""

import math

from numba import float32

from bypath.backends.cpu.kernels.matmul import add_low_rank, read_row
from bypath.backends.cpu.kernels.memory import Address, kernel
from bypath.backends.cpu.kernels.operands import store_operand
from bypath.backends.cpu.kernels.vectors import filled, hadamard, load, store, total
from bypath.backends.cpu.sizes import BLOCK, LANES


@kernel
def dot(a: Address, b: Address, size: int) -> float:
    sums = filled(0)
    for at in range(0, size, LANES):
        sums = sums + load(a + at) * load(b + at)
    return total(sums)


@kernel
def add_to(target: Address, source: Address, size: int) -> None:
    for at in range(0, size, LANES):
        store(target + at, load(target + at) + load(source + at))


@kernel
def inverse_rms(x: Address, size: int, true_size: int, eps: float) -> float:
    return float32(1) / math.sqrt(dot(x, x, size) / float32(true_size) + eps)


@kernel
def embed(step: Address, number: int) -> None:
    """Read the token's row out of its tile."""
    token, hidden = step.tokens[number], step.hidden + number * step.width
    read_row(step.embedding, step.weights, token.id // LANES, token.id % LANES, hidden)
    for at in range(0, step.width, BLOCK):
        low, high = load(hidden + at), load(hidden + at + LANES)
        if step.embedding.format.rotated:
            low, high = hadamard(low, high)
        store(hidden + at, low * step.embedding_scale)
        store(hidden + at + LANES, high * step.embedding_scale)


@kernel
def normalise(step: Address, number: int, gain: Address, weights: Address, operands: Address) -> None:
    """From the token's residual stream to its operand row, in the form that the format `weights` multiplies."""
    hidden, operand = step.hidden + number * step.width, operands + number * step.operand_stride
    scale = inverse_rms(hidden, step.width, step.true_width, step.eps)
    for block in range(step.width // BLOCK):
        low, high = block * BLOCK, block * BLOCK + LANES
        store_operand(
            weights,
            operand,
            block,
            load(hidden + low) * scale * load(gain + low),
            load(hidden + high) * scale * load(gain + high),
        )


@kernel
def normalise_floats(step: Address, number: int) -> Address:
    """From the token's residual stream to its row of `normed`, with no gain."""
    hidden, normed = step.hidden + number * step.width, step.normed + number * step.width
    scale = inverse_rms(hidden, step.width, step.true_width, step.eps)
    for at in range(0, step.width, LANES):
        store(normed + at, load(hidden + at) * scale)
    return normed


@kernel
def scale_by(target: Address, factors: Address, size: int) -> None:
    for at in range(0, size, LANES):
        store(target + at, load(target + at) * load(factors + at))


@kernel
def bypass(step: Address, layer: Address, number: int) -> None:
    hidden = step.hidden + number * step.width
    add_low_rank(layer.bypass, step.weights, 0, layer.bypass.count, normalise_floats(step, number), 1.0, hidden)
    add_to(hidden, layer.bypass_bias, step.width)


@kernel
def select_tokens(step: Address, layer: Address) -> None:
    """List the tokens that run the layer, and give each its slot. A token that skips costs one dot product."""
    count = 0
    for number in range(step.count):
        token, hidden = step.tokens[number], step.hidden + number * step.width
        step.skipped[number - count] = number  # overwritten if it runs
        if layer.dropped:
            continue
        if layer.routed:
            score = dot(hidden, layer.depth_router, step.width)
            token.sequence.depth_scores[token.position * step.layer_count + step.layer] = score
            if not score > layer.threshold:
                continue
            token.gate = score if step.raw_gate else float32(2) / (float32(1) + math.exp(-score))
            for at in range(0, step.width, LANES):
                store(step.before + (number * step.width + at), load(hidden + at))
        token.slot = token.sequence.ran[step.layer]
        token.sequence.ran[step.layer] = token.slot + 1
        step.active[count] = number
        count += 1
    step.active_count = count


@kernel
def apply_gates(step: Address) -> None:
    for index in range(step.active_count):
        number = step.active[index]
        for at in range(number * step.width, (number + 1) * step.width, LANES):
            before = load(step.before + at)
            store(step.hidden + at, before + (load(step.hidden + at) - before) * step.tokens[number].gate)
