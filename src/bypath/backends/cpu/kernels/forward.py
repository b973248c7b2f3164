"""One step: every token of it through the whole stack, in one native call unless an expert has to be read first."""

from numba import types

from bypath.backends.cpu.kernels import jobs
from bypath.backends.cpu.kernels.attention import find_spans
from bypath.backends.cpu.kernels.ffn import make_groups, select_groups
from bypath.backends.cpu.kernels.memory import ADDRESS, Address, kernel, primitive
from bypath.backends.cpu.kernels.residual import apply_gates, select_tokens
from bypath.backends.cpu.kernels.routing import settle_experts
from bypath.backends.cpu.kernels.structs import MAKE_OFFSETS, RESUME, SLICES, START, Step
from bypath.backends.cpu.kernels.threads import STEPPING, assist, publish, run_job
from bypath.backends.cpu.sizes import BLOCK, LANES

# What other work costs, in the multiply-adds of the integer kernel.
ROW_WORK, ATTENTION_WORK, FLOAT_WORK = 32, 8, 4

_step_at = primitive(Step, types.int64)(lambda builder, address: builder.inttoptr(address, ADDRESS))


def enter(address: int, thread: int) -> None:
    """Thread 0 runs the step's command, and the others assist."""
    step = _step_at(address)
    if thread:
        assist(step, thread)
        return
    publish(step.board + STEPPING, 1)
    if step.command == START:
        step.layer = 0
        run_job(step, jobs.EMBED, step.count, 4 * step.count * step.width * ROW_WORK)
    if step.command == MAKE_OFFSETS:
        run_job(step, jobs.OFFSETS, step.layer_count, step.layer_count * step.width * step.width)
    elif _run_layers(step, step.command == RESUME):
        _predict(step)
    publish(step.board + STEPPING, 0)


@kernel
def _run_layers(step: Address, resuming: bool) -> bool:
    """Return False to wait for experts. That happens at once on a miss, so that the reads overlap all other work."""
    while step.layer < step.layer_count:
        layer = step.layers[step.layer]
        if not resuming:
            select_tokens(step, layer)
            if layer.bypass.count:
                skipped = step.count - step.active_count
                run_job(step, jobs.BYPASS, skipped, skipped * layer.bypass.count * 2 * step.width * FLOAT_WORK)
            if step.active_count:
                _attention(step, layer)
                if not _route(step, layer):
                    return False
        if step.active_count:
            if not _ffn(step, layer):
                return False
            if layer.routed:
                apply_gates(step)
        step.layer, resuming = step.layer + 1, False
    return True


@kernel
def _attention(step: Address, layer: Address) -> None:
    count, width = step.active_count, step.width
    run_job(step, jobs.INPUT_NORM, count, count * width * ROW_WORK)
    run_job(step, jobs.QKV, layer.qkv.tiles, count * layer.qkv.tiles * LANES * width)
    run_job(step, jobs.ROTATE, count, 2 * count * width * ROW_WORK)
    slots = find_spans(step)
    run_job(step, jobs.ATTEND, step.span_count * step.kv_heads, slots * layer.output.columns * ATTENTION_WORK)
    run_job(step, jobs.OUTPUT, layer.output.tiles, count * layer.output.columns * width)


@kernel
def _route(step: Address, layer: Address) -> bool:
    """Group the tokens by what they run. Return whether all of that is in memory."""
    run_job(step, jobs.FFN_NORM, step.active_count, step.active_count * step.width * ROW_WORK)
    if layer.experts:
        settle_experts(step, layer)
    return make_groups(step, layer)


@kernel
def _ffn(step: Address, layer: Address) -> bool:
    """Run what is in memory. Return whether that was all."""
    width = step.width
    blocks, token_blocks = select_groups(step, True)
    run_job(step, jobs.EXPAND, blocks, 2 * token_blocks * BLOCK * width)
    planned = step.planned_count
    if planned:
        run_job(step, jobs.NEURONS, planned * SLICES, planned * layer.pool.chosen * 3 * width * FLOAT_WORK)
    token_blocks = select_groups(step, False)[1]
    run_job(step, jobs.CONTRACT, width // LANES, token_blocks * BLOCK * width)
    step.groups_done += step.selection_count
    return step.groups_done == step.group_count


@kernel
def _predict(step: Address) -> None:
    count = 0
    for number in range(step.count):
        if step.tokens[number].predicts:
            step.active[count] = number
            count += 1
    step.active_count = count
    if count:
        run_job(step, jobs.FINAL_NORM, count, count * step.width * ROW_WORK)
        run_job(step, jobs.HEAD, step.head.tiles, count * step.head.tiles * LANES * step.width)
