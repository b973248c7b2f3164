"""One step: every token of it through the whole stack, in native code. A long one lets Python handle signals."""

from bypath.backends.cpu.kernels.ffn import DOWN, GATE, group_dense, place_inner, select_groups
from bypath.backends.cpu.kernels.memory import Address, bytes_at, kernel, struct_at
from bypath.backends.cpu.kernels.residual import apply_gates, select_tokens
from bypath.backends.cpu.kernels.stages import for_each_token, normalise, project
from bypath.backends.cpu.kernels.structs import Step
from bypath.backends.cpu.kernels.threads import (
    FLOAT_WORK,
    ROW_WORK,
    SPINS_BEFORE_SLEEP,
    STEPPING,
    assist,
    call_job,
    publish,
    relax,
    run_job,
)
from bypath.backends.cpu.sizes import BLOCK, LANES

LONG_STEP_TOKENS = 256  # a step with more returns to Python after each layer
GUESSING_TOKENS = 512  # so many choose nearly every expert
# Guessing costs a router's product, and a wrong guess costs a read. These are set against the cache's tallies.
LEAST_MISSES, LEAST_RIGHT_SHARE = 5, 0.5
FREE_GUESSES = 4  # that may be wrong, so that guessing starts again once the tallies have faded

_step_at = struct_at(Step)


def enter(address: int, thread: int) -> None:
    """Thread 0 runs the step, and the others assist."""
    step = _step_at(bytes_at(address))
    if thread:
        assist(step, thread)
        return
    publish(step.board + STEPPING, 1)
    if not step.resumes:
        step.layer, step.is_waiting, step.number = 0, 0, step.number + 1
        if step.embeds:
            run_job(step, step.jobs.embed, step.count, step.count * step.width * ROW_WORK)
        if step.layer_input_size:
            run_job(step, step.jobs.start_layer_inputs, 1, 0)
    if _run_layers(step):
        _predict(step)
    publish(step.board + STEPPING, 0)


@kernel
def _run_layers(step: Address) -> bool:
    """Return whether they are done."""
    while step.layer < step.layer_count:
        layer = step.layers[step.layer]
        if not step.is_waiting:
            select_tokens(step, layer)
            if layer.bypass.count:
                skipped = step.count - step.active_count
                run_job(step, step.jobs.bypass, skipped, skipped * layer.bypass.count * 2 * step.width * FLOAT_WORK)
            if step.layer > step.last_keeping_layer:
                _keep_predicting(step, step.active, step.active_count)
            if step.active_count:
                _mix(step, layer)
                _route(step, layer)
        if step.active_count:
            step.is_waiting = not _ffn(step)
            if step.is_waiting:
                return False
            if layer.has_output_norms:
                for_each_token(step, step.jobs.add_ffns)
            if layer.has_layer_input:
                run_job(step, step.jobs.run_layer_input, 1, 0)
            if layer.routed:
                apply_gates(step)
        step.layer += 1
        if step.count > LONG_STEP_TOKENS and step.layer < step.layer_count:
            return False
    return True


@kernel
def _mix(step: Address, layer: Address) -> None:
    normalise(step, layer.input_gain, layer.mixer_in.reader, step.operands)
    project(step, layer.mixer_in, step.projected, step.active, False)
    run_job(step, layer.mix, 1, 0)  # on this thread, which shares out the mixer's own jobs
    if layer.has_output_norms:
        project(step, layer.mixer_out, step.branch, step.active, False)
        for_each_token(step, step.jobs.add_mixer)
    else:
        project(step, layer.mixer_out, step.hidden, step.active, True)


@kernel
def _route(step: Address, layer: Address) -> None:
    """Group the tokens by what they run, and start the reads of what is missing."""
    if layer.has_router:
        for_each_token(step, step.jobs.score_experts)
        run_job(step, step.jobs.stick, 1, 0)
    if step.layer == step.last_keeping_layer:
        _keep_predicting(step, step.active, step.active_count)
    group_dense(step, layer)
    if layer.experts:
        run_job(step, step.jobs.group_experts, 1, 0)
    if layer.has_router and step.layer + 1 < step.layer_count and layer[1].has_router:
        _guess(step, step.expert_cache)
    normalise(step, layer.ffn_gain, layer.ffn_reader, step.operands)
    if layer.has_expert_norms:
        normalise(step, layer.expert_input_gain, layer.expert_reader, step.expert_operands)
    place_inner(step)
    if step.has_adapters:
        call_job(step.jobs.start_groups, step, GATE, 0, 0)


@kernel
def _guess(step: Address, cache: Address) -> None:
    """Ask the next layer's router now, so that the disk has work while this layer runs."""
    pays = cache.misses > LEAST_MISSES and cache.right_guesses >= LEAST_RIGHT_SHARE * (
        cache.read_guesses - FREE_GUESSES
    )
    # A prompt's tokens run no expert of the last layer.
    if pays and (step.layer + 2 < step.layer_count or step.tokens[step.count // 2].predicts):
        step.guessing_count = count = min(step.active_count, GUESSING_TOKENS)
        run_job(step, step.jobs.guess_experts, count, count * step.width * ROW_WORK)
        run_job(step, step.jobs.list_guesses, 1, 0)


@kernel
def _ffn(step: Address) -> bool:
    """Run the groups as they arrive. Return False if a read has failed, or takes too long to wait for here."""
    width, spins = step.width, 0
    while True:
        blocks, token_blocks = select_groups(step, True)
        run_job(step, step.jobs.expand, blocks, 2 * token_blocks * BLOCK * width)
        token_blocks = select_groups(step, False)[1]
        if step.has_adapters:
            call_job(step.jobs.start_groups, step, DOWN, 0, 0)
        run_job(step, step.jobs.contract, width // BLOCK, token_blocks * BLOCK * width)
        step.groups_done += step.selection_count
        if step.groups_done == step.group_count:
            return True
        spins = 0 if blocks or token_blocks else spins + 1
        if step.expert_cache.failed_expert >= 0 or spins > SPINS_BEFORE_SLEEP:
            return False
        relax(spins)
        run_job(step, step.jobs.fetch_experts, 1, 0)


@kernel
def _keep_predicting(step: Address, numbers: Address, count: int) -> None:
    step.active_count = 0
    for index in range(count):
        if step.tokens[numbers[index]].predicts:
            step.active[step.active_count] = numbers[index]
            step.active_count += 1


@kernel
def _predict(step: Address) -> None:
    _keep_predicting(step, step.counting, step.count)
    if step.active_count:
        normalise(step, step.final_gain, step.head.reader, step.operands)
        project(step, step.head, step.logits, step.counting, False)
        if step.logit_cap:
            vectors = step.active_count * step.head.tiles
            run_job(step, step.jobs.cap_logits, vectors, vectors * LANES * ROW_WORK)
