"""Picks an expert for a prompt, by naive Bayes over its tokens and a few marks of its form.

Each expert has its own counts in its own folder, and nothing is fitted across them. So adding or removing one needs
neither the others' data nor any training.
"""

import math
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
FIELD = 2**24  # above any token's id
PRIOR_FEATURES = 1000  # each expert is taken to have seen this many more, spread as in all of them together


class Counts(NamedTuple):
    """Of one expert's prompts."""

    ids: np.ndarray  # of features, rising
    prompts: np.ndarray  # how many held each of those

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


def read_features(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """Its tokens in lower case, each once. Then how it starts and ends, its length and its capitals, which tell apart
    kinds of request that have the same words. Stored counts depend on these numbers.
    """
    words = text[:READ_CHARACTERS].split()
    if not (ids := tokenizer.encode(" " + " ".join(words).casefold(), add_special_tokens=False).ids) or not words:
        return np.zeros(0, np.int64)
    is_capital, last = words[0][0].isupper(), words[-1][-1]
    marks = [
        *((ids[0], 0), (ids[0], ids[:2][-1]), (ids[0], is_capital), (is_capital, 0)),
        *((ids[-1], 0), (0 if last.isalnum() else ord(last), 0), (int(2 * math.log2(len(ids))), 0)),
        (min(3, sum(word[0].isupper() for word in words[1:])), 0),
    ]
    return np.unique(
        [*ids, *((kind * FIELD + first) * FIELD + second for kind, (first, second) in enumerate(marks, 1))]
    )


def choose(experts: list[Counts], ids: np.ndarray) -> int:
    """A feature that no expert has seen says nothing. With no other, the expert that has seen most is chosen."""
    shares, sizes = np.stack([each.shares(ids) for each in experts]), np.array([each.prompts.sum() for each in experts])
    shares = shares[:, shares.any(0)]
    smoothed = (shares * sizes[:, None] + PRIOR_FEATURES * shares.mean(0)) / (sizes[:, None] + PRIOR_FEATURES)
    return int(np.log(smoothed).sum(1).argmax() if shares.size else sizes.argmax())
