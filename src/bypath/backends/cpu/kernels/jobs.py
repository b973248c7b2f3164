"""The stages of a step, but for the mixers' own. Of each one's independent units, a thread runs `first` to `last`.

Each is compiled by itself, and only for a model that needs it. The step calls it through its address in `Step.jobs`.
"""

from bypath.backends.cpu.kernels import ffn, residual, routing
from bypath.backends.cpu.kernels.matmul import multiply
from bypath.backends.cpu.kernels.memory import Address, as_bytes
from bypath.backends.cpu.sizes import LANES


def embed(step: Address, first: int, last: int, thread: int) -> None:
    for number in range(first, last):
        residual.embed(step, number)


def normalise(step: Address, first: int, last: int, thread: int) -> None:
    """The active tokens, into their operand rows."""
    for index in range(first, last):
        residual.normalise(step, step.active[index], step.norm_gain, step.norm_reader.format)


def project(step: Address, first: int, last: int, thread: int) -> None:
    """Tiles of `step.projection` times the active tokens' operand rows, into `step.product`."""
    matrix, start = step.projection.matrix, first * LANES
    inputs, stride = (step.operands, step.operand_stride, step.active), LANES * matrix.tiles
    outputs = (as_bytes(step.product + start), 4 * stride, step.product_rows)
    multiply(matrix, step.weights, first, last, inputs, outputs, step.active_count, step.product_adds != 0)
    for index in range(step.active_count if step.projection.has_bias else 0):
        row = step.product + (step.product_rows[index] * stride + start)
        residual.add_to(row, step.projection.bias + start, (last - first) * LANES)


def expand(step: Address, first: int, last: int, thread: int) -> None:
    ffn.expand(step, first, last, step.scratch[thread])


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


EVERY_MODELS = (embed, normalise, project, expand, contract)
