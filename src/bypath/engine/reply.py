"""A generation that turns into text as it goes, ends at a stop string, and can keep log-probabilities."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bypath.engine.detokenizer import Detokenizer
from bypath.engine.request import Generation
from bypath.engine.sampling import best_places


class Odds(NamedTuple):
    """A token's log-probability under the model, before temperature and penalties."""

    token: int
    log_prob: float
    best: list[tuple[int, float]]
    offset: int  # the characters of the reply before it


class Delta(NamedTuple):
    text: str
    odds: list[Odds]


class Reply(Generation):
    """Text that may be the start of a stop string is held back, so the deltas never show one."""

    def __init__(
        self,
        plain: Generation,
        tokenizer: Tokenizer,
        stop_strings: Sequence[str] = (),
        alternatives: int | None = None,
    ) -> None:
        """With `alternatives`, each token gets its odds, and those of that many of the likeliest."""
        added = tokenizer.get_added_tokens_decoder().items()
        unwritten = [
            token for token, each in added if each.special and each.content in stop_strings
        ]  # no text shows them
        super().__init__(plain.prompt, plain.most, plain.sample, {*plain.stops, *unwritten})
        self.deltas: deque[Delta] = deque()  # for another thread to take
        self._detokenizer = Detokenizer(tokenizer, plain.prompt)
        self._stop_strings, self._alternatives = [each for each in stop_strings if each], alternatives
        self._held, self._shown = "", 0
        self._odds: list[Odds] = []

    def take(self, logits: np.ndarray) -> str | None:
        reason = super().take(logits)
        if reason != "stop":
            if self._alternatives is not None:
                self._odds.append(self._measure(logits[0], self._alternatives))
            self._held += self._detokenizer.push(self.tokens[-1])
        if reason:
            self._held += self._detokenizer.rest()
        if found := [at for each in self._stop_strings if (at := self._held.find(each)) >= 0]:
            self._odds = [odds for odds in self._odds if odds.offset < self._shown + min(found)]
            self._show(min(found), everything=True)
            return "stop"
        self._show(len(self._held) if reason else self._safe_length(), everything=bool(reason))
        return reason

    def _safe_length(self) -> int:
        starts = range(len(self._held)) if self._stop_strings else ()
        risky = (at for at in starts if any(each.startswith(self._held[at:]) for each in self._stop_strings))
        return next(risky, len(self._held))

    def _show(self, length: int, everything: bool) -> None:
        self._shown += length
        ready = [odds for odds in self._odds if everything or odds.offset < self._shown]
        if length or ready:
            self.deltas.append(Delta(self._held[:length], ready))
        self._held, self._odds = self._held[length:], self._odds[len(ready) :]

    def _measure(self, logits: np.ndarray, count: int) -> Odds:
        log_probs = logits - logits.max()
        log_probs -= np.log(np.exp(log_probs).sum())
        best = [(int(token), float(log_probs[token])) for token in best_places(log_probs, count)] if count else []
        return Odds(self.tokens[-1], float(log_probs[self.tokens[-1]]), best, self._shown + len(self._held))
