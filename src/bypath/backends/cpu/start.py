"""Starting a model within the limit on memory: the division, the compiling and the packing."""

from typing import NamedTuple

from bypath.backends.cpu import budget as sizes
from bypath.backends.cpu.budget import Budget, divide_memory, packing_bytes, refusal
from bypath.backends.cpu.expert_cache import native_functions
from bypath.backends.cpu.formats import AS_STORED, weight_format
from bypath.backends.cpu.ggml.base import GgmlFormat
from bypath.backends.cpu.kernels import forward
from bypath.backends.cpu.kernels.compiled import Task, compiling, missing_tasks
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.packed import PackedModel
from bypath.backends.cpu.store import Store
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
    stored = stored_weights(folder)
    weights = (stored or "int8") if config.weights is None else config.weights
    return weights, AS_STORED if weights == stored else weight_format(weights).name


def plan_start(layout: Layout, config: EngineConfig, has_tokenizer: bool, needs_packing: bool) -> Start:
    threads = min(config.threads or usable_cores(), usable_cores())  # more could only take turns
    held, free = resident_memory(), free_memory()
    process = held + sizes.KERNEL_BYTES + has_tokenizer * sizes.TOKENIZER_BYTES * layout.spec.vocab
    tasks = missing_tasks([forward.enter, *native_functions(layout)], layout.jobs, layout.formats)
    packing = sizes.KERNEL_BYTES + packing_bytes(layout) if needs_packing or layout.in_place else 0
    starting = held + max(packing, sizes.COMPILER_BYTES * bool(tasks))
    budget = divide_memory(layout, config, threads, process, free, starting)

    # GGUF's types are packed by the very routines that are being compiled.
    packs_meanwhile = needs_packing and not any(isinstance(each, GgmlFormat) for each in layout.formats)
    packs_meanwhile &= usable_cores() > 1 and held + packing + sizes.COMPILER_BYTES <= budget.limit
    fitting = (budget.limit - held - packing * packs_meanwhile) // sizes.COMPILER_BYTES
    compilers = max(1, min(fitting, usable_cores() - packs_meanwhile, MOST_COMPILERS))
    # A page cache that cannot hold the experts would only push the other weights out, and cost a copy.
    page_cache = sizes.USABLE_SHARE * free - layout.resident_bytes - budget.most_expert_bytes
    compilers_bytes = sizes.COMPILER_BYTES * min(compilers, len(tasks))
    peak = held + (packing + compilers_bytes if packs_meanwhile else max(packing, compilers_bytes))
    return Start(budget, threads, tasks, compilers, packs_meanwhile, peak, page_cache < layout.all_expert_bytes)


def start_model(folder: Snapshot, config: EngineConfig) -> tuple[PackedModel, Start]:
    store = Store(folder, weight_names(folder, config)[1])
    start = plan_start(store.layout, config, (folder / "tokenizer.json").is_file(), store.needs_packing)
    if start.budget.limit < start.budget.least:
        # A packed file is mapped, so the system can page it in and out. That is slow, but it works.
        if config.memory_bytes or config.context or store.layout.in_place:
            raise UsageError(refusal(start.budget, config))
        log.warning("This model's weights do not fit the free memory, so it will be slow.")
    log.info(start.budget.describe(store.layout))
    may_stay_in_memory = start.budget.least_expert_bytes == store.layout.all_expert_bytes and not config.expert_bytes
    with compiling(start.tasks, start.compilers) as wait:
        if not start.packs_meanwhile:
            wait()
        model = store.open(may_stay_in_memory)
    if start.reads_bypass_page_cache:
        model.bypass_page_cache()
    return model, start
