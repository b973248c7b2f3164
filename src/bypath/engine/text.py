"""A generation that is detokenized as it goes, and ends at a stop string."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bypath.engine.detokenizer import Detokenizer
from bypath.engine.request import Generation, TokenLogprob
from bypath.engine.sampling import Sample, SamplingParams


class Delta(NamedTuple):
    text: str
    logprobs: list[tuple[int, TokenLogprob]]  # each with the number of generated characters before its token


class TextGeneration(Generation):
    """Text that may be the start of a stop string is held back, so the deltas never show one."""

    def __init__(
        self, prompt: list[int], params: SamplingParams, sample: Sample, stop_ids: Collection[int], tokenizer: Tokenizer
    ) -> None:
        self._stop_strings = params.stop_strings
        # A special token leaves no text to match, so a stop string that spells one stops at its id.
        added = tokenizer.get_added_tokens_decoder() if self._stop_strings else {}
        spelled = [token for token, each in added.items() if each.special and each.content in self._stop_strings]
        super().__init__(prompt, params.max_new_tokens, sample, {*stop_ids, *spelled}, params.logprobs)
        self._deltas: deque[Delta] = deque()  # another thread may take them
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._held, self._shown = "", 0
        self._held_logprobs: list[tuple[int, TokenLogprob]] = []

    @property
    def has_deltas(self) -> bool:
        return bool(self._deltas)

    def pop_deltas(self) -> list[Delta]:
        return [self._deltas.popleft() for _ in range(len(self._deltas))]

    def pop_text(self) -> str:
        return "".join(delta.text for delta in self.pop_deltas())

    def take(self, logits: np.ndarray) -> str | None:
        reason = super().take(logits)
        if reason != "stop":
            if self.logprobs:
                self._held_logprobs.append((self._shown + len(self._held), self.logprobs[-1]))
            self._held += self._detokenizer.push(self.tokens[-1])
        if reason:
            self._held += self._detokenizer.rest()
        if found := [at for each in self._stop_strings if (at := self._held.find(each)) >= 0]:
            self._held_logprobs = [each for each in self._held_logprobs if each[0] < self._shown + min(found)]
            self._show(min(found), is_last=True)
            return "stop"
        self._show(len(self._held) if reason else self._safe_length(), is_last=bool(reason))
        return reason

    def _safe_length(self) -> int:
        starts = range(len(self._held)) if self._stop_strings else ()
        risky = (at for at in starts if any(each.startswith(self._held[at:]) for each in self._stop_strings))
        return next(risky, len(self._held))

    def _show(self, length: int, is_last: bool) -> None:
        self._shown += length
        ready = [each for each in self._held_logprobs if is_last or each[0] < self._shown]
        if length or ready:
            self._deltas.append(Delta(self._held[:length], ready))
        self._held, self._held_logprobs = self._held[length:], self._held_logprobs[len(ready) :]
