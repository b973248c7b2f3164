"""A generation that is detokenized as it goes, and ends at a stop string or at the end of its grammar."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bypath.engine.detokenizer import Detokenizer
from bypath.engine.grammar import Constrained, Grammar
from bypath.engine.request import Generation, TokenLogprob
from bypath.engine.sampling import Sample, SamplingParams, SchemaError
from bypath.engine.stops import StopFilter, special_spellings

BROKEN_ANSWER = "The schema could not be enforced: the finished answer does not meet it. Simplify it, or try again."


class Delta(NamedTuple):
    text: str
    logprobs: list[tuple[int, TokenLogprob]]  # each with the number of generated characters before its token
    tool_calls: Sequence[dict[str, Any]] = ()
    reasoning: str = ""


class TextGeneration(Generation):
    def __init__(
        self, prompt: list[int], params: SamplingParams, sample: Sample, stop_ids: Collection[int], tokenizer: Tokenizer
    ) -> None:
        super().__init__(prompt, params.max_new_tokens, params.penalised(sample, prompt), stop_ids, params.logprobs)
        self.scores_end_token = False  # whether the deltas have its logprob too
        self._constrained = sample if isinstance(sample, Constrained) else None
        self._answer: list[str] = []  # all that was shown, if it is constrained
        self._deltas: deque[Delta] = deque()  # another thread may take them
        self._detokenizer, self._specials = Detokenizer(tokenizer, prompt), special_spellings(tokenizer)
        self._stops = StopFilter(params.stop_strings)
        self._written = self._shown = 0  # characters; the difference is held back
        self._held_logprobs: list[tuple[int, TokenLogprob]] = []

    @property
    def has_deltas(self) -> bool:
        return bool(self._deltas)

    @property
    def stop_string(self) -> str | None:
        """That ended it."""
        return self._stops.found

    def pop_deltas(self) -> list[Delta]:
        return [self._deltas.popleft() for _ in range(len(self._deltas))]

    def pop_text(self) -> str:
        return "".join(delta.text for delta in self.pop_deltas())

    def take(self, logits: np.ndarray) -> str | None:
        reason, token = super().take(logits), self.tokens[-1]
        if self.logprobs and (reason != "stop" or self.scores_end_token):
            self._held_logprobs.append((self._written, self.logprobs[-1]))
        text = "" if reason == "stop" else self._text_of(token)
        self._written += len(text)
        shown = self._stops.push(text) if text else self._stops.push(self._specials.get(token, ""), is_hidden=True)
        if self._constrained and self._constrained.is_complete:
            reason = "stop"
        if reason:
            shown += self._stops.push(self._detokenizer.rest()) + self._stops.rest()
        self._shown += len(shown)
        keeps_all = reason and not self._stops.has_stopped
        ready = [each for each in self._held_logprobs if keeps_all or each[0] < self._shown]
        del self._held_logprobs[: len(ready)]
        return self._show(Delta(shown, ready), "stop" if self._stops.has_stopped else reason)

    def _text_of(self, token: int) -> str:
        return self._detokenizer.push(token)

    def _show(self, delta: Delta, reason: str | None) -> str | None:
        """Return the reason to finish."""
        if self._constrained:
            self._answer.append(delta.text)
            if reason == "stop" and not self._meets_grammar(self._constrained.grammar):
                if not self._stops.has_stopped:
                    raise SchemaError(BROKEN_ANSWER)
                reason = "length"  # a stop string cut it short
        if any(delta):
            self._deltas.append(delta)
        return reason

    def _meets_grammar(self, grammar: Grammar) -> bool:
        return grammar.answer is None or grammar.answer.accepts_text("".join(self._answer))
