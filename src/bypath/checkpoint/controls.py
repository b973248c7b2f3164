"""Control tokens, such as <|im_end|>, and how text that spells one stays text.

They are the special tokens, and the added tokens that mark a chat's structure, which many models do not call special.

Before a chat template sees a user's text, every such spelling is broken by a guard string. The tokenizer looks for
control tokens first, and so misses the broken ones. It then drops the guards, and reads the text as it was typed.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from numbers import Number
from typing import Any

from tokenizers import Tokenizer

from bypath.checkpoint.messages import GRANITE_CALL, HERMES_CLOSE, HERMES_OPEN, RESULT_CLOSE, RESULT_OPEN
from bypath.checkpoint.reasoning import CLOSE, OPEN

# Two unrelated historic letters. They are printable, so a template's repr() of a dict keeps them.
GUARD = "\N{LINEAR B SYMBOL B079}\N{OLD TURKIC LETTER ORKHON OT}"
CALL_TAGS = (GRANITE_CALL, HERMES_OPEN, HERMES_CLOSE)
MARKER = re.compile(r"<[|\uff5c].*|.*[|\uff5c]>")  # as in <|user|>, whose bars may be full-width


class ControlTokens:
    def __init__(self, special: Iterable[str], others: Iterable[str] = ()) -> None:
        self.special = frozenset(special)
        self.spellings = sorted({each for each in (*self.special, *others) if len(each) > 1})
        self._heads = {each[:size] for each in self.spellings for size in range(1, len(each))}
        self._tails = {each[size:] for each in self.spellings for size in range(1, len(each))}
        self._longest = max(map(len, self.spellings), default=0)
        # Only the first character is consumed, so that spellings which overlap are all found.
        firsts = [
            re.escape(first) + "(?=" + "|".join(re.escape(each[1:]) for each in alike) + ")"
            for first, alike in groupby(self.spellings, lambda each: each[0])
        ]
        self._first_characters = re.compile("|".join(firsts) or "(?!)", re.IGNORECASE)
        longest_first = sorted(self.spellings, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def in_answers(self) -> "ControlTokens":
        """Without the tags that a model writes within its own turn, and that come back as the text of that turn."""
        own = {OPEN, CLOSE, *(tag for tag in CALL_TAGS if tag not in self.special)}
        return ControlTokens(self.special - own, set(self.spellings) - own)

    def guard(self, value: Any) -> Any:
        """`value` as plain data, in which no string spells a control token, alone or joined to its neighbour."""
        if isinstance(value, str):
            return self._guard_text(value)
        if isinstance(value, Mapping):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        if hasattr(value, "model_dump"):  # pydantic's models, as OpenAI's client gives them
            return self.guard(value.model_dump())
        # Any other object would bring its methods into the sandbox.
        return value if isinstance(value, Number | None) else f"<{type(value).__name__}>"

    def _guard_text(self, text: str) -> str:
        text = self._first_characters.sub(lambda first: first[0] + GUARD, text)
        core = text.strip()  # templates often trim
        if not core or core.isidentifier():  # a key or a role, which a template compares
            return text
        sizes = range(1, min(len(core), self._longest) + 1)
        before = GUARD if any(core[:size] in self._tails for size in sizes) else ""
        after = GUARD if any(core[-size:] in self._heads for size in sizes) else ""
        return text[: len(text) - len(text.lstrip())] + before + core + after + text[len(text.rstrip()) :]


class GuardedTokenizer:
    """Tokenizes what a chat template wrote from guarded text."""

    def __init__(self, tokenizer: Tokenizer, template_text: str) -> None:
        self._plain = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        special = {index: token.content for index, token in added.items() if token.special}
        marks = {index: token.content for index, token in added.items() if _is_structure(token.content, template_text)}
        self._control_ids = special.keys() | marks.keys()
        self.controls = ControlTokens(special.values(), marks.values())

    def encode(self, text: str) -> list[int]:
        """No BOS is added, since a template writes its own."""
        bare, written = unguarded(text), len(self.controls.pattern.findall(text))
        if len(bare) == len(text) or len(self.controls.pattern.findall(bare)) == written:
            # Only the batch form lets other threads run meanwhile.
            ids = self._plain.encode_batch_fast([bare], add_special_tokens=False)[0].ids
            # A normaliser can make a control token out of other characters, such as full-width ones.
            if sum(token in self._control_ids for token in ids) <= written:
                return ids
        encoding = self._strict.encode_batch([text], add_special_tokens=False)[0]
        ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets):
            ids += self._as_text(token, text[start:end]) if token in self._control_ids else [token]
        return ids

    def _as_text(self, control: int, source: str) -> list[int]:
        """A Unigram model has the control tokens among its own pieces, and may find one in guarded text."""
        spelling, normalizer = self._plain.id_to_token(control) or "", self._strict.normalizer
        if spelling in source or spelling not in normalizer.normalize_str(source):  # the template's own, or <unk>
            return [control]
        return [piece.id for character in spelling for piece in self._plain.model.tokenize(character)]

    @cached_property
    def _strict(self) -> Tokenizer:
        """A copy that finds control tokens in the raw text only, and drops the guards afterwards."""
        described = json.loads(self._plain.to_str())
        for token in described["added_tokens"]:
            token["normalized"] = token["normalized"] and token["id"] not in self._control_ids
        steps = [{"type": "Replace", "pattern": {"String": GUARD}, "content": ""}, described["normalizer"]]
        described["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        return Tokenizer.from_str(json.dumps(described))


def _is_structure(token: str, template_text: str) -> bool:
    """Other added tokens are ordinary text: words, runs of spaces, HTML's tags."""
    if token in (*CALL_TAGS, OPEN, CLOSE, RESULT_OPEN, RESULT_CLOSE) or MARKER.fullmatch(token):
        return True
    return len(token.strip()) > 2 and not token.strip().isalnum() and token in template_text


def unguarded(text: str) -> str:
    return text.replace(GUARD, "")
