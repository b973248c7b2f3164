"""One limit on the memory of the whole process, and how it is divided.

The KV cache and a step's working memory are taken only as they are used. Until then the experts may have them.
"""

import mmap
from bisect import bisect_right
from typing import NamedTuple

from bypath.backends.cpu.expert_cache import READERS, STAGING_BYTES, least_bytes
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.sequence import cache_cost, record_bytes
from bypath.backends.cpu.sizes import LANES
from bypath.backends.cpu.workspace import step_costs
from bypath.engine.adapters import MOST_LOADED
from bypath.engine.config import EngineConfig
from bypath.errors import UsageError
from bypath.machine import in_units

USABLE_SHARE = 0.85  # of the free memory, when no limit is set
# Measured on x86-64 Linux.
KERNEL_BYTES = 60 * 10**6  # that Numba and the compiled kernels add to a process
COMPILER_BYTES = 330 * 10**6  # of a process that compiles them
TOKENIZER_BYTES = 700  # for each token of the vocabulary, with sampling's arrays
MARGIN_BYTES = 24 * 10**6  # for what Python takes between two steps
PACKING_BYTES = 14  # for each weight of the matrix that is being packed

PAGED_KV_SHARE = 1 / 8  # of the free memory, when the weights alone would take all
EXPERTS_SHARE = 1 / 4  # of the room, which neither a context that was not set nor a long step takes from the experts
ADAPTERS_SHARE = 1 / 3  # of what is spare, for those beside the first
LEAST_CONTEXT, LEAST_STEP_TOKENS, LEAST_PREDICTIONS, MOST_PREDICTIONS = 512, 128, 8, 128
# A step reads each expert or routed block that any of its tokens runs. So longer steps share that between more tokens.
ROUTED_STEP_TOKENS, STEP_SHARE = 1024, 1 / 8  # the second is of the room


class Budget(NamedTuple):
    limit: int
    is_short: bool  # the limit is more than is free
    least: int  # the smallest limit that would do
    fixed_bytes: int  # the program, and the weights that are not experts
    work_bytes: int  # of a step of `step_tokens`
    cache_bytes: int  # for all sequences' states
    least_expert_bytes: int  # that are left when the KV cache is full
    most_expert_bytes: int  # while it is empty
    context: int
    step_tokens: int
    step_predictions: int
    adapter_slots: int

    def describe(self, layout: Layout) -> str:
        parts = [f"{in_units(layout.resident_bytes)} of weights"]
        if layout.banks:
            parts.append(
                f"up to {in_units(self.most_expert_bytes)} of the {in_units(layout.all_expert_bytes)} of experts"
            )
        if (adapters := layout.adapters).registered:
            parts.append(
                f"up to {self.adapter_slots} of {adapters.registered} adapters of {in_units(layout.adapters.nbytes)}"
            )
        shared = ", which the experts make room for" if self.least_expert_bytes < self.most_expert_bytes else ""
        cost = cache_cost(layout)
        tokens = cost.tokens_within(self.cache_bytes, self.context)
        return (
            f"Memory: at most {in_units(self.limit)}. It holds {' and '.join(parts)}.\n"
            f"Context: {tokens:,} tokens, in up to {in_units(self.cache_bytes)} of KV cache{shared}."
        )


