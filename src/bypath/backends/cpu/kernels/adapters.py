"""The jobs that add each token's own adapter to the products of the base. Only an engine with adapters compiles them.

An update has two halves. *Shrinking* takes a matrix's input down to a few ranks, in a job before the product.
*Expanding* takes those up to its outputs, on the thread that has just computed them. A token's sums have one order,
whoever shares its step.
"""

from collections.abc import Callable

from llvmlite import ir

from bypath.backends.cpu.kernels.ffn import DOWN, TILES_PER_BLOCK, UP
from bypath.backends.cpu.kernels.isa import FLOATS, I8, INTS
from bypath.backends.cpu.kernels.memory import Address, BytePointer, as_floats, kernel, primitive, read, read_soon
from bypath.backends.cpu.kernels.threads import FLOAT_WORK, run_job
from bypath.backends.cpu.kernels.vectors import Lanes, Vector, filled, hadamard, load, multiply_add, store, total
from bypath.backends.cpu.sizes import BLOCK, LANES, RANKS_AT_ONCE

AHEAD_BYTES = 2048  # of the prefetch, since an update is too short for the CPU to learn that it is a stream


def shrink_projection(step: Address, first: int, last: int, thread: int) -> None:
    """A unit is a few ranks of one matrix, for one active token."""
    projection, each = step.projection, step.most_rank // RANKS_AT_ONCE
    for item in range(first // each, -(-last // each)):
        number, matrix = step.active[item // projection.count], projection.matrices[item % projection.count]
        operand, ranks = step.operands + number * step.operand_stride, step.ranks + item * step.most_rank
        _shrink_operand(step, matrix, number, 0, operand, ranks, first - item * each, last - item * each, thread)


def expand_projection(step: Address, first: int, last: int, thread: int) -> None:
    """Tiles, counted through its matrices."""
    projection, before = step.projection, 0
    for which in range(projection.count):
        matrix = projection.matrices[which]
        start, end = max(first - before, 0), min(last - before, matrix.tiles)
        for index in range(step.active_count if start < end else 0):
            row = step.product + (step.product_rows[index] * projection.tiles + before + start) * LANES
            ranks = step.ranks + (index * projection.count + which) * step.most_rank
            _expand(_update(step, step.active[index], matrix.number), 0, ranks, start, end, row)
        before += matrix.tiles


def start_groups(step: Address, first: int, last: int, thread: int) -> None:
    """One unit. It shrinks for the gates and ups of all groups if `first` is GATE, and else for the selected downs."""
    step.shrinks_downs, units, work = first == DOWN, 0, 0
    for index in range(step.selection_count if step.shrinks_downs else step.group_count):
        group = step.groups[step.selection[index] if step.shrinks_downs else index]
        items = group.count if step.shrinks_downs else 2 * group.count
        units, work = units + items, work + items * (group.swiglu.down.columns if step.shrinks_downs else step.width)
    run_job(step, step.jobs.shrink_groups, units * step.most_rank // RANKS_AT_ONCE, work * step.most_rank * FLOAT_WORK)


def shrink_groups(step: Address, first: int, last: int, thread: int) -> None:
    """A unit is a few ranks of one matrix, for one member of a group."""
    each, matrices = step.most_rank // RANKS_AT_ONCE, 1 if step.shrinks_downs else 2
    for index in range(step.selection_count if step.shrinks_downs else step.group_count):
        group = step.groups[step.selection[index] if step.shrinks_downs else index]
        swiglu, items = group.swiglu, group.count * matrices
        for item in range(max(first, 0) // each, min(-(-last // each), items)):
            which, member = DOWN if step.shrinks_downs else item // group.count, item % group.count
            matrix, number = (
                swiglu.down if which == DOWN else swiglu.up if which == UP else swiglu.gate,
                group.tokens[member],
            )
            operand = (
                group.inner + member * swiglu.operand_bytes
                if which == DOWN
                else group.inputs + number * step.operand_stride
            )
            ranks, start = _group_ranks(step, group, member, which), item * each
            _shrink_operand(
                step, matrix, number, _expert(step, group), operand, ranks, first - start, last - start, thread
            )
        first, last = first - items * each, last - items * each


def expand_gates(step: Address, first: int, last: int, thread: int) -> None:
    """Inner blocks of the thread's group, whose gates and ups are in its scratch."""
    scratch = step.scratch[thread]
    group, size = scratch.group, BLOCK * (last - first)
    for which in range(DOWN):
        matrix = group.swiglu.up if which == UP else group.swiglu.gate
        for member in range(group.count):
            update, ranks = _update(step, group.tokens[member], matrix.number), _group_ranks(step, group, member, which)
            row = scratch.floats + (2 * member + which) * size
            _expand(update, _expert(step, group), ranks, first * TILES_PER_BLOCK, last * TILES_PER_BLOCK, row)


def expand_down(step: Address, first: int, last: int, thread: int) -> None:
    """Tiles, for the thread's group."""
    group = step.scratch[thread].group
    for member in range(group.count):
        number, ranks = group.tokens[member], _group_ranks(step, group, member, DOWN)
        row = group.outputs + (number * step.width + first * LANES)
        _expand(_update(step, number, group.swiglu.down.number), _expert(step, group), ranks, first, last, row)


def update_router(step: Address, number: int, matrix: int, thread: int) -> None:
    """Both halves, for one token's row of `normed`. It adds to the thread's `row`."""
    update, ranks = _update(step, number, matrix), step.ranks + number * step.most_rank
    _shrink(update, 0, step.normed + number * step.width, ranks, 0, update.rank // RANKS_AT_ONCE)
    _expand(update, 0, ranks, 0, update.tiles, step.scratch[thread].row)


@kernel
def _update(step: Address, number: int, matrix: int) -> Address:
    return step.tokens[number].sequence.updates[matrix]


@kernel
def _expert(step: Address, group: Address) -> int:
    return max(0, group.expert - step.layers[step.layer].first_expert)


@kernel
def _group_ranks(step: Address, group: Address, member: int, which: int) -> Address:
    return step.ranks + (3 * (group.first_member + member) + which) * step.most_rank


@kernel
def _shrink_operand(
    step: Address,
    matrix: Address,
    number: int,
    expert: int,
    operand: Address,
    ranks: Address,
    first: int,
    last: int,
    thread: int,
) -> None:
    """The input is the one that the base's matrix gets, rounding included. This undoes `store_operand`."""
    update, size, inputs = (
        _update(step, number, matrix.number),
        matrix.format.operand_block_bytes,
        step.scratch[thread].floats,
    )
    first, last = max(first, 0), min(last, update.rank // RANKS_AT_ONCE)
    for block in range(matrix.columns // BLOCK if first < last else 0):
        stored = operand + block * size
        low, high = _load(stored, 0, size == 4 * BLOCK), _load(stored, LANES, size == 4 * BLOCK)
        if size != 4 * BLOCK:
            low, high = low * as_floats(stored + BLOCK)[0], high * as_floats(stored + BLOCK)[0]
        if matrix.format.rotated:
            low, high = hadamard(low, high)
        store(inputs + block * BLOCK, low)
        store(inputs + (block * BLOCK + LANES), high)
    _shrink(update, expert, inputs, ranks, first, last)


@kernel
def _shrink(update: Address, expert: int, inputs: Address, ranks: Address, first: int, last: int) -> None:
    columns, is_float = update.columns, update.is_float != 0
    for rank in range(first * RANKS_AT_ONCE, last * RANKS_AT_ONCE, RANKS_AT_ONCE):
        weights = update.lora_a + (expert * update.rank + rank) * columns * (4 if is_float else 1)
        a = b = c = d = filled(0)
        for column in range(0, columns, LANES):
            x, at = load(inputs + column), RANKS_AT_ONCE * column
            read_soon(weights + at, AHEAD_BYTES)
            a = multiply_add(_load(weights, at, is_float), x, a)
            b = multiply_add(_load(weights, at + LANES, is_float), x, b)
            c = multiply_add(_load(weights, at + 2 * LANES, is_float), x, c)
            d = multiply_add(_load(weights, at + 3 * LANES, is_float), x, d)
        scales = update.scales + (expert * update.rank + rank)
        ranks[rank], ranks[rank + 1] = total(a) * scales[0], total(b) * scales[1]
        ranks[rank + 2], ranks[rank + 3] = total(c) * scales[2], total(d) * scales[3]


@kernel
def _expand(update: Address, expert: int, ranks: Address, first: int, last: int, row: Address) -> None:
    """The tile `first` is added at the start of `row`."""
    count, is_float = update.rank, update.is_float != 0
    for tile in range(first, last if count else first):
        weights = update.lora_b + (expert * update.tiles + tile) * count * LANES * (4 if is_float else 1)
        a = b = filled(0)
        for rank in range(0, count, RANKS_AT_ONCE):
            at = rank * LANES
            read_soon(weights + at, AHEAD_BYTES)
            a = multiply_add(_load(weights, at, is_float), filled(ranks[rank]), a)
            b = multiply_add(_load(weights, at + LANES, is_float), filled(ranks[rank + 1]), b)
            a = multiply_add(_load(weights, at + 2 * LANES, is_float), filled(ranks[rank + 2]), a)
            b = multiply_add(_load(weights, at + 3 * LANES, is_float), filled(ranks[rank + 3]), b)
        outputs = row + (tile - first) * LANES
        store(outputs, load(outputs) + (a + b))


@kernel
def _load(numbers: Address, at: int, is_float: bool) -> Lanes:
    return load(as_floats(numbers) + at) if is_float else _load_bytes(numbers + at)


@primitive(Vector, BytePointer)
def _load_bytes(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.sitofp(builder.sext(read(builder, address, ir.VectorType(I8, LANES)), INTS), FLOATS)


JOBS: tuple[Callable[..., None], ...] = (
    shrink_projection,
    expand_projection,
    start_groups,
    shrink_groups,
    expand_gates,
    expand_down,
    update_router,
)
