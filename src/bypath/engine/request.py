"""A request as the scheduler sees it, and the result that a caller gets."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from bypath.engine.sequence import Sequence


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # the new ones, with the end-of-text id if one came
    text: str  # empty for a model without a tokenizer
    finish_reason: str  # "stop" or "length"
    stats: dict[str, Any]


class Request:
    """`tokens` holds all that is known. Whatever the sequence has not been fed of it is fed next.

    So a request can lose its cache at any moment and still give the same result.
    """

    def __init__(self, prompt: list[int], tokens: list[int], longest: int) -> None:
        self.prompt, self.tokens, self.longest = prompt, tokens, longest
        self.sequence: Sequence | None = None
        self.finish_reason: str | None = None
        self.reused = 0  # prompt tokens whose keys and values came from another request
        self.created_at = self.first_at = self.finished_at = time.perf_counter()
        # Kept from the sequence when it finishes: the tokens each layer ran, and the plan.
        self.ran: list[int] = []
        self.prompt_ran: list[int] = []  # of a converted model, whose prompts cost more
        self.experts: list[int] = []

    @property
    def predicted(self) -> int:
        """How many rows of logits the request has taken."""
        raise NotImplementedError

    def take(self, logits: np.ndarray) -> str | None:
        """Use the next rows of logits, and return the reason to finish if there is one."""
        raise NotImplementedError


class Generation(Request):
    def __init__(
        self, prompt: list[int], most: int, sample: Callable[[np.ndarray], int], stops: Collection[int]
    ) -> None:
        super().__init__(prompt, list(prompt), len(prompt) + most - 1)
        self.most, self.sample, self.stops = most, sample, stops

    @property
    def predicted(self) -> int:
        return len(self.tokens) - len(self.prompt)

    def take(self, logits: np.ndarray) -> str | None:
        self.tokens.append(self.sample(logits[0]))
        return "stop" if self.tokens[-1] in self.stops else "length" if len(self.tokens) > self.longest else None


class Scoring(Request):
    def __init__(self, prompt: list[int], continuation: list[int]) -> None:
        super().__init__(prompt, prompt + continuation[:-1], len(prompt) + len(continuation) - 1)
        self.continuation = continuation
        self.log_probs: list[float] = []
        self.is_greedy = True  # whether each token so far was the likeliest

    @property
    def predicted(self) -> int:
        return len(self.log_probs)

    def take(self, logits: np.ndarray) -> str | None:
        logits -= logits.max(1, keepdims=True)
        chosen = logits[range(len(logits)), self.continuation[self.predicted : self.predicted + len(logits)]]
        self.is_greedy &= not chosen.any()
        self.log_probs += (chosen - np.log(np.exp(logits, out=logits).sum(1))).tolist()
        return "length" if self.predicted == len(self.continuation) else None
