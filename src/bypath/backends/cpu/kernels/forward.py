"""One step: every token of it through the whole stack, in one native call unless an expert has to be read first."""

from numba import types

from bypath.backends.cpu.kernels.ffn import group_dense, place_inner, select_groups
from bypath.backends.cpu.kernels.memory import ADDRESS, Address, kernel, primitive
from bypath.backends.cpu.kernels.residual import apply_gates, select_tokens
from bypath.backends.cpu.kernels.structs import Step
from bypath.backends.cpu.kernels.threads import FLOAT_WORK, ROW_WORK, STEPPING, assist, publish, run_job
from bypath.backends.cpu.sizes import BLOCK, LANES

_step_at = primitive(Step, types.int64)(lambda builder, address: builder.inttoptr(address, ADDRESS))


def enter(address: int, thread: int) -> None:
    """Thread 0 runs the step, and the others assist."""
    step = _step_at(address)
    if thread:
        assist(step, thread)
        return
    publish(step.board + STEPPING, 1)
    if not step.resumes:
        step.layer, step.number = 0, step.number + 1
        run_job(step, step.jobs.embed, step.count, step.count * step.width * ROW_WORK)
    if _run_layers(step, step.resumes != 0):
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
                run_job(step, step.jobs.bypass, skipped, skipped * layer.bypass.count * 2 * step.width * FLOAT_WORK)
            if step.active_count:
                _mix(step, layer)
                if not _route(step, layer):
                    return False
        if step.active_count:
            if not _ffn(step):
                return False
            if layer.routed:
                apply_gates(step)
        step.layer, resuming = step.layer + 1, False
    return True


@kernel
def _normalise(step: Address, gain: Address, reader: Address) -> None:
    """`reader` is a matrix that the result is for."""
    step.norm_gain, step.norm_reader = gain, reader
    run_job(step, step.jobs.normalise, step.active_count, step.active_count * step.width * ROW_WORK)


@kernel
def _project(step: Address, projection: Address, product: Address, rows: Address, adds: bool) -> None:
    step.projection, step.product, step.product_rows, step.product_adds = projection, product, rows, adds
    tiles = projection.matrix.tiles
    run_job(step, step.jobs.project, tiles, step.active_count * tiles * LANES * projection.matrix.columns)


@kernel
def _mix(step: Address, layer: Address) -> None:
    _normalise(step, layer.input_gain, layer.mixer_in.matrix)
    _project(step, layer.mixer_in, step.projected, step.active, False)
    run_job(step, layer.mix, 1, 0)  # on this thread, which shares out the mixer's own jobs
    _project(step, layer.mixer_out, step.hidden, step.active, True)


@kernel
def _route(step: Address, layer: Address) -> bool:
    """Group the tokens by what they run. Return whether all of that is in memory."""
    _normalise(step, layer.ffn_gain, layer.ffn_reader)
    if layer.has_router:
        run_job(step, step.jobs.score_experts, step.active_count, step.active_count * step.width * ROW_WORK)
        run_job(step, step.jobs.stick, 1, 0)
    group_dense(step, layer)
    if layer.experts:
        run_job(step, step.jobs.group_experts, 1, 0)
    return place_inner(step)


@kernel
def _ffn(step: Address) -> bool:
    """Run what is in memory. Return whether that was all."""
    width = step.width
    blocks, token_blocks = select_groups(step, True)
    run_job(step, step.jobs.expand, blocks, 2 * token_blocks * BLOCK * width)
    token_blocks = select_groups(step, False)[1]
    run_job(step, step.jobs.contract, width // LANES, token_blocks * BLOCK * width)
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
        _normalise(step, step.final_gain, step.head.matrix)
        _project(step, step.head, step.logits, step.counting, False)
