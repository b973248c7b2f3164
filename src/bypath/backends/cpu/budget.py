"""How memory is divided between the KV cache and the expert cache."""

import logging
from typing import NamedTuple

from bypath.backends.cpu.layout import Layout
from bypath.engine.config import EngineConfig
from bypath.errors import UsageError

log = logging.getLogger("bypath")

USABLE_SHARE = 0.85  # of the free memory; the rest is for a step's working memory, and for other programs
LEAST_KV_SHARE = 1 / 8  # of the free memory, which the KV cache keeps when the experts would take all


class Budget(NamedTuple):
    cache_bytes: int
    expert_slots: int
    reads_bypass_page_cache: bool


def divide_memory(layout: Layout, config: EngineConfig, free: int, context_bytes: int) -> Budget:
    """`context_bytes` is the KV cache of one full context."""
    all_experts = layout.expert_count * layout.expert_bytes
    if not all_experts:
        return Budget(config.cache_bytes or free // 2, 0, False)
    if config.expert_bytes and config.expert_bytes < layout.expert_bytes:
        raise UsageError(
            f"expert_bytes of {config.expert_bytes:,} cannot hold one expert. The least that would do is "
            f"{layout.expert_bytes:,} (--expert-mb {-(-layout.expert_bytes // 10**6)})."
        )
    room = int(USABLE_SHARE * free) - layout.resident_bytes
    beside_experts = room - min(all_experts, config.expert_bytes or all_experts)
    least_kv = min(int(LEAST_KV_SHARE * free), context_bytes)
    cache_bytes = config.cache_bytes or max(least_kv, min(free // 2, beside_experts))
    expert_bytes = config.expert_bytes or room - cache_bytes
    slots = min(layout.expert_count, max(1, expert_bytes // layout.expert_bytes))
    if slots < layout.expert_count and not config.expert_bytes:
        log.warning(
            f"The experts take {all_experts / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB of memory is free. "
            f"{slots * layout.expert_bytes / 1e6:,.0f} MB of them will be kept in memory, and the rest read from disk "
            "as tokens need them. expert_bytes (--expert-mb) sets that."
        )
    # A page cache that cannot hold the experts would only push the other weights out, and cost a copy.
    return Budget(cache_bytes, slots, room - slots * layout.expert_bytes < all_experts)
