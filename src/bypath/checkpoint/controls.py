"""Control tokens, such as <|im_end|>, and how text that spells one stays text.

Before a chat template sees a user's text, every such spelling is broken by a guard string. The tokenizer looks for
control tokens first, and so misses the broken ones. It then drops the guards, and reads the text as it was typed.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

# Two unrelated historic letters. They are printable, so a template's repr() of a dict keeps them.
GUARD = "\N{LINEAR B SYMBOL B079}\N{OLD TURKIC LETTER ORKHON OT}"


class ControlTokens:
    def __init__(self, spellings: Iterable[str]) -> None:
        self.spellings = sorted({each for each in spellings if len(each) > 1})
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

    def guard(self, value: Any) -> Any:
        """`value`, in which no string spells a control token, alone or joined to its neighbour."""
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        return self._guard_text(value) if isinstance(value, str) else value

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

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._plain = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._control_ids = {index for index, token in added.items() if token.special}
        self.controls = ControlTokens(added[index].content for index in self._control_ids)

    def encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in `text` each one ends. No BOS is added, since a template writes its own."""
        if GUARD not in text:
            # Only the batch form lets other threads run meanwhile.
            encoding = self._plain.encode_batch([text], add_special_tokens=False)[0]
            # A normaliser can make a control token out of other characters, such as full-width ones.
            if sum(token in self._control_ids for token in encoding.ids) <= len(self.controls.pattern.findall(text)):
                return encoding.ids, [end for _, end in encoding.offsets]
        encoding = self._strict.encode_batch([text], add_special_tokens=False)[0]
        ids, ends = [], []
        for token, (start, end) in zip(encoding.ids, encoding.offsets):
            spelled = self._as_text(token, text[start:end]) if token in self._control_ids else [token]
            ids += spelled
            ends += [end] * len(spelled)
        return ids, ends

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
            token["normalized"] = token["normalized"] and not token["special"]
        steps = [{"type": "Replace", "pattern": {"String": GUARD}, "content": ""}, described["normalizer"]]
        described["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        return Tokenizer.from_str(json.dumps(described))


guarded_tokenizer = lru_cache(maxsize=4)(GuardedTokenizer)


def unguarded(text: str) -> str:
    return text.replace(GUARD, "")
