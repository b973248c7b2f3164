"""Choosing the next token. Only the candidates that top-k or top-p may keep are ever sorted."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from bypath.errors import check_integer, check_number

FIRST_CANDIDATES, GROWTH = 64, 8


class Sampler:
    """Temperature, then top-k, then top-p. Each request has its own, so that neighbours do not share random numbers."""

    def __init__(
        self, temperature: float = 0, top_k: int | None = None, top_p: float | None = None, seed: int | None = None
    ) -> None:
        check_number("temperature", temperature)
        if top_k is not None:
            check_integer("top_k", top_k)
        if top_p is not None:
            check_number("top_p", top_p, positive=True, most=1)
        if seed is not None:
            check_integer("seed", seed, least=0)
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p or 1
        self.random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        if self.temperature < 1e-6:
            return int(logits.argmax())
        ids = best_places(logits, self.top_k) if self.top_k else None
        kept = logits if ids is None else logits[ids]
        weights = np.exp((kept - kept.max()) / np.float32(self.temperature))
        if self.top_p < 1:
            nucleus = _nucleus(weights, self.top_p)
            ids, weights = nucleus if ids is None else ids[nucleus], weights[nucleus]
        bounds = weights.cumsum(dtype=np.float64)
        choice = min(int(bounds.searchsorted(self.random.random() * bounds[-1], "right")), len(bounds) - 1)
        return choice if ids is None else int(ids[choice])


@dataclass(frozen=True)
class Penalties:
    frequency: float = 0  # OpenAI's two are subtracted, and count only the tokens that were made
    presence: float = 0
    repetition: float = 1  # transformers' divides, and counts the prompt too
    bias: dict[int, float] = field(default_factory=dict)

    def around(self, sample: Callable[[np.ndarray], int], prompt: Iterable[int]) -> Callable[[np.ndarray], int]:
        if self == Penalties():
            return sample
        made, seen = Counter[int](), set(prompt)

        def penalised(logits: np.ndarray) -> int:
            logits = logits.copy()
            if self.repetition != 1:
                ids = list(seen)
                logits[ids] *= np.where(logits[ids] > 0, 1 / self.repetition, self.repetition)
            logits[list(made)] -= self.frequency * np.array(list(made.values())) + self.presence
            logits[list(self.bias)] += list(self.bias.values())
            token = sample(logits)
            made[token] += 1
            seen.add(token)
            return token

        return penalised


def best_places(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest, largest first."""
    places = values.argpartition(-count)[-count:] if count < len(values) else np.arange(len(values))
    return places[np.lexsort((places, -values[places]))]


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The fewest places whose weights reach `share` of the total."""
    wanted, count = share * weights.sum(dtype=np.float64), FIRST_CANDIDATES
    while True:
        places = best_places(weights, count)
        sums = weights[places].cumsum(dtype=np.float64)
        if sums[-1] >= wanted or count >= len(weights):
            return places[: sums.searchsorted(wanted) + 1]
        count *= GROWTH
