"""The stages of a step, but for the mixers' own. Of each one's independent units, a thread runs `first` to `last`.

Each is compiled by itself, and only for a model that needs it. The step calls it through its address in `Step.jobs`.
"""

from bypath.backends.cpu.kernels import expert_cache, ffn, residual, routing
from bypath.backends.cpu.kernels.matmul import multiply
from bypath.backends.cpu.kernels.memory import Address, as_bytes
from bypath.backends.cpu.kernels.threads import call_job, run_job
from bypath.backends.cpu.sizes import LANES


def embed(step: Address, first: int, last: int, thread: int) -> None:
    for number in range(first, last):
        residual.embed(step, number)


def normalise(step: Address, first: int, last: int, thread: int) -> None:
    """The active tokens, into their operand rows."""
    for index in range(first, last):
        residual.normalise(step, step.active[index], step.norm_gain, step.norm_reader, step.norm_operands)


def project(step: Address, first: int, last: int, thread: int) -> None:
    """Pairs of tiles of `step.projection` times the active tokens' operand rows, into `step.product`."""
    projection, inputs = step.projection, (step.operands, step.operand_stride, step.active)
    first, last, stride = 2 * first, min(2 * last, projection.tiles), LANES * projection.tiles
    matrix, before = projection.matrices, 0  # the tiles of the matrices before this one
    while before < last:
        start, end = max(first - before, 0), min(last - before, matrix.tiles)
        if start < end:
            outputs = (as_bytes(step.product + (before + start) * LANES), 4 * stride, step.product_rows)
            multiply(matrix, step.weights, start, end, inputs, outputs, step.active_count, step.product_adds != 0)
        matrix, before = matrix[1], before + matrix.tiles
    if step.has_adapters:
        call_job(step.jobs.expand_projection, step, first, last, thread)
    for index in range(step.active_count if projection.has_bias else 0):
        row = step.product + (step.product_rows[index] * stride + first * LANES)
        residual.add_to(row, projection.bias + first * LANES, (last - first) * LANES)


def expand(step: Address, first: int, last: int, thread: int) -> None:
    ffn.expand(step, first, last, step.scratch[thread])


def contract(step: Address, first: int, last: int, thread: int) -> None:
    ffn.contract(step, 2 * first, 2 * last, step.scratch[thread])


def bypass(step: Address, first: int, last: int, thread: int) -> None:
    for index in range(first, last):
        residual.bypass(step, step.layers[step.layer], step.skipped[index])


def score_experts(step: Address, first: int, last: int, thread: int) -> None:
    routing.score_experts(step, step.layers[step.layer], first, last, step.scratch[thread])


def share_router(step: Address, first: int, last: int, thread: int) -> None:
    """Pairs of a router's tiles, for a lone token."""
    routing.multiply_router(step, step.asked, 2 * first, min(2 * last, step.asked.router.tiles), step.active, 1)


def guess_experts(step: Address, first: int, last: int, thread: int) -> None:
    routing.guess_experts(step, step.layers[step.layer + 1], first, last, step.scratch[thread])


def list_guesses(step: Address, first: int, last: int, thread: int) -> None:
    """One unit."""
    routing.list_guesses(step, step.layers[step.layer + 1])
    run_job(step, step.jobs.fetch_experts, 1, 0)


def stick(step: Address, first: int, last: int, thread: int) -> None:
    """One unit, since each token changes its successor's plan."""
    routing.stick_to_plans(step, step.layers[step.layer])


def group_experts(step: Address, first: int, last: int, thread: int) -> None:
    """One unit."""
    routing.record_use(step, step.layers[step.layer])
    ffn.group_experts(step, step.layers[step.layer])
    expert_cache.start_layer(step)
    run_job(step, step.jobs.fetch_experts, 1, 0)


def fetch_experts(step: Address, first: int, last: int, thread: int) -> None:
    """One unit."""
    expert_cache.fetch(step)


EVERY_MODELS = (embed, normalise, project, expand, contract)
