"""What the kinds of recurrent layer share: the order in which a step's tokens go through the states.

A state is large, so a sequence has only one, which its tokens change in place. It comes in independent *parts*, which
the threads share out. Drafts may be rejected, so they run on a copy of each part, and only their inputs are kept, in a
log after the state. The next step first replays those that were accepted.
"""

from numba import int64

from bypath.backends.cpu.kernels.memory import (
    Address,
    BytePointer,
    IntPointer,
    Struct,
    as_floats,
    bytes_at,
    kernel,
    struct_at,
)
from bypath.backends.cpu.kernels.threads import FLOAT_WORK, call_job, run_job
from bypath.backends.cpu.kernels.vectors import load, store
from bypath.backends.cpu.sizes import LANES

LOG_ROWS = 16  # more than a draft has tokens. The log has two such halves, since a step reads one and writes the other

Recurrent = Struct(
    "Recurrent",
    scan=int64,  # the address of the job below
    advance=int64,  # and of its kind's own, which takes the thread's `Visit` through the part `first`
    kind=BytePointer,  # that kind's own struct
    parts=int64,
    part_size=int64,  # in floats
    row_size=int64,  # of a token's inputs
    spare_at=int64,  # where a thread's scratch has room for a part
    snapshot_offset=int64,  # the bytes of the layers before it
    runs=IntPointer,  # where in `Step.active` each sequence's tokens start
)
recurrent_at = struct_at(Recurrent)


def mix(step: Address, first: int, last: int, thread: int) -> None:
    own, runs = recurrent_at(step.layers[step.layer].mixer), 0
    for index in range(step.active_count):
        token = step.tokens[step.active[index]]
        if not index or step.tokens[step.active[index - 1]].sequence is not token.sequence:
            own.runs[runs], runs = index, runs + 1
        if token.position >= token.sequence.settles:
            inputs = step.projected + step.active[index] * own.row_size
            _copy(_logged(step, own, token.sequence, token.sequence.log_half, token.position), inputs, own.row_size)
    own.runs[runs] = step.active_count
    run_job(step, own.scan, runs * own.parts, step.active_count * own.parts * own.part_size * 4 * FLOAT_WORK)


def scan(step: Address, first: int, last: int, thread: int) -> None:
    """A unit is one part of one sequence's state."""
    own, scratch = recurrent_at(step.layers[step.layer].mixer), step.scratch[thread]
    visit, size = scratch.visit, own.part_size
    for unit in range(first, last):
        run, part = own.runs + unit // own.parts, unit % own.parts
        start = step.tokens[step.active[run[0]]]
        sequence = start.sequence
        visit.state, visit.has_operand = _state(step, sequence) + part * size, 0
        for position in range(sequence.settled, start.position):
            visit.inputs = _logged(step, own, sequence, 1 - sequence.log_half, position)
            call_job(own.advance, step, part, part + 1, thread)
        for index in range(run[0], run[1]):
            number = step.active[index]
            token = step.tokens[number]
            if token.position == sequence.settles:
                _copy(scratch.floats + own.spare_at, visit.state, size)
                visit.state = scratch.floats + own.spare_at
            visit.inputs = step.projected + number * own.row_size
            visit.has_operand, visit.operand = 1, step.operands + number * step.operand_stride
            call_job(own.advance, step, part, part + 1, thread)
            if token.snapshot:
                _copy(as_floats(bytes_at(token.snapshot + own.snapshot_offset)) + part * size, visit.state, size)


@kernel
def _state(step: Address, sequence: Address) -> Address:
    return as_floats(bytes_at(sequence.states[step.layer]))


@kernel
def _logged(step: Address, own: Address, sequence: Address, half: int, position: int) -> Address:
    return _state(step, sequence) + (own.parts * own.part_size + (half * LOG_ROWS + position % LOG_ROWS) * own.row_size)


@kernel
def _copy(target: Address, source: Address, size: int) -> None:
    for at in range(0, size, LANES):
        store(target + at, load(source + at))
