"""The prefix cache: the states of finished requests, so that a prompt which starts alike skips that prefill."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bypath.engine.backend import Backend, SequenceState
from bypath.engine.request import Request

USUAL_ENTRIES = 64


class Entry(NamedTuple):
    tokens: np.ndarray
    prompt_length: int
    state: SequenceState
    slots: int


class PrefixCache:
    def __init__(self, backend: Backend, most_entries: int) -> None:
        self.backend, self.most_entries = backend, most_entries
        self._entries: list[Entry] = []  # the oldest first
        self.slots = 0

    def add(self, request: Request, state: SequenceState) -> None:
        """Take over the state of a request that has ended.

        A chat's turn replaces the one before, so that one long chat does not push the others out.
        """
        if not self.most_entries or not state.computed:
            return self.backend.free(state)
        new = Entry(np.array(request.tokens), len(request.prompt), state, int(state.kv_lengths.sum()))
        others = [old for old in self._entries if not _continues(new.tokens[: state.computed], old)]
        self._keep([*others, new][-self.most_entries :])

    def trim(self, slots: int) -> None:
        """Drop the oldest entries until the rest fit."""
        while self._entries and self.slots > slots:
            self._keep(self._entries[1:])

    def fill(self, state: SequenceState, ids: list[int], running: Iterable[Request]) -> int:
        """Copy into a new `state` what is known of `ids`, here or in a running request. Return how many tokens."""
        if not self.most_entries:
            return 0
        wanted = np.array(ids)
        sources = [(entry.tokens, entry.state) for entry in self._entries]
        sources += [(np.array(each.tokens), each.state) for each in running if each.state and each.state.computed]
        offers = [(min(_common_length(wanted, tokens), source.computed), source) for tokens, source in sources]
        # The longest match may have run under another plan, and then the backend turns it down.
        for common, source in sorted(offers, key=lambda offer: -offer[0]):
            if common and (copied := self.backend.copy_prefix(source, state, common)):
                return copied
        return 0

    def _keep(self, entries: list[Entry]) -> None:
        before, self._entries = self._entries, entries
        self.slots = sum(entry.slots for entry in entries)
        kept = {id(entry) for entry in entries}
        for entry in before:
            if id(entry) not in kept:
                self.backend.free(entry.state)


def _continues(tokens: np.ndarray, old: Entry) -> bool:
    """Half of the answer is enough, since it came back as text and may have been tokenized differently."""
    length = (old.prompt_length + len(old.tokens)) // 2
    return np.array_equal(tokens[:length], old.tokens[:length])


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
