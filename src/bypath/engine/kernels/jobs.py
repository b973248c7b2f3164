"""The stages of a step that threads can share. Each is a number of independent units."""

from bypath.engine.formats import LANES
from bypath.engine.kernels.attention import attend, rotate_and_cache
from bypath.engine.kernels.ffn import contract, expand
from bypath.engine.kernels.matmul import multiply
from bypath.engine.kernels.memory import Address, as_bytes, kernel
from bypath.engine.kernels.pools import add_responses, respond, settle
from bypath.engine.kernels.residual import add_to, bypass, embed, normalise, normalise_floats, scale_by

EMBED, INPUT_NORM, QKV, ROTATE, ATTEND, OUTPUT, FFN_NORM, EXPAND, CONTRACT, FINAL_NORM, HEAD = range(11)
RESPOND, SETTLE, BYPASS = range(11, 14)


@kernel
def run_units(step: Address, job: int, first: int, last: int, thread: int) -> None:
    layer, scratch = step.layers[step.layer], step.scratch[thread]
    operands, count = (step.operands, step.operand_stride, step.active), step.active_count
    if job == QKV:
        outputs = (as_bytes(step.qkv + first * LANES), 4 * LANES * layer.qkv.tiles, step.active)
        multiply(layer.qkv, first, last, operands, outputs, count, False)
    elif job == OUTPUT:
        outputs = (as_bytes(step.hidden + first * LANES), 4 * step.width, step.active)
        multiply(layer.output, first, last, operands, outputs, count, True)
    elif job == HEAD:
        outputs = (as_bytes(step.logits + first * LANES), 4 * LANES * step.head.tiles, step.counting)
        multiply(step.head, first, last, operands, outputs, count, False)
    elif job == EXPAND:
        expand(step, layer, first, last, scratch)
    elif job == CONTRACT:
        contract(step, layer, first, last)
        add_responses(step, first, last)
    else:
        for unit in range(first, last):
            if job == EMBED:
                embed(step, unit)
            elif job == INPUT_NORM:
                normalise(step, step.active[unit], layer.input_gain, layer.qkv.kind)
            elif job == ROTATE:
                rotate_and_cache(step, layer, step.active[unit])
            elif job == ATTEND:
                attend(step, layer, unit % step.span_count, unit // step.span_count, scratch)
            elif job == FFN_NORM:
                if step.biased:
                    add_to(step.hidden + step.active[unit] * step.width, layer.output_bias, step.width)
                normalise(step, step.active[unit], layer.ffn_gain, layer.gate_up.kind)
                if layer.pool.count:
                    scale_by(normalise_floats(step, step.active[unit]), layer.ffn_gain, step.width)
            elif job == RESPOND:
                respond(step, layer, unit % step.planned_count, unit // step.planned_count)
            elif job == SETTLE:
                settle(step, unit)
            elif job == BYPASS:
                bypass(step, layer, step.skipped[unit])
            else:
                normalise(step, step.active[unit], step.final_gain, step.head.kind)
