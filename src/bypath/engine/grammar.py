"""Constrained decoding, on llguidance: before each token, those that would leave a grammar are masked out."""

import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from bypath.checkpoint.tokenizer import continuing, token_spellings
from bypath.engine.json_rules import JsonPlace
from bypath.engine.sampling import Sample, SchemaError
from bypath.engine.schema import Schema
from bypath.engine.stops import special_spellings

LIMITS = LLParserLimits(verbose_errors=False)
PLAINER_CAUSES = {
    "NoExtensionBias": "no value matches it",
    "coerce_one_of": "the branches of a oneOf may overlap. Use anyOf",
}


class Grammar(NamedTuple):
    lark: str
    schemas: list[Schema]  # all that it holds
    answer: Schema | None = None  # that of a turn which calls no tool
    free_until: bytes = b""  # if the text is free up to a tool call, what opens that
    is_json: bool = True  # all that follows the free text
    holds_reasoning: bool = False  # otherwise it is paused while the model reasons


class Constrained:
    """A sampler that keeps to a grammar. It must be called once for each token, in order."""

    def __init__(self, sample: Sample, grammar: Grammar, matcher: LLMatcher, spellings: Sequence[bytes]) -> None:
        self.grammar, self._sample, self._matcher, self._spellings = grammar, sample, matcher.deep_copy(), spellings
        self.is_paused = False  # while the model reasons
        self.has_begun = False
        self.asides: Sequence[int] = ()  # tokens that may come next, and that the matcher never sees
        self._place = None if grammar.free_until else JsonPlace()
        self._free_text = b""  # its end

    def __call__(self, logits: np.ndarray) -> int:
        if self.is_paused:
            return self._sample(logits)
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        _check(self._matcher)
        logits, unmasked = np.where(allowed, logits, np.float32(-np.inf)), logits
        asides = [token for token in self.asides if token < len(logits)]
        logits[asides] = unmasked[asides]
        while (token := self._sample(logits)) not in asides and not self._takes(self._spellings[token]):
            logits[token] = -np.inf
            if logits.max() == -np.inf:
                raise SchemaError("The schema cannot be enforced: it leaves the answer no way on but to repeat a key.")
        if token not in asides:
            self.has_begun = True
            self._matcher.consume_token(token)
            _check(self._matcher)
        return token

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def is_free(self) -> bool:
        """Whether its text is, as no call has begun."""
        return self._place is None

    def _takes(self, text: bytes) -> bool:
        place = self._place
        if place is None:
            before, opener, text = (self._free_text + text).partition(self.grammar.free_until)
            if not opener:
                self._free_text = before[-len(self.grammar.free_until) :]
                return True
        after = (place or JsonPlace()).after(text if self.grammar.is_json else b"")
        self._place = after or place
        return after is not None


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_ids: Collection[int]) -> None:
        vocabulary = _Vocabulary(tokenizer, vocab, stop_ids)
        self._spellings = vocabulary.tokens
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.end_ids)

    def compile(self, grammar: Grammar) -> Callable[[Sample], Constrained]:
        """Return what constrains a sampler. Other threads run meanwhile."""
        matcher = LLMatcher(self._tokenizer, grammar.lark, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # some faults show only now
        _check(matcher)
        for schema in grammar.schemas:
            schema.accepts(None)  # one that cannot be checked is refused now, and not after its answer
        return partial(Constrained, grammar=grammar, matcher=matcher, spellings=self._spellings)


class _Vocabulary:
    """What `TokenizerWrapper` reads. The grammar thus sees the same bytes as the detokenizer will show."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_ids: Collection[int]) -> None:
        self._tokenizer, self.tokens = continuing(tokenizer), token_spellings(tokenizer)
        # llguidance needs an end token, so a model that has none gets one past its last.
        self.end_ids = sorted(stop_ids) or [max(vocab, len(self.tokens))]
        self.tokens += [b""] * (max(vocab, self.end_ids[-1] + 1) - len(self.tokens))
        self.eos_token_id = self.end_ids[0]
        self.special_token_ids = sorted({*special_spellings(tokenizer), *self.end_ids})
        self._text = dict(enumerate(self.tokens)) | dict.fromkeys(self.special_token_ids, b"")
        self._byte_ids = {text[0]: token for token, text in self._text.items() if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The ids of text that a grammar forces. A normaliser must not change it, nor a special token hide it."""
        ids = self._tokenizer.encode(text.decode(), add_special_tokens=False).ids
        if b"".join(self._text[token] for token in ids) == text:
            return ids
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # Its position and its excerpt are of our grammar, which the user has never seen.
        cause = re.sub(r"^at .*?JSON schema: |\n( +\d+ \||<non-verbose).*", "", matcher.get_error(), flags=re.DOTALL)
        cause = next((ours for theirs, ours in PLAINER_CAUSES.items() if theirs in cause), cause)
        raise SchemaError(f"The schema cannot be enforced: {textwrap.shorten(cause, 300).rstrip('.')}.")
