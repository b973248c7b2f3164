"""The stages of a step that threads can share. Each is a number of independent units."""

from bypath.backends.cpu.kernels.attention import attend, rotate_and_cache
from bypath.backends.cpu.kernels.ffn import contract, expand
from bypath.backends.cpu.kernels.matmul import multiply
from bypath.backends.cpu.kernels.memory import Address, as_bytes, kernel
from bypath.backends.cpu.kernels.pools import add_neurons, make_offset, run_neurons
from bypath.backends.cpu.kernels.residual import add_to, bypass, embed, normalise, normalise_floats, scale_by
from bypath.backends.cpu.kernels.routing import score_experts
from bypath.backends.cpu.sizes import LANES

EMBED, INPUT_NORM, QKV, ROTATE, ATTEND, OUTPUT, FFN_NORM, EXPAND, CONTRACT, FINAL_NORM, HEAD = range(11)
NEURONS, OFFSETS, BYPASS = range(11, 14)


@kernel
def run_units(step: Address, job: int, first: int, last: int, thread: int) -> None:
    layer, scratch = step.layers[step.layer], step.scratch[thread]
    operands, count = (step.operands, step.operand_stride, step.active), step.active_count
    if job == QKV:
        outputs = (as_bytes(step.qkv + first * LANES), 4 * LANES * layer.qkv.tiles, step.active)
        multiply(layer.qkv, step.weights, first, last, operands, outputs, count, False)
    elif job == OUTPUT:
        outputs = (as_bytes(step.hidden + first * LANES), 4 * step.width, step.active)
        multiply(layer.output, step.weights, first, last, operands, outputs, count, True)
    elif job == HEAD:
        outputs = (as_bytes(step.logits + first * LANES), 4 * LANES * step.head.tiles, step.counting)
        multiply(step.head, step.weights, first, last, operands, outputs, count, False)
    elif job == FFN_NORM:
        for unit in range(first, last):
            _normalise_for_ffn(step, layer, step.active[unit])
        if layer.has_router:
            score_experts(step, layer, first, last, scratch)
    elif job == EXPAND:
        expand(step, layer, first, last, scratch)
    elif job == CONTRACT:
        contract(step, first, last)
        add_neurons(step, first, last)
    else:
        for unit in range(first, last):
            if job == EMBED:
                embed(step, unit)
            elif job == INPUT_NORM:
                normalise(step, step.active[unit], layer.input_gain, step.format)
            elif job == ROTATE:
                rotate_and_cache(step, layer, step.active[unit])
            elif job == ATTEND:
                attend(step, layer, unit % step.span_count, unit // step.span_count, scratch)
            elif job == NEURONS:
                run_neurons(step, layer.pool, unit % step.planned_count, unit // step.planned_count)
            elif job == OFFSETS:
                make_offset(step, unit)
            elif job == BYPASS:
                bypass(step, layer, step.skipped[unit])
            else:
                normalise(step, step.active[unit], step.final_gain, step.head.format)


@kernel
def _normalise_for_ffn(step: Address, layer: Address, number: int) -> None:
    if step.biased:
        add_to(step.hidden + number * step.width, layer.output_bias, step.width)
    normalise(step, number, layer.ffn_gain, step.format)
    if layer.has_pool or layer.has_router:
        scale_by(normalise_floats(step, number), layer.ffn_gain, step.width)
