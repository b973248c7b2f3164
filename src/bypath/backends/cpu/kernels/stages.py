"""The two stages that every part of a layer begins or ends with, shared out between the threads."""

from bypath.backends.cpu.kernels.memory import Address, kernel
from bypath.backends.cpu.kernels.threads import FLOAT_WORK, ROW_WORK, run_job
from bypath.backends.cpu.sizes import LANES, RANKS_AT_ONCE


@kernel
def for_each_token(step: Address, job: int) -> None:
    """A job that makes a pass or two over each active token's row."""
    run_job(step, job, step.active_count, step.active_count * step.width * ROW_WORK)


@kernel
def normalise(step: Address, gain: Address, reader: Address, operands: Address) -> None:
    """`reader` is the format that the result is for."""
    step.norm_gain, step.norm_reader, step.norm_operands = gain, reader, operands
    for_each_token(step, step.jobs.normalise)


@kernel
def project(step: Address, projection: Address, product: Address, rows: Address, adds: bool) -> None:
    step.projection, step.product, step.product_rows, step.product_adds = projection, product, rows, adds
    if step.has_adapters:
        ranks = step.active_count * projection.count * step.most_rank
        run_job(step, step.jobs.shrink_projection, ranks // RANKS_AT_ONCE, ranks * projection.columns * FLOAT_WORK)
    pairs = (projection.tiles + 1) // 2
    run_job(step, step.jobs.project, pairs, step.active_count * projection.tiles * LANES * projection.columns)
