"""From ids to text, one at a time, without ever splitting a character. Every token costs the same."""

import codecs

from tokenizers import Tokenizer

from bypath.checkpoint.tokenizer import byte_level_bytes, is_byte_level, lone_byte


class Detokenizer:
    """Turns each token into bytes, and holds back those of an unfinished character. Special tokens show nothing."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self.tokenizer, self._byte_level = tokenizer, is_byte_level(tokenizer)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous = next(([token] for token in reversed(prompt) if self._is_shown(token)), [])

    def push(self, token: int) -> str:
        if not self._is_shown(token):
            return ""
        spelled = self._bytes(token)
        self._previous = [token]
        return self._utf8.decode(spelled)

    def rest(self) -> str:
        """What is held back, as replacement characters."""
        return self._utf8.getstate()[0].decode(errors="replace")

    def _is_shown(self, token: int) -> bool:
        if self.tokenizer.id_to_token(token) is None:  # models often have more rows than tokens
            return False
        # Doubled, since SentencePiece drops a space at the start.
        return bool(self.tokenizer.decode([token, token]))

    def _bytes(self, token: int) -> bytes:
        decode, name = self.tokenizer.decode, self.tokenizer.id_to_token(token) or ""
        if self._byte_level:
            return byte_level_bytes(name)
        if (byte := lone_byte(name)) and (self._previous or not byte.isascii()):
            return byte
        # A piece's text can depend on what precedes it, as a leading space does.
        return decode([*self._previous, token])[len(decode(self._previous)) :].encode()
