"""The prefix cache: the states of finished requests, so that a prompt which starts alike skips that prefill."""

from collections.abc import Hashable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from bypath.engine.backend import Backend, SequenceState
from bypath.engine.request import Request

USUAL_ENTRIES = 64


class Entry(NamedTuple):
    tokens: np.ndarray
    prompt_length: int
    state: SequenceState
    nbytes: int
    scope: Hashable
    chat_key: int | None


class PrefixCache:
    def __init__(self, backend: Backend, most_entries: int) -> None:
        self.backend, self.most_entries = backend, most_entries
        self._entries: list[Entry] = []  # the next to go is first
        self.nbytes = 0
        self.block = 1  # a match that ends within another request's prompt counts in whole blocks of this many tokens

    def add(self, request: Request, state: SequenceState) -> None:
        """Take over the state of a request that has ended.

        A chat's turn replaces the one before, so that one long chat does not push the others out. If the template has
        rewritten that turn's answer, another request may still want it, so it is only the first to go.
        """
        if not self.most_entries or not state.computed:
            return self.backend.free(state)
        key = request.chat_keys[-1] if request.chat_keys else None
        new = Entry(np.array(request.tokens), len(request.prompt), state, state.nbytes, request.cache_scope, key)
        earlier_turns = set(request.chat_keys[:-1])
        others = [old for old in self._entries if not _continues(new, old)]
        others.sort(
            key=lambda old: not (old.scope == new.scope and (old.chat_key in earlier_turns or _extends(new, old)))
        )
        self._keep([*others, new][-self.most_entries :])

    def trim(self, nbytes: int) -> None:
        """Drop entries until the rest fit."""
        while self._entries and self.nbytes > nbytes:
            self._keep(self._entries[1:])

    def fill(self, request: Request, running: Iterable[Request]) -> int:
        """Copy into its new state what is known of its prompt, here or in a running request. Return how many tokens."""
        if not self.most_entries:
            return 0
        wanted, scope = np.array(request.prompt[:-1]), request.cache_scope  # the last token always runs, for its logits
        sources = [(entry.tokens, entry.prompt_length, entry.state) for entry in self._entries if entry.scope == scope]
        sources += [
            (np.array(each.tokens), len(each.prompt), each.state)
            for each in running
            if each.state and each.state.computed and each.cache_scope == scope
        ]
        offers = []
        for tokens, prompt_length, source in sources:
            common = _common_length(wanted, tokens)
            common -= common % self.block if common < prompt_length - 1 else 0
            offers.append((min(common, source.computed), source))
        # The longest match may have run under another plan, and then the backend turns it down.
        for common, source in sorted(offers, key=lambda offer: -offer[0]):
            if common and (copied := self.backend.copy_prefix(source, request.state, common)):
                return copied
        return 0

    def _keep(self, entries: list[Entry]) -> None:
        before, self._entries = self._entries, entries
        self.nbytes = sum(entry.nbytes for entry in entries)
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
