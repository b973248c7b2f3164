"""Picks an expert for a prompt, by naive Bayes over the tokens that it holds.

Each expert has its own counts in its own folder, and nothing is fitted across them. So adding or removing one needs
neither the others' data nor any training.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save
from tokenizers import Tokenizer

from bypath.errors import UsageError

COUNTS = "planner.safetensors"
READ_CHARACTERS = 2000  # of a prompt's start
PRIOR_TOKENS = 1000  # each expert is taken to have seen this many more, spread as in all of them together


class Counts(NamedTuple):
    """Of one expert's prompts."""

    ids: np.ndarray  # rising
    prompts: np.ndarray  # how many held each of those tokens

    @classmethod
    def of(cls, prompts: Iterable[np.ndarray]) -> Self:
        return cls(*np.unique(np.concatenate([np.zeros(0, np.int64), *prompts]), return_counts=True))

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            counts = cls(**load((folder / COUNTS).read_bytes()))
        except (OSError, SafetensorError, TypeError) as error:
            raise UsageError(f"{folder} has no whole {COUNTS}, so the plan cannot choose it. Copy it again.") from error
        return counts

    def to_bytes(self) -> bytes:
        return save(self._asdict())

    def shares(self, ids: np.ndarray) -> np.ndarray:
        found = np.zeros(len(ids))
        _, ours, theirs = np.intersect1d(self.ids, ids, assume_unique=True, return_indices=True)
        found[theirs] = self.prompts[ours] / max(1, self.prompts.sum())
        return found


def read_tokens(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """Each once. Neither letter case nor spacing counts."""
    words = " " + " ".join(text[:READ_CHARACTERS].casefold().split())
    return np.unique(np.array(tokenizer.encode(words, add_special_tokens=False).ids, np.int64))


def choose(experts: list[Counts], ids: np.ndarray) -> int:
    """A token that no expert has seen says nothing. With no other, the expert that has seen most is chosen."""
    shares, sizes = np.stack([each.shares(ids) for each in experts]), np.array([each.prompts.sum() for each in experts])
    shares = shares[:, shares.any(0)]
    smoothed = (shares * sizes[:, None] + PRIOR_TOKENS * shares.mean(0)) / (sizes[:, None] + PRIOR_TOKENS)
    return int(np.log(smoothed).sum(1).argmax() if shares.size else sizes.argmax())
