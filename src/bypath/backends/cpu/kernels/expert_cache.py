"""Which experts are in memory: eviction, and the queue of reads. Only the step's first thread changes any of it.

A reader, in reader.py, touches just a slot's two counters, its error and its memory. So no lock is needed, and the
cache is whole whenever the step returns to Python.
"""

from numba import float32

from bypath.backends.cpu.kernels.memory import Address, bytes_at, kernel
from bypath.backends.cpu.kernels.reader import cache_at, wake_readers
from bypath.backends.cpu.kernels.threads import add, exchange, observe, publish

# An expert's score is in uses. The last token's count several times, and being in a plan more than any count.
RECENT_SCORE, PLANNED_SCORE, WANTED_SCORE = 7, 1e3, 1e6
TALLY_DECAY = 0.98  # with each layer


def want_only(address: int, expert: int) -> None:
    """For Python: an expert that is a whole model, or none if it is negative."""
    cache = cache_at(bytes_at(address))
    cache.wanted[0], cache.askers[0], cache.needed_count = expert, 0, expert >= 0
    update(cache, cache.needed_count, 0)


@kernel
def fetch(step: Address) -> None:
    """Ask for the experts that the layer has yet to run, in order, and then for those guessed for the next."""
    cache, count = step.expert_cache, 0
    for index in range(step.groups_done, step.group_count):
        group = step.groups[index]
        if group.expert >= 0:
            cache.wanted[count], cache.askers[count] = group.expert, group.first_token
            count += 1
    cache.needed_count = count
    for index in range(cache.guess_count):
        cache.wanted[count + index], cache.askers[count + index] = cache.guesses[index], cache.guessers[index]
    update(cache, count + cache.guess_count, step.layer)


@kernel
def start_layer(step: Address) -> None:
    """Tally the reads that the layer needs, and how the guesses for it turned out."""
    cache = step.expert_cache
    cache.misses, cache.right_guesses = cache.misses * TALLY_DECAY, cache.right_guesses * TALLY_DECAY
    cache.guess_count, cache.read_guesses = 0, cache.read_guesses * TALLY_DECAY
    for index in range(step.group_count):
        expert = step.groups[index].expert
        if expert >= 0 and cache.slot_of[expert] < 0:
            cache.misses += 1
        elif expert >= 0 and cache.slots[cache.slot_of[expert]].is_guess:
            cache.slots[cache.slot_of[expert]].is_guess = 0
            cache.misses, cache.right_guesses = cache.misses + 1, cache.right_guesses + 1


@kernel
def update(cache: Address, count: int, layer: int) -> None:
    """Give the first `count` of `wanted` their slots as far as there is room, and publish those that have arrived."""
    cache.clock += 1
    for rank in range(count):
        if cache.slot_of[cache.wanted[rank]] >= 0:
            slot = cache.slots[cache.slot_of[cache.wanted[rank]]]
            slot.wanted_at, slot.rank = cache.clock, rank
    for index in range(cache.queue_length):
        if cache.slots[cache.queue[index]].wanted_at != cache.clock:
            _cancel(cache, cache.slots[cache.queue[index]])

    queued, started, has_room = 0, 0, True
    for rank in range(count):
        expert = cache.wanted[rank]
        if cache.slot_of[expert] < 0 and has_room:
            has_room = _start(cache, rank, layer)
            started += has_room
        if cache.slot_of[expert] >= 0:
            slot = cache.slots[cache.slot_of[expert]]
            if observe(slot.unfinished):
                publish(cache.queue + queued, cache.slot_of[expert])
                queued += 1
            elif slot.has_failed:
                cache.failed_expert = expert
                _evict(cache, slot)
            else:
                cache.addresses[expert] = slot.address
    # A reader that looked while the queue moved up may have missed an entry, so every change wakes them.
    has_changed, cache.queue_length = started or queued != cache.queue_length, queued
    publish(cache.shared_length, queued)
    if has_changed and queued:
        wake_readers(cache, started)


@kernel
def _start(cache: Address, rank: int, layer: int) -> bool:
    expert = cache.wanted[rank]
    bank = cache.banks[cache.bank_of[expert]]
    index = _least_useful(cache, bank.pool, rank, layer)
    if index < 0:
        return False
    slot, load = cache.slots[index], cache.loads[cache.load_count]
    _evict(cache, slot)
    bank.pool.touched = max(bank.pool.touched, index - bank.pool.first + 1)
    cache.slot_of[expert], cache.load_count = index, cache.load_count + 1
    load.expert, load.token, load.bytes = expert, cache.askers[rank], bank.read_bytes
    slot.expert, slot.bank, slot.member, slot.load, slot.has_failed = expert, bank, expert - bank.first, load, 0
    slot.wanted_at, slot.rank, slot.is_guess = cache.clock, rank, rank >= cache.needed_count
    cache.read_guesses += slot.is_guess
    publish(slot.unfinished, bank.read_count)
    publish(slot.unclaimed, bank.read_count)
    return True


@kernel
def _least_useful(cache: Address, pool: Address, rank: int, layer: int) -> int:
    """The slot to read into, or -1. An expert that is needed may take the place of one that is wanted later."""
    best, least = -1, float32(2 * WANTED_SCORE)
    for index in range(pool.first, pool.first + pool.usable):
        slot = cache.slots[index]
        if slot.expert < 0:
            score = float32(-1)
        elif slot.wanted_at != cache.clock:
            # The further off an expert's layer is, the longer its slot would stand idle.
            use, layers_off = cache.use[slot.expert], slot.bank.layer - layer
            layers_off += cache.layers if layers_off <= 0 else 0
            score = float32((use.uses + RECENT_SCORE * use.recent_uses) / layers_off + PLANNED_SCORE * use.planned)
        elif rank < min(slot.rank, cache.needed_count):
            score = float32(WANTED_SCORE - slot.rank)
        else:
            continue
        if score < least and not observe(slot.unfinished):
            best, least = index, score
            if slot.expert < 0:
                break
    return best


@kernel
def _cancel(cache: Address, slot: Address) -> None:
    """Withdraw the reads that have not begun. The slot is free once the others have ended."""
    withdrawn = exchange(slot.unclaimed, 0)
    if withdrawn:
        slot.load.bytes -= slot.load.bytes * withdrawn // slot.bank.read_count
        add(slot.unfinished, -withdrawn)
        _evict(cache, slot)
    slot.is_guess = 0


@kernel
def _evict(cache: Address, slot: Address) -> None:
    if slot.expert >= 0:
        cache.addresses[slot.expert], cache.slot_of[slot.expert], slot.expert = 0, -1, -1
