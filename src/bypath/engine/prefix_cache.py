"""The prefix cache: the states of finished requests, so that a prompt which starts alike skips that prefill."""

from collections.abc import Hashable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from bypath.engine.backend import Backend, SequenceState
from bypath.engine.request import Request
from bypath.engine.snapshots import GENERATION_PROMPT_TOKENS, SnapshotPlanner

USUAL_ENTRIES = 64
# A next turn takes over an entry from this size on. A smaller one is quick to copy, and may serve another request too.
HANDED_OVER_BYTES = 2**26


class Entry(NamedTuple):
    tokens: np.ndarray
    prompt_length: int
    state: SequenceState
    scope: Hashable
    chat_key: int | None = None


class PrefixCache:
    def __init__(self, backend: Backend, most_entries: int) -> None:
        self.backend, self.most_entries = backend, most_entries
        self.entries: list[Entry] = []  # the next to go is first
        self.nbytes, self.snapshots = 0, SnapshotPlanner(backend.cache_cost)
        self.block = 1  # a match that ends within another request's prompt counts in whole blocks of this many tokens

    def add(self, request: Request, state: SequenceState) -> None:
        """Take over the state of a request that has ended.

        A chat's turn replaces the one before, so that one long chat does not push the others out. If the template has
        rewritten that turn's answer, another request may still want it, so it is only the first to go.
        """
        if not self.most_entries or not state.computed:
            return self.backend.free(state)
        state.keep_snapshots([at for at in state.snapshots if at <= state.computed])
        key = request.chat_keys[-1] if request.chat_keys else None
        new = Entry(np.array(request.tokens), len(request.prompt), state, request.scope, key)
        earlier_turns = set(request.chat_keys[:-1])
        others = [old for old in self.entries if not _continues(new, old)]
        others.sort(
            key=lambda old: not (old.scope == new.scope and (old.chat_key in earlier_turns or _extends(new, old)))
        )
        self._keep([*others, new][-self.most_entries :])

    def trim(self, nbytes: int, newest_bytes: int = 0) -> None:
        """Until the entries fit, the oldest gives up its snapshots and then goes.

        The newest alone may take `newest_bytes`, since a long chat's next turn would otherwise read it all again.
        """
        while self.entries:
            if (excess := self.nbytes - max(nbytes, newest_bytes * (len(self.entries) == 1))) <= 0:
                return
            # The newest gives up its own only if that lets the others stay.
            least = sum(entry.state.nbytes - self._spare_bytes(entry.state) for entry in self.entries)
            thinned = self.entries if least <= nbytes else self.entries[:-1] or self.entries
            has_thinned = any(self._thin(entry, excess) for entry in thinned)
            self._keep(self.entries[0 if has_thinned else 1 :])

    def fill(self, request: Request, running: Iterable[Request]) -> int:
        """Copy into its new state what is known of its prompt, here or in a running request. Return how many tokens."""
        if not self.most_entries:
            return 0
        wanted, scope = np.array(request.prompt[:-1]), request.scope  # the last token always runs, for its logits
        sources = [entry for entry in self.entries if entry.scope == scope]
        sources += [
            Entry(np.array(each.tokens), len(each.prompt), each.state, scope)
            for each in running
            if each.state and each.state.computed and each.scope == scope
        ]
        offers = [(self._reusable(source, wanted), source) for source in sources]
        # The longest match may have run under another plan, and then the backend turns it down.
        for common, source in sorted(offers, key=lambda offer: -offer[0]):
            others = [entry for entry in self.entries if entry is not source]
            is_next_turn = source.prompt_length - GENERATION_PROMPT_TOKENS <= common and source.prompt_length < len(
                request.prompt
            )
            is_last_use = is_next_turn and len(others) < len(self.entries) and source.state.nbytes >= HANDED_OVER_BYTES
            if common and (copied := self.backend.copy_prefix(source.state, request.state, common, is_last_use)):
                self._keep(others if is_last_use else self.entries)
                return copied
        return 0

    def restore(self, entry: Entry) -> None:
        """One that was saved, as the oldest."""
        self._keep([entry, *self.entries])

    def _reusable(self, source: Entry, wanted: np.ndarray) -> int:
        common = _common_length(wanted, source.tokens)
        if common < source.prompt_length - 1:
            # A match of all its messages tells no more than one of its whole prompt.
            start = self.snapshots.next_turns_start(source.tokens[: source.prompt_length])
            common = max(common - common % self.block, start * (common >= start))
        return source.state.reachable(min(common, source.state.computed))

    def _spare_bytes(self, state: SequenceState) -> int:
        """Of all its snapshots but one."""
        cost = self.backend.cache_cost
        return max(0, cost.of_snapshots(state.snapshots, state.computed) - cost.snapshot_bytes)

    def _thin(self, entry: Entry, excess: int) -> bool:
        """Return whether it gave any up. With no snapshot at all it would be worth little, so the last one stays."""
        state, before = entry.state, entry.state.snapshots
        if len(before) > 1:
            room = max(0, self.backend.cache_cost.of_snapshots(before, state.computed) - excess)
            prompt = entry.tokens[: entry.prompt_length].tolist()
            state.keep_snapshots(self.snapshots.thinned(before, prompt, state.computed, room, least=1))
        return state.snapshots != before

    def _keep(self, entries: list[Entry]) -> None:
        before, self.entries = self.entries, entries
        self.nbytes = sum(entry.state.nbytes for entry in entries)
        kept = {id(entry) for entry in entries}
        for entry in before:
            if id(entry) not in kept:
                self.backend.free(entry.state)


def chat_keys(messages: Iterable[dict[str, Any]]) -> list[int]:
    """For `Request.chat_keys`. A later turn is known by its messages, whatever a template makes of them."""
    turns = ((each["role"], str(each.get("content") or "")) for each in messages)
    return list(accumulate(turns, lambda before, turn: hash((before, turn)), initial=0))[1:]


def _extends(new: Entry, old: Entry) -> bool:
    length = old.prompt_length
    return new.prompt_length > length and np.array_equal(new.tokens[:length], old.tokens[:length])


def _continues(new: Entry, old: Entry) -> bool:
    """Half of the answer is enough, since it came back as text and may have been tokenized differently."""
    length = (old.prompt_length + len(old.tokens)) // 2
    return new.scope == old.scope and np.array_equal(new.tokens[: min(length, new.state.computed)], old.tokens[:length])


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