def divide_memory(layout: Layout, config: EngineConfig, threads: int, process: int, free: int, starting: int) -> Budget:
    """`process` is the program's own bytes, and `starting` is the most that it holds before it runs the model.

    If the limit is too small, the budget is that of the least limit.
    """
    spec, all_experts = layout.spec, layout.all_expert_bytes
    if config.expert_bytes and config.expert_bytes < layout.expert_bytes:
        raise UsageError(
            f"expert_bytes of {config.expert_bytes:,} cannot hold one expert. The least that would do is "
            f"{layout.expert_bytes:,} (--expert-mb {-(-layout.expert_bytes // 10**6)})."
        )
    fixed = process + MARGIN_BYTES + layout.resident_bytes + layout.in_place * READERS * STAGING_BYTES
    token_work, prediction_work = step_costs(layout, threads)
    cost, records, slack = cache_cost(layout), record_bytes(layout), state_slack(layout)

    def state_bytes(tokens: int) -> int:
        return cost.most(tokens) + records * tokens + slack

    def with_snapshots(tokens: int) -> int:
        """A full context leaves the prefix cache room for two."""
        positions = [tokens // 2, tokens - 1] if config.cached_prefixes else []
        return state_bytes(tokens) + cost.of_snapshots(positions, tokens)

    least_work = LEAST_STEP_TOKENS * token_work + LEAST_PREDICTIONS * prediction_work
    least_state = state_bytes(config.context or min(LEAST_CONTEXT, spec.context))
    least_state = min(least_state, config.cache_bytes or least_state)
    least_experts = min(least_bytes(layout), config.expert_bytes or all_experts)
    adapters = layout.adapters
    least = fixed + least_work + least_state + least_experts + adapters.nbytes + adapters.loading_bytes
    limit = usable = process + int(USABLE_SHARE * free)
    if config.memory_bytes:  # which is a limit, and no reason to take more than there is
        limit = min(config.memory_bytes, max(process + free, least, starting))
    elif max(least, starting) > usable and not layout.in_place and (not config.context or least_state < free):
        # A packed file is mapped, so the system can page it. That is slow, but better than no run or no context.
        paged_state = max(least_state, min(int(PAGED_KV_SHARE * free), state_bytes(config.context or spec.context)))
        limit = max(usable, starting, least - least_state + paged_state)
    spare = max(0, limit - least)

    # A step gets a little more than its least, and the KV cache and the experts share the room that is left.
    for_step = int(STEP_SHARE * spare)
    predictions = min(MOST_PREDICTIONS, LEAST_PREDICTIONS + for_step // 4 // prediction_work)
    tokens = LEAST_STEP_TOKENS + for_step * 3 // 4 // token_work // LANES * LANES
    tokens = min(tokens, ROUTED_STEP_TOKENS if spec.experts("token_moe") or spec.routed_layers else LEAST_STEP_TOKENS)
    work = tokens * token_work + predictions * prediction_work
    slots = min(adapters.registered, MOST_LOADED, 1 + int(ADAPTERS_SHARE * spare) // max(1, adapters.nbytes))
    room = max(limit, least) - fixed - work - slots * adapters.nbytes - adapters.loading_bytes

    most_experts = min(all_experts, config.expert_bytes or all_experts, room - slack)
    kept = max(least_experts, min(most_experts, int(EXPERTS_SHARE * room)))
    wanted = min(with_snapshots(config.context or spec.context), room - kept)
    cache_bytes = min(config.cache_bytes or max(least_state, wanted, room - most_experts), room - least_experts)
    fitting = max(LEAST_CONTEXT, bisect_right(range(1, spec.context + 1), cache_bytes, key=with_snapshots))
    return Budget(
        limit=limit,
        is_short=limit > (process + free if config.memory_bytes else usable),
        least=max(least, starting),
        fixed_bytes=fixed,
        work_bytes=work,
        cache_bytes=cache_bytes,
        least_expert_bytes=min(most_experts, room - cache_bytes),
        most_expert_bytes=most_experts,
        context=config.context or min(spec.context, spec.context if config.cache_bytes else fitting),
        step_tokens=tokens,
        step_predictions=predictions,
        adapter_slots=slots,
    )


def state_slack(layout: Layout) -> int:
    """The most that a sequence holds in pages which it has only begun to fill."""
    return mmap.PAGESIZE * (4 + sum(mixer.open_pages for mixer in layout.mixers.values()))


def packing_bytes(layout: Layout) -> int:
    """What reading a matrix and laying it out holds at once. The embedding and the head go in small parts."""
    matrices = [matrix for matrix in layout.all_matrices if matrix not in (layout.head, layout.embedding)]
    if layout.in_place:
        return layout.resident_bytes + 3 * max(matrix.size for matrix in matrices)
    return PACKING_BYTES * max((matrix.tiles * LANES * matrix.columns for matrix in matrices), default=0)


def refusal(budget: Budget, config: EngineConfig) -> str:
    megabytes = -(-budget.least // 10**7) * 10 + 10  # the program's own size varies a little from start to start
    given = "The limit on memory is" if config.memory_bytes else "Most of the free memory would give the engine"
    task = f"with a context of {config.context:,} tokens" if config.context else "with the shortest context"
    remedy = "Ask for a shorter --context, or raise" if config.context else "Try a smaller model, or raise"
    return (
        f"{given} {in_units(budget.limit)}, which cannot hold this model {task}. The least that would do is "
        f"{megabytes:,} MB. {remedy} the limit: --memory {megabytes}MB."
    )
