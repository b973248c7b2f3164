"""The stages of a step. Each is a number of independent units, of which a thread runs `first` to `last`.

Each is compiled by itself, and only for a model that needs it. The step calls it through its address in `Step.jobs`.
"""

from bypath.backends.cpu.kernels import attention, ffn, pools, residual, routing
from bypath.backends.cpu.kernels.matmul import multiply
from bypath.backends.cpu.kernels.memory import Address, as_bytes
from bypath.backends.cpu.sizes import LANES


def embed(step: Address, first: int, last: int, thread: int) -> None:
    for number in range(first, last):
        residual.embed(step, number)


def normalise(step: Address, first: int, last: int, thread: int) -> None:
    """The active tokens, into their operand rows."""
    for index in range(first, last):
        residual.normalise(step, step.active[index], step.norm_gain, step.matrix.format)


def project(step: Address, first: int, last: int, thread: int) -> None:
    """Tiles of `step.matrix` times the active tokens' operand rows, into `step.product`."""
    inputs = (step.operands, step.operand_stride, step.active)
    outputs = (as_bytes(step.product + first * LANES), 4 * LANES * step.matrix.tiles, step.product_rows)
    multiply(step.matrix, step.weights, first, last, inputs, outputs, step.active_count, step.product_adds != 0)


def rotate(step: Address, first: int, last: int, thread: int) -> None:
    for index in range(first, last):
        attention.rotate_and_cache(step, step.layers[step.layer], step.active[index])


def attend(step: Address, first: int, last: int, thread: int) -> None:
    for unit in range(first, last):
        span, head = unit % step.span_count, unit // step.span_count
        attention.attend(step, step.layers[step.layer], span, head, step.scratch[thread])


def expand(step: Address, first: int, last: int, thread: int) -> None:
    ffn.expand(step, step.layers[step.layer], first, last, step.scratch[thread])


def contract(step: Address, first: int, last: int, thread: int) -> None:
    ffn.contract(step, first, last)


def bypass(step: Address, first: int, last: int, thread: int) -> None:
    for index in range(first, last):
        residual.bypass(step, step.layers[step.layer], step.skipped[index])


def score_experts(step: Address, first: int, last: int, thread: int) -> None:
    layer = step.layers[step.layer]
    for index in range(first, last):
        residual.scale_by(residual.normalise_floats(step, step.active[index]), layer.ffn_gain, step.width)
    routing.score_experts(step, layer, first, last, step.scratch[thread])


def stick(step: Address, first: int, last: int, thread: int) -> None:
    """One unit, since each token changes its successor's plan."""
    routing.stick_to_plans(step, step.layers[step.layer])


def group_experts(step: Address, first: int, last: int, thread: int) -> None:
    """One unit."""
    routing.record_use(step, step.layers[step.layer])
    ffn.group_experts(step, step.layers[step.layer])


def group_pool(step: Address, first: int, last: int, thread: int) -> None:
    """One unit."""
    ffn.group_pool(step, step.layers[step.layer])


def run_neurons(step: Address, first: int, last: int, thread: int) -> None:
    for unit in range(first, last):
        pools.run_neurons(step, step.layers[step.layer].pool, unit % step.planned_count, unit // step.planned_count)


def add_neurons(step: Address, first: int, last: int, thread: int) -> None:
    pools.add_neurons(step, first, last)


def make_offsets(step: Address, first: int, last: int, thread: int) -> None:
    for layer in range(first, last):
        pools.make_offset(step, layer)


EVERY_MODELS = (embed, normalise, project, rotate, attend, expand, contract)
