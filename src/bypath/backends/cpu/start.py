"""Starting a model within the limit on memory: the division, the compiling and the packing."""

from collections.abc import Sequence
from typing import NamedTuple

from bypath.backends.cpu.adapters import needs_of
from bypath.backends.cpu.budget import (
    COMPILER_BYTES,
    KERNEL_BYTES,
    TOKENIZER_BYTES,
    USABLE_SHARE,
    Budget,
    divide_memory,
    packing_bytes,
    refusal,
)
from bypath.backends.cpu.expert_cache import native_functions
from bypath.backends.cpu.formats import AS_STORED, UNSTORED, weight_format
from bypath.backends.cpu.ggml.base import GgmlFormat
from bypath.backends.cpu.kernels import forward
from bypath.backends.cpu.kernels.compiled import Task, compiles_elsewhere, compiling, missing_tasks
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.packed import PackedModel
from bypath.backends.cpu.store import Store
from bypath.checkpoint import mxfp4
from bypath.checkpoint.adapters.adapter import Adapter
from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.quantised import stored_weights
from bypath.checkpoint.snapshot import Snapshot
from bypath.engine.config import EngineConfig
from bypath.errors import UsageError, log
from bypath.machine import free_memory, resident_memory, usable_cores

MOST_COMPILERS = 4


class Start(NamedTuple):
    budget: Budget
    threads: int
    tasks: list[Task]  # that have yet to be compiled
    compilers: int  # how many processes do so at once
    packs_meanwhile: bool
    peak_bytes: int  # of all the processes together, until the model is ready
    reads_bypass_page_cache: bool


def weight_names(folder: Snapshot, config: EngineConfig) -> tuple[str, str]:
    """The name of the weights' format as users know it, and as the packer does."""
    stored = stored_weights(folder) or (mxfp4.NAME if folder_architecture(folder).mxfp4_banks() else None)
    # Whoever chose a GGUF file of floats over its Q8_0 should get at least that precision.
    weights = (stored or ("int8r" if folder.is_gguf else "int8")) if config.weights is None else config.weights
    return weights, AS_STORED if weights == stored else weight_format(weights).name


def expected_layout(folder: Snapshot, config: EngineConfig) -> tuple[Layout, bool]:
    """Of a model whose weights need not be here yet; and whether it has to be packed."""
    name, packing = weight_names(folder, config)
    if folder.is_gguf or folder.has_weights:
        store = Store(folder, packing)
        return store.layout, store.needs_packing
    architecture, stored = folder_architecture(folder), dict[str, str]()
    if name == mxfp4.NAME:
        name, stored = UNSTORED, dict.fromkeys(architecture.mxfp4_banks(), mxfp4.GGML_TYPE)
    return Layout(architecture.config.spec(), name if packing == AS_STORED else packing, stored), True


def plan_start(folder: Snapshot, config: EngineConfig, layout: Layout, needs_packing: bool) -> Start:
    threads = min(config.threads or usable_cores(), usable_cores())  # more could only take turns
    tasks = missing_tasks([forward.enter, *native_functions(layout)], layout.jobs, layout.formats)
    elsewhere = len(tasks) * compiles_elsewhere()
    # Compiling here adds about half of what a new process takes, and that memory stays.
    held, free = resident_memory() + COMPILER_BYTES // 2 * (len(tasks) > elsewhere), free_memory()
    process = held + KERNEL_BYTES + (folder / "tokenizer.json").is_file() * TOKENIZER_BYTES * layout.spec.vocab
    packing = KERNEL_BYTES + packing_bytes(layout) if needs_packing or layout.in_place else 0
    starting = held + max(packing, COMPILER_BYTES * bool(elsewhere))
    budget = divide_memory(layout, config, threads, process, free, starting)

    # GGUF's types are packed by the very routines that are being compiled.
    packs_meanwhile = needs_packing and not any(isinstance(each, GgmlFormat) for each in layout.formats)
    packs_meanwhile &= usable_cores() > 1 and held + packing + COMPILER_BYTES <= budget.limit
    fitting = (budget.limit - held - packing * packs_meanwhile) // COMPILER_BYTES
    compilers = min(elsewhere, max(1, min(fitting, usable_cores() - packs_meanwhile, MOST_COMPILERS)))
    compiling_bytes = COMPILER_BYTES * compilers
    peak = held + (packing + compiling_bytes if packs_meanwhile else max(packing, compiling_bytes))
    return Start(budget, threads, tasks, compilers, packs_meanwhile, peak, bypasses_page_cache(layout, budget, free))


def bypasses_page_cache(layout: Layout, budget: Budget, free: int) -> bool:
    """A page cache that cannot hold the experts would only push the other weights out, and cost a copy."""
    return USABLE_SHARE * free - layout.resident_bytes - budget.most_expert_bytes < layout.all_expert_bytes


def checked(start: Start, config: EngineConfig) -> Start:
    if start.budget.limit < start.budget.least:
        raise UsageError(refusal(start.budget, config))
    return start


def start_model(folder: Snapshot, config: EngineConfig, adapters: Sequence[Adapter]) -> tuple[PackedModel, Start]:
    store = Store(folder, weight_names(folder, config)[1])
    if adapters:
        store.layout.add_adapters(needs_of(adapters, store.layout))
    start = checked(plan_start(folder, config, store.layout, store.needs_packing), config)
    if start.budget.is_short:
        log.warning("This model needs more memory than is free, so it will be slow.")
    log.info(start.budget.describe(store.layout))
    may_stay_in_memory = start.budget.least_expert_bytes == store.layout.all_expert_bytes and not config.expert_bytes
    with compiling(start.tasks, start.compilers) as wait:
        if not start.packs_meanwhile:
            wait()
        model = store.open(may_stay_in_memory)
    model.layout = store.layout  # one that was packed just now has read its own back, which knows of no adapters
    if start.reads_bypass_page_cache:
        model.bypass_page_cache()
    return model, start
