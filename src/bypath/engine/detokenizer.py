"""From ids to text, one at a time, without ever splitting a character."""

from tokenizers import Tokenizer

UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes new ids after some already shown, since a token's text can depend on what precedes it."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._decode = tokenizer.decode
        self._shown = [] if UNFINISHED in self._decode(prompt[-1:]) else prompt[-1:]
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(UNFINISHED):
            return ""
        self._shown, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        return self._decode(self._shown + self._pending)[len(self._decode(self._shown)) :]
