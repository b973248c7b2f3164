"""Constrained decoding, on llguidance: before each token, those that would leave a grammar are masked out."""

import json
import re
import textwrap
from collections.abc import Collection
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from bypath.checkpoint.tokenizer import continuing, token_spellings
from bypath.engine.sampling import Sample, SchemaError
from bypath.engine.stops import special_spellings

MOST_SCHEMA_BYTES = 100_000
# llguidance follows references by recursion, and some thousands of levels overflow its stack and kill the process.
MOST_REFERENCE_DEPTH = 1000
# With free whitespace, a weak model can write blanks until it runs out of tokens.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
LIMITS = LLParserLimits(verbose_errors=False)
PLAINER_CAUSES = {
    "NoExtensionBias": "no value matches it",
    "coerce_one_of": "the branches of a oneOf may overlap. Use anyOf",
}


def json_rule(schema: dict[str, Any]) -> str:
    """The body of a Lark rule that matches the values of `schema`."""
    try:
        text, depth = json.dumps(schema | {"x-guidance": JSON_STYLE}, allow_nan=False), _reference_depth(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(f"The schema is not JSON, or is nested too deeply: {error}.") from error
    if depth > MOST_REFERENCE_DEPTH:
        raise SchemaError(
            f"The schema has too many $refs: their depths sum to {depth:,}, past the limit of {MOST_REFERENCE_DEPTH:,}."
        )
    return "%json " + text


class Constrained:
    """A sampler that keeps to a grammar. It must be called once for each token, in order."""

    def __init__(self, sample: Sample, matcher: LLMatcher) -> None:
        self._sample, self._matcher = sample, matcher.deep_copy()

    def __call__(self, logits: np.ndarray) -> int:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        token = self._sample(np.where(allowed, logits, np.float32(-np.inf)))
        self._matcher.consume_token(token)
        _check(self._matcher)
        return token

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab: int, stop_ids: Collection[int]) -> None:
        vocabulary = _Vocabulary(tokenizer, vocab, stop_ids)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.end_ids)

    def compile(self, lark: str) -> LLMatcher:
        """Other threads run meanwhile."""
        if len(lark) > MOST_SCHEMA_BYTES:
            raise SchemaError(f"The schema has {len(lark):,} bytes, past the limit of {MOST_SCHEMA_BYTES:,}.")
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # some faults show only now
        _check(matcher)
        return matcher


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


def _reference_depth(value: Any, depth: int = 1) -> int:
    """A bound on how deep a chain of references can lead."""
    if isinstance(value, dict):
        return depth * ("$ref" in value) + sum(_reference_depth(each, depth + 1) for each in value.values())
    return sum(_reference_depth(each, depth + 1) for each in value) if isinstance(value, list | tuple) else 0
