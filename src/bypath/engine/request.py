"""A request as the scheduler sees it, and the result that a caller gets."""

import time
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bypath.engine.adapters import BASE
from bypath.engine.backend import Routes, SequenceState, Usage
from bypath.engine.drafts import Drafter
from bypath.engine.sampling import Sample, log_softmax, top_indices
from bypath.errors import UsageError

FAILED, CANCELLED = "failed", "cancelled"


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # the new ones, with the end-of-text id if one came
    text: str  # empty for a model without a tokenizer
    finish_reason: str  # "stop", "length" or "tool_calls"
    stats: dict[str, Any]
    # If asked for: beside each of `token_ids`, its logprob and those of the likeliest tokens, by id.
    logprobs: list[dict[int, float]] | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form, as a message takes them back
    reasoning: str = ""  # of a chat's turn, whose `text` is the answer alone


@dataclass(frozen=True)
class TokenLogprob:
    """Under the model, before temperature and penalties."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first


class Request:
    """`tokens` holds all that is known, and whatever of it the state has not computed runs next.

    So a request can be preempted at any moment and still give the same result.
    """

    def __init__(self, prompt: list[int], tokens: list[int], longest: int) -> None:
        self.prompt, self.tokens = prompt, tokens
        self.longest = longest  # the most tokens that it will run
        self.caller: object = None  # the same for requests that were submitted together
        self.cache_scope: Hashable = None  # only requests of one scope share a prefix
        self.expert = BASE
        self.chat_keys: Sequence[int] = ()  # for a chat, a hash of its messages up to each of them
        self.undelivered: tuple[np.ndarray, list[int]] | None = None  # logits, and the draft that they check
        self.stickiness = 0.0
        self.wants_routes = False
        self.state: SequenceState | None = None
        self.planned_intervals: int | None = None  # how far its state's snapshots have been chosen
        self.drafter: Drafter | None = None
        self.accepted_draft_tokens = 0
        self.cached_tokens = 0  # of the prompt, from the prefix cache
        self.created_at = self.first_at = self.finished_at = time.perf_counter()
        self.finish_reason: str | None = None  # set last, so that another thread then sees the rest
        self.error: Exception | None = None
        self.usage: Usage | None = None
        self.routes: Routes | None = None

    @property
    def scope(self) -> Hashable:
        """Its `cache_scope`, narrowed to its expert, which changes every key and value."""
        _, adapter, number, _ = self.expert
        return (
            (self.cache_scope, adapter and adapter.key, number) if adapter or number is not None else self.cache_scope
        )

    @property
    def predicted(self) -> int:
        """How many rows of logits the request has taken."""
        raise NotImplementedError

    def take(self, logits: np.ndarray) -> str | None:
        """Use the next rows of logits, and return the reason to finish if there is one."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        if not self.finish_reason:
            self.error, self.finish_reason = error, FAILED


class Generation(Request):
    def __init__(
        self,
        prompt: list[int],
        max_new_tokens: int,
        sample: Sample,
        stop_ids: Collection[int] = (),
        top_logprobs: int | None = None,
    ) -> None:
        """With `top_logprobs`, each token gets its logprob, and those of that many of the likeliest."""
        super().__init__(prompt, list(prompt), len(prompt) + max_new_tokens - 1)
        self.max_new_tokens, self.sample = max_new_tokens, sample
        self.stop_ids, self.top_logprobs = stop_ids, top_logprobs
        self.logprobs: list[TokenLogprob] = []
        self.suppressed: list[int] = []  # the ids that its model's settings rule out

    @property
    def predicted(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def take(self, logits: np.ndarray) -> str | None:
        _check_finite(logits.max())
        logprobs = None if self.top_logprobs is None else log_softmax(logits[0])
        self._restrict(logits[0])
        token = self.sample(logits[0])
        if logprobs is not None and self.top_logprobs is not None:
            self.logprobs.append(TokenLogprob(token, float(logprobs[token]), _likeliest(logprobs, self.top_logprobs)))
        self.tokens.append(token)
        return "stop" if token in self.stop_ids else "length" if len(self.tokens) > self.longest else None

    def _restrict(self, logits: np.ndarray) -> None:
        """Rule tokens out, in place."""
        if self.suppressed:
            logits[self.suppressed] = -np.inf


class Scoring(Request):
    def __init__(self, prompt: list[int], continuation: list[int]) -> None:
        super().__init__(prompt, prompt + continuation[:-1], len(prompt) + len(continuation) - 1)
        self.continuation = continuation
        self.logprobs: list[float] = []
        self.is_greedy = True  # whether each token so far was the likeliest
        self.top_logprobs = 0  # how many of the likeliest tokens go into `top` at each place
        self.top: list[list[tuple[int, float]]] = []

    @property
    def predicted(self) -> int:
        return len(self.logprobs)

    def take(self, logits: np.ndarray) -> str | None:
        peaks = logits.max(1, keepdims=True)
        _check_finite(peaks.sum())
        if self.top_logprobs:
            self.top += [_likeliest(log_softmax(row), self.top_logprobs) for row in logits]
        logits -= peaks  # in place, since a window's logits are large
        chosen = logits[range(len(logits)), self.continuation[self.predicted : self.predicted + len(logits)]]
        self.is_greedy &= not chosen.any()
        self.logprobs += (chosen - np.log(np.exp(logits, out=logits).sum(1))).tolist()
        return "length" if self.predicted == len(self.continuation) else None


def _likeliest(logprobs: np.ndarray, count: int) -> list[tuple[int, float]]:
    return [(int(token), float(logprobs[token])) for token in top_indices(logprobs, count)] if count else []


def _check_finite(peak: float) -> None:
    if not np.isfinite(peak):
        raise UsageError(
            'The model\'s values passed the range of their number format, or its file is damaged. Try weights="f32".'
        )
