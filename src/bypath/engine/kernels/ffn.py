"""The FFN: a shared part and the experts in use. Tokens that share a part share the read of its weights."""

from bypath.engine.formats import BLOCK, LANES
from bypath.engine.kernels.matmul import multiply
from bypath.engine.kernels.memory import Address, as_bytes, kernel
from bypath.engine.kernels.operands import store_operand
from bypath.engine.kernels.pools import record_activations, record_input
from bypath.engine.kernels.vectors import Lanes, exp, filled, load, store, unzip

TILES_PER_BLOCK = 2 * BLOCK // LANES  # gate and up rows for one block of the inner width


@kernel
def group_by_part(step: Address, layer: Address) -> tuple[int, int]:
    """List the parts that the active tokens use. Return their inner blocks, and the sum of tokens times blocks.

    Parts come in the order of their numbers, so a token adds its experts up in one order whatever its neighbours chose.
    """
    part_of = step.part_of  # first each part's count of tokens, then its place in the list
    part_of[0] = step.active_count if layer.down.columns else 0
    parts = 2 if layer.pool.count else 1 + step.experts
    for number in range(1, parts):
        part_of[number] = 0
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        for choice in range(step.experts_per_plan):
            part_of[1 + token.sequence.experts[choice]] += 1
        if layer.pool.count and token.position < token.sequence.prompt_length:
            part_of[1] += 1

    count = members = blocks = work = 0
    for number in range(parts):
        tokens = part_of[number]
        if tokens:
            part, own_blocks = step.parts[count], layer.down[number].columns // BLOCK
            part.number, part.count, part.inner = number, 0, step.inner + work * BLOCK * 4
            part.tokens, part.weights = step.part_tokens + members, step.part_weights + members
            part_of[number] = count
            count, members, blocks, work = count + 1, members + tokens, blocks + own_blocks, work + tokens * own_blocks
    step.part_count, step.planned_count = count, 0

    for index in range(step.active_count):
        sequence = step.tokens[step.active[index]].sequence
        if layer.down.columns:
            _join(step.parts[0], step.active[index], 1.0)
        for choice in range(step.experts_per_plan):
            _join(step.parts[part_of[1 + sequence.experts[choice]]], step.active[index], sequence.weights[choice])
        if layer.pool.count:
            _join_pool(step, layer, step.active[index])
    return blocks, work


@kernel
def _join(part: Address, token: int, weight: float) -> None:
    part.tokens[part.count], part.weights[part.count] = token, weight
    part.count += 1


@kernel
def _join_pool(step: Address, layer: Address, number: int) -> None:
    """A prompt's token runs the whole pool as one more part; a later one reads its plan's neurons."""
    token = step.tokens[number]
    if token.position < token.sequence.prompt_length:
        _join(step.parts[step.part_of[1]], number, 1.0)
        record_input(step, layer, number)
    else:
        step.planned[step.planned_count] = number
        step.planned_count += 1


@kernel
def _swiglu(tiles: Address) -> Lanes:
    gate, up = unzip(load(tiles), load(tiles + LANES))
    return gate / (exp(gate * -1) + 1) * up


@kernel
def expand(step: Address, layer: Address, first: int, last: int, scratch: Address) -> None:
    """Inner blocks `first` to `last`, counted through all parts: gate, up, activation and quantising in one pass."""
    stride = 2 * BLOCK
    for index in range(step.part_count):
        part = step.parts[index]
        gate_up, down = layer.gate_up[part.number], layer.down[part.number]
        inputs, outputs = (
            (step.operands, step.operand_stride, part.tokens),
            (as_bytes(scratch.floats), 4 * stride, step.counting),
        )
        blocks = down.columns // BLOCK
        for block in range(max(first, 0), min(last, blocks)):
            tiles = min(TILES_PER_BLOCK, gate_up.tiles - block * TILES_PER_BLOCK)
            multiply(
                gate_up, block * TILES_PER_BLOCK, block * TILES_PER_BLOCK + tiles, inputs, outputs, part.count, False
            )
            for member in range(part.count):
                row, weight = scratch.floats + member * stride, part.weights[member]
                for padding in range(tiles, TILES_PER_BLOCK):
                    store(row + padding * LANES, filled(0))
                low, high = _swiglu(row) * weight, _swiglu(row + BLOCK) * weight
                store_operand(down.kind, part.inner + member * down.columns * 4, block, low, high)
                if layer.pool.count and part.number:
                    record_activations(layer, step.tokens[part.tokens[member]], block * BLOCK, low)
                    record_activations(layer, step.tokens[part.tokens[member]], block * BLOCK + LANES, high)
        first, last = first - blocks, last - blocks


@kernel
def contract(step: Address, layer: Address, first: int, last: int) -> None:
    """Tiles `first` to `last` of every part's down projection, added into the residual stream."""
    for index in range(step.part_count):
        part = step.parts[index]
        down = layer.down[part.number]
        outputs = (as_bytes(step.hidden + first * LANES), 4 * step.width, part.tokens)
        multiply(down, first, last, (part.inner, 4 * down.columns, step.counting), outputs, part.count, True)
