"""A converted FFN's pool: the statistics that a prompt leaves, and the plan's neurons for the tokens after it."""

import math

from numba import float32

from bypath.backends.cpu.kernels.matmul import add_low_rank, add_row, row_dot
from bypath.backends.cpu.kernels.memory import Address, kernel
from bypath.backends.cpu.kernels.residual import add_to
from bypath.backends.cpu.kernels.structs import SLICES
from bypath.backends.cpu.kernels.vectors import Lanes, filled, load, store
from bypath.backends.cpu.sizes import LANES

NEURONS_AHEAD = 6


@kernel
def _sums(layer: Address, sequence: Address) -> tuple[Address, Address, Address]:
    """Of the activations, of their squares, and of the inputs, which their count follows."""
    sums, pool = sequence.sums + layer.pool.first_sum, layer.pool.whole.down.columns
    return sums, sums + pool, sums + 2 * pool


@kernel
def record_input(step: Address, layer: Address, number: int) -> None:
    if step.tokens[number].position:
        inputs = _sums(layer, step.tokens[number].sequence)[2]
        add_to(inputs, step.normed + number * step.width, step.width)
        inputs[step.width] += float32(1)


@kernel
def record_activations(layer: Address, token: Address, at: int, activations: Lanes) -> None:
    if token.position:
        sums, squares, _ = _sums(layer, token.sequence)
        store(sums + at, load(sums + at) + activations)
        store(squares + at, load(squares + at) + activations * activations)


@kernel
def make_offset(step: Address, number: int) -> None:
    """A layer's offset. By now the sums are means, and those of the plan's neurons are 0."""
    layer, offset = step.layers[number], step.planning.offsets + number * step.width
    if layer.has_pool:
        (means, _, inputs), rows = _sums(layer, step.planning), layer.pool.rows
        correction = layer.pool.correction
        for neuron in range(rows.count):
            if means[neuron]:
                down = step.weights + (rows.offset + (3 * neuron + 2) * rows.row_bytes)
                add_row(rows, down, means[neuron], offset, down + 3 * rows.row_bytes)
        add_low_rank(correction, step.weights, 0, correction.count, inputs, -1.0, offset)


@kernel
def run_neurons(step: Address, pool: Address, index: int, part: int) -> None:
    """One slice of one token's neurons, into a sum of its own. Slices are fixed, so that threads change no bit."""
    number, rows, rank = step.planned[index], pool.rows, pool.correction.count
    x, partial = step.normed + number * step.width, step.partials + (index * SLICES + part) * step.width
    chosen, size = step.tokens[number].sequence.neurons + pool.first_chosen, rows.row_bytes
    start = step.weights + rows.offset
    for at in range(0, step.width, LANES):
        store(partial + at, filled(0))
    for choice in range(pool.chosen * part // SLICES, pool.chosen * (part + 1) // SLICES):
        row = start + 3 * size * chosen[choice]
        ahead = start + 3 * size * chosen[min(choice + NEURONS_AHEAD, pool.chosen - 1)]
        gate, up = row_dot(rows, row, x, ahead), row_dot(rows, row + size, x, ahead + size)
        add_row(rows, row + 2 * size, gate / (float32(1) + math.exp(-gate)) * up, partial, ahead + 2 * size)
    add_low_rank(pool.correction, step.weights, rank * part // SLICES, rank * (part + 1) // SLICES, x, 1.0, partial)


@kernel
def add_neurons(step: Address, first: int, last: int) -> None:
    """Tiles `first` to `last` of every slice and of the offset, into the residual stream."""
    start, size = first * LANES, (last - first) * LANES
    for index in range(step.planned_count):
        number = step.planned[index]
        hidden = step.hidden + (number * step.width + start)
        add_to(hidden, step.tokens[number].sequence.offsets + (step.layer * step.width + start), size)
        for part in range(SLICES):
            add_to(hidden, step.partials + ((index * SLICES + part) * step.width + start), size)
