"""Choosing the next token. Only the candidates that top-k or top-p may keep are ever sorted."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from bypath.errors import UsageError, check_integer, check_number, check_text

FIRST_CANDIDATES, GROWTH = 64, 8
MOST_CHOICES = 4096
MOST_PENALTY = 1e30  # so that a logit stays within float32

Sample = Callable[[np.ndarray], int]  # from a row of logits to a token


class SchemaError(UsageError):
    """A JSON schema that cannot be enforced."""


@dataclass(frozen=True)
class SamplingParams:
    """How to continue a prompt. docs/engine.md explains each field."""

    max_new_tokens: int = 64
    temperature: float = 0.0
    seed: int | None = None
    ignore_eos: bool = False
    _: KW_ONLY
    top_k: int | None = None
    top_p: float | None = None
    min_p: float = 0.0
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None
    n: int = 1
    logit_bias: Mapping[int, float] | None = None
    frequency_penalty: float = 0.0  # OpenAI's two are subtracted, and count only the tokens that were generated
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # transformers' divides, and counts the prompt too
    json_schema: dict[str, Any] | None = None
    expert: str | int | None = None  # an adapter's name, or the number of a model's own expert, in place of the plan

    def __post_init__(self) -> None:
        check_integer("max_new_tokens", self.max_new_tokens)
        check_integer("n", self.n, most=MOST_CHOICES)
        for name, least in (("seed", 0), ("top_k", 1), ("logprobs", 0)):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, least)
        check_number("temperature", self.temperature)
        check_number("top_p", 1 if self.top_p is None else self.top_p, positive=True, most=1)
        check_number("min_p", self.min_p, most=1)
        check_number("repetition_penalty", self.repetition_penalty, positive=True)
        _check_penalty("frequency_penalty", self.frequency_penalty)
        _check_penalty("presence_penalty", self.presence_penalty)
        if not isinstance(self.logit_bias, Mapping | None):
            raise UsageError(f"logit_bias must map token ids to numbers, not be a {type(self.logit_bias).__name__}.")
        for token, bias in (self.logit_bias or {}).items():
            check_integer("Each token id in logit_bias", token, least=0)
            _check_penalty("Each value in logit_bias", bias)
        if not isinstance(self.json_schema, dict | None):
            raise SchemaError(f"json_schema must be a dict, not a {type(self.json_schema).__name__}.")
        if isinstance(self.expert, bool) or not isinstance(self.expert, str | int | None):
            raise UsageError(f"expert must be a name, not {self.expert!r}.")
        is_list = isinstance(self.stop, Sequence) and all(isinstance(each, str) for each in self.stop)
        if self.stop is not None and not is_list:
            raise UsageError(f"stop must be a string or a list of strings, not {self.stop!r}.")
        check_text("".join(self.stop_strings))

    @property
    def stop_strings(self) -> list[str]:
        return [each for each in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if each]

    @cached_property
    def _bias(self) -> tuple[np.ndarray, np.ndarray]:
        bias = self.logit_bias or {}
        return np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)

    def cut_to(self, tokens: int) -> Self:
        """The same, with at most that many new tokens. `replace` would check a long logit_bias again."""
        cut = copy.copy(self)
        vars(cut).update(max_new_tokens=min(self.max_new_tokens, tokens), _bias=self._bias)
        return cut

    def sampler(self, choice: int = 0) -> Sample:
        """For one of the `n` continuations."""
        seed = None if self.seed is None else int(self.seed) + choice * 2**64
        return Sampler(self.temperature, self.top_k, self.top_p, seed, self.min_p)

    def penalised(self, sample: Sample, prompt: Iterable[int]) -> Sample:
        is_plain = not (self.logit_bias or self.frequency_penalty or self.presence_penalty)
        return sample if is_plain and self.repetition_penalty == 1 else Penalised(sample, self, prompt)


class Sampler:
    """Temperature, then top-k, top-p and min-p. Each request has its own, so neighbours share no random numbers."""

    def __init__(
        self,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        min_p: float = 0,
    ) -> None:
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p or 1, min_p
        self.random = np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray) -> int:
        if self.temperature < 1e-6:
            return int(logits.argmax())
        ids = top_indices(logits, self.top_k) if self.top_k else None
        kept = logits if ids is None else logits[ids]
        weights = np.exp((kept - kept.max()) / np.float32(self.temperature))
        if self.top_p < 1:
            nucleus = _nucleus(weights, self.top_p)
            ids, weights = nucleus if ids is None else ids[nucleus], weights[nucleus]
        if self.min_p:
            weights[weights < self.min_p] = 0  # the likeliest token's weight is 1
        bounds = weights.cumsum(dtype=np.float64)
        choice = min(int(bounds.searchsorted(self.random.random() * bounds[-1], "right")), len(bounds) - 1)
        return choice if ids is None else int(ids[choice])


class Penalised:
    """Applies the penalties and the logit bias, and then samples."""

    def __init__(self, sample: Sample, params: SamplingParams, prompt: Iterable[int]) -> None:
        self._sample, self._params = sample, params
        self._biased_ids, self._bias = params._bias
        self._generated, self._seen = Counter[int](), set(prompt)

    def __call__(self, logits: np.ndarray) -> int:
        params, logits = self._params, logits.copy()
        if params.repetition_penalty != 1:
            ids = list(self._seen)
            logits[ids] *= np.where(logits[ids] > 0, 1 / params.repetition_penalty, params.repetition_penalty)
        counts = np.array(list(self._generated.values()))
        logits[list(self._generated)] -= params.frequency_penalty * counts + params.presence_penalty
        logits[self._biased_ids] += self._bias
        token = self._sample(logits)
        self._generated[token] += 1
        self._seen.add(token)
        return token


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest, largest first."""
    indices = values.argpartition(-count)[-count:] if count < len(values) else np.arange(len(values))
    return indices[np.lexsort((indices, -values[indices]))]


def _check_penalty(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) <= MOST_PENALTY:
        raise UsageError(f"{name} must be a finite number, not {value!r}.")


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The fewest indices whose weights reach `share` of the total."""
    wanted, count = share * weights.sum(dtype=np.float64), FIRST_CANDIDATES
    while True:
        indices = top_indices(weights, count)
        sums = weights[indices].cumsum(dtype=np.float64)
        if sums[-1] >= wanted or count >= len(weights):
            return indices[: sums.searchsorted(wanted) + 1]
        count *= GROWTH
