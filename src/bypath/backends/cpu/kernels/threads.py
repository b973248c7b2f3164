"""Sharing a job between threads, with no fork and join.

Thread 0 posts a job's tasks on a board, and whoever is awake claims them, thread 0 included. Nobody waits for a thread
that holds no task, so one that is asleep, late or descheduled costs only its help.
"""

from llvmlite import ir
from numba import boolean, int64, none

from bypath.backends.cpu.kernels.isa import I32, I64, TARGET, call
from bypath.backends.cpu.kernels.memory import ADDRESS, Address, IntPointer, kernel, primitive, typed
from bypath.backends.cpu.kernels.structs import Step

# Places on the board. Those that different threads write are a cache line apart.
UNCLAIMED, JOB, UNITS, TASKS, STEPPING, FINISHED, BOARD_SIZE = 0, 1, 2, 3, 4, 16, 32
# Work is counted in multiply-adds of the integer kernel. A task below the first is not worth a handover; one above the
# second is cut finer, so that a slow thread holds up less.
LEAST_TASK, LARGE_TASK = 20_000, 2_000_000
ROW_WORK, FLOAT_WORK = 32, 4  # what one number costs in a pass over a row, and one multiply-add of floats
SPINS_BEFORE_YIELD, SPINS_BEFORE_SLEEP = 256, 2048


@primitive(none, int64, Step, int64, int64, int64)
def call_job(builder: ir.IRBuilder, job: ir.Value, *arguments: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [ADDRESS, I64, I64, I64])
    builder.call(builder.inttoptr(job, signature.as_pointer()), arguments)


@primitive(int64, IntPointer)
def observe(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(typed(builder, address, I64), "acquire", 8)


@primitive(none, IntPointer, int64)
def publish(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, typed(builder, address, I64), "release", 8)


@primitive(boolean, IntPointer, int64)
def decrement_from(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    swap = builder.cmpxchg(typed(builder, address, I64), value, builder.sub(value, I64(1)), "acq_rel", "acquire")
    return builder.extract_value(swap, 1)


def _atomic(operation: str) -> Address:
    """A kernel that changes a number which other threads share, and returns what it was."""

    def emit(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
        return builder.atomic_rmw(operation, typed(builder, address, I64), value, "acq_rel")

    return primitive(int64, IntPointer, int64)(emit)


add, exchange = _atomic("add"), _atomic("xchg")


@primitive(none, int64)
def relax(builder: ir.IRBuilder, spins: ir.Value) -> None:
    """Spin at first, then offer the core to whoever else wants it."""
    with builder.if_else(builder.icmp_signed("<", spins, I64(SPINS_BEFORE_YIELD))) as (early, late):
        with early:
            if TARGET[0].startswith("x86"):
                call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        with late:
            call(builder, "sched_yield", I32)


@kernel
def _claim_and_run(step: Address, thread: int) -> bool:
    board = step.board
    left = observe(board + UNCLAIMED)
    if left and decrement_from(board + UNCLAIMED, left):
        # Read only now: the job cannot change while a task of it is held.
        units, tasks = board[UNITS], board[TASKS]
        call_job(board[JOB], step, units * (tasks - left) // tasks, units * (tasks - left + 1) // tasks, thread)
        add(board + FINISHED, 1)
    return left > 0


@kernel
def run_job(step: Address, job: int, units: int, work: int) -> None:
    """Run all the units of the job at this address, and return when they are done."""
    threads, board = step.threads, step.board
    tasks = min(units, work // LEAST_TASK, threads * max(1, min(8, work // (threads * LARGE_TASK))))
    if tasks <= 1 or threads == 1:
        call_job(job, step, 0, units, 0)
        return
    board[JOB], board[UNITS], board[TASKS], board[FINISHED] = job, units, tasks, 0
    publish(board + UNCLAIMED, tasks)
    while _claim_and_run(step, 0):
        pass
    spins = 0
    while observe(board + FINISHED) < tasks:
        relax(spins)
        spins += 1


@kernel
def assist(step: Address, thread: int) -> None:
    """Help with whatever is posted, until nothing has been for a while."""
    spins = 0
    while spins < SPINS_BEFORE_SLEEP or observe(step.board + STEPPING):
        if _claim_and_run(step, thread):
            spins = 0
        else:
            relax(spins)
            spins += 1
