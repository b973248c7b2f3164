"""The jobs that Gemma's block adds: norms on what is written to the residual stream, per-layer inputs, and a cap.

The mixer and the FFNs of such a layer write into `Step.branch`, and experts with norms of their own into
`Step.expert_branch`. model/block.py and model/layer_inputs.py define all this.
"""

import math

from numba import float32

from bypath.backends.cpu.kernels.ffn import activate
from bypath.backends.cpu.kernels.memory import Address, kernel
from bypath.backends.cpu.kernels.operands import store_operand
from bypath.backends.cpu.kernels.residual import inverse_rms
from bypath.backends.cpu.kernels.stages import for_each_token, project
from bypath.backends.cpu.kernels.vectors import exp, filled, load, store
from bypath.backends.cpu.sizes import BLOCK, LANES


def add_mixer(step: Address, first: int, last: int, thread: int) -> None:
    """It leaves the branches empty, for the FFNs to add to."""
    layer = step.layers[step.layer]
    for index in range(first, last):
        row = step.active[index] * step.width
        _add_normed(step, step.hidden + row, step.branch + row, layer.mixer_output_gain, float32(1))
        for at in range(row, row + step.width, LANES):
            store(step.branch + at, filled(0))
            if layer.has_expert_norms:
                store(step.expert_branch + at, filled(0))


def add_ffns(step: Address, first: int, last: int, thread: int) -> None:
    layer = step.layers[step.layer]
    scale = float32(1) if layer.has_layer_input else layer.output_scale[0]
    for index in range(first, last):
        row = step.active[index] * step.width
        branch = step.branch + row
        if layer.has_expert_norms:
            factor = inverse_rms(branch, step.width, step.true_width, step.eps)
            for at in range(0, step.width, LANES):
                store(branch + at, load(branch + at) * factor * load(layer.dense_output_gain + at))
            _add_normed(step, branch, step.expert_branch + row, layer.expert_output_gain, float32(1))
        _add_normed(step, step.hidden + row, branch, layer.ffn_output_gain, scale)


def start_layer_inputs(step: Address, first: int, last: int, thread: int) -> None:
    """One unit, before the first layer, while `hidden` still holds the embeddings."""
    for number in range(step.count):
        step.active[number] = number
    step.active_count, step.norm_reader = step.count, step.layer_input_map.reader
    for_each_token(step, step.jobs.copy_operands)
    project(step, step.layer_input_map, step.projected, step.active, False)
    for_each_token(step, step.jobs.mix_layer_inputs)


def run_layer_input(step: Address, first: int, last: int, thread: int) -> None:
    """One unit."""
    layer = step.layers[step.layer]
    step.norm_reader = layer.layer_input_in.reader
    for_each_token(step, step.jobs.copy_operands)
    project(step, layer.layer_input_in, step.projected, step.active, False)
    for_each_token(step, step.jobs.gate_input)
    project(step, layer.layer_input_out, step.branch, step.active, False)
    for_each_token(step, step.jobs.add_layer_input)


def copy_operands(step: Address, first: int, last: int, thread: int) -> None:
    """The residual stream as it is, with no norm."""
    for index in range(first, last):
        hidden, operand = step.hidden + step.active[index] * step.width, _operand(step, step.active[index])
        for at in range(0, step.width, BLOCK):
            store_operand(step.norm_reader, operand, at // BLOCK, load(hidden + at), load(hidden + (at + LANES)))


def mix_layer_inputs(step: Address, first: int, last: int, thread: int) -> None:
    size, true_size = step.layer_input_size, step.true_layer_input_size
    table_scale, eps = float32(math.sqrt(true_size)), step.eps * float32(step.true_width)  # the map's scale, moved
    for start in range(first * step.layer_count * size, last * step.layer_count * size, size):
        mapped, inputs = step.projected + start, step.layer_inputs + start
        factor = inverse_rms(mapped, size, true_size, eps)
        for at in range(0, size, LANES):
            normed = load(mapped + at) * factor * load(step.layer_input_gain + at)
            store(inputs + at, (normed + load(inputs + at) * table_scale) * math.sqrt(0.5))


def gate_input(step: Address, first: int, last: int, thread: int) -> None:
    layer, size = step.layers[step.layer], step.layer_input_size
    for index in range(first, last):
        number = step.active[index]
        gate, inputs = (
            step.projected + number * size,
            step.layer_inputs + (number * step.layer_count + step.layer) * size,
        )
        for at in range(0, size, BLOCK):
            low = activate(layer.activation, load(gate + at), load(inputs + at))
            high = activate(layer.activation, load(gate + (at + LANES)), load(inputs + (at + LANES)))
            store_operand(layer.layer_input_out.reader, _operand(step, number), at // BLOCK, low, high)


def add_layer_input(step: Address, first: int, last: int, thread: int) -> None:
    layer = step.layers[step.layer]
    for index in range(first, last):
        row = step.active[index] * step.width
        _add_normed(step, step.hidden + row, step.branch + row, layer.layer_input_gain, layer.output_scale[0])


def cap_logits(step: Address, first: int, last: int, thread: int) -> None:
    """The units are vectors. A logit that is not finite stays so."""
    cap = step.logit_cap
    for at in range(first * LANES, last * LANES, LANES):
        logits = load(step.logits + at)
        grown = exp(logits * (float32(2) / cap))
        store(step.logits + at, (grown - 1) / (grown + 1) * cap + logits * 0)


@kernel
def _operand(step: Address, number: int) -> Address:
    return step.operands + number * step.operand_stride


@kernel
def _add_normed(step: Address, target: Address, branch: Address, gain: Address, scale: float) -> None:
    """`scale` is on the sum."""
    factor = inverse_rms(branch, step.width, step.true_width, step.eps)
    for at in range(0, step.width, LANES):
        store(target + at, (load(target + at) + load(branch + at) * factor * load(gain + at)) * scale)


NORM_JOBS = (add_mixer, add_ffns)
LAYER_INPUT_JOBS = (start_layer_inputs, run_layer_input, copy_operands, mix_layer_inputs, gate_input, add_layer_input)
