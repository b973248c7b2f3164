"""One step: every token of it through the whole stack, in one native call."""

from numba import types

from bypath.engine.formats import BLOCK, LANES
from bypath.engine.kernels import jobs
from bypath.engine.kernels.attention import find_spans
from bypath.engine.kernels.ffn import group_by_part
from bypath.engine.kernels.memory import ADDRESS, Address, kernel, primitive
from bypath.engine.kernels.residual import apply_gates, select_tokens
from bypath.engine.kernels.structs import SLICES, Step
from bypath.engine.kernels.threads import STEPPING, assist, publish, share

# What other work costs, in the multiply-adds of the integer kernel.
ROW_WORK, ATTENTION_WORK, FLOAT_WORK = 32, 8, 4

_step_at = primitive(Step, types.int64)(lambda builder, address: builder.inttoptr(address, ADDRESS))


@kernel
def _block(step: Address, layer: Address) -> None:
    count, width = step.active_count, step.width
    row_work = count * width * ROW_WORK
    share(step, jobs.INPUT_NORM, count, row_work)
    share(step, jobs.QKV, layer.qkv.tiles, count * layer.qkv.tiles * LANES * width)
    share(step, jobs.ROTATE, count, 2 * row_work)
    slots = find_spans(step)
    share(step, jobs.ATTEND, step.span_count * step.kv_heads, slots * layer.output.columns * ATTENTION_WORK)
    share(step, jobs.OUTPUT, layer.output.tiles, count * layer.output.columns * width)
    share(step, jobs.FFN_NORM, count, row_work)
    blocks, token_blocks = group_by_part(step, layer)
    share(step, jobs.EXPAND, blocks, 2 * token_blocks * BLOCK * width)
    if step.planned_count:
        share(
            step, jobs.RESPOND, step.planned_count * SLICES, step.planned_count * layer.chosen * 3 * width * FLOAT_WORK
        )
    share(step, jobs.CONTRACT, width // LANES, token_blocks * BLOCK * width)


def enter(address: int, thread: int) -> None:
    """Thread 0 leads a step; the others assist."""
    step = _step_at(address)
    if thread:
        assist(step, thread)
        return
    if not step.count:
        share(step, jobs.SETTLE, step.layer_count, step.layer_count * step.width * step.width)
        return
    publish(step.board + STEPPING, 1)
    share(step, jobs.EMBED, step.count, 4 * step.count * step.width * ROW_WORK)
    for number in range(step.layer_count):
        layer, step.layer = step.layers[number], number
        select_tokens(step, layer)
        if layer.bypass.count:
            skipped = step.count - step.active_count
            share(step, jobs.BYPASS, skipped, skipped * layer.bypass.count * 2 * step.width * FLOAT_WORK)
        if step.active_count:
            _block(step, layer)
            if layer.routed:
                apply_gates(step)

    count = 0
    for number in range(step.count):
        if step.tokens[number].predicts:
            step.active[count] = number
            count += 1
    step.active_count = count
    if count:
        share(step, jobs.FINAL_NORM, count, count * step.width * ROW_WORK)
        share(step, jobs.HEAD, step.head.tiles, count * step.head.tiles * LANES * step.width)
    publish(step.board + STEPPING, 0)
