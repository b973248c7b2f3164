"""The caches of finished requests, kept so that a prompt which starts alike need not be read again."""

from typing import NamedTuple

import numpy as np

from bypath.engine.sequence import Sequence


class Kept(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    sequence: Sequence


class Recent:
    def __init__(self, most: int) -> None:
        self.most = most
        self._kept: list[Kept] = []  # the oldest first
        self.slots = 0

    def add(self, new: Kept) -> None:
        """A chat's turn replaces the one before, so that one long chat does not push the others out."""
        if self.most and new.sequence.fed:
            read = new.tokens[: new.sequence.fed]
            self._kept = [*(old for old in self._kept if not _continues(read, old)), new][-self.most :]
            self.slots = sum(int(kept.sequence.lengths.sum()) for kept in self._kept)

    def trim(self, slots: int) -> None:
        while self._kept and self.slots > slots:
            self.slots -= int(self._kept.pop(0).sequence.lengths.sum())

    def best(self, ids: list[int], sequence: Sequence, running: list[Kept]) -> tuple[int, Sequence] | None:
        """The most tokens of `ids` that `sequence` can borrow, and from where."""
        wanted = np.array(ids)
        offers = [
            (each.sequence.can_lend(sequence, _common_length(wanted, each.tokens)), each.sequence)
            for each in (*self._kept, *running)
        ]
        return max((offer for offer in offers if offer[0]), key=lambda offer: offer[0], default=None)


def _continues(tokens: list[int], old: Kept) -> bool:
    """Half of the answer is enough, since it came back as text and may have been tokenized differently."""
    length = (len(old.prompt) + len(old.tokens)) // 2
    return tokens[:length] == old.tokens[:length]


def _common_length(ids: np.ndarray, tokens: list[int]) -> int:
    length = min(len(ids), len(tokens))
    return int(np.append(ids[:length] != tokens[:length], True).argmax())
