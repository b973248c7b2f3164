"""From text or a chat to ids. Text that cannot fit the context is refused before it is tokenized."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from bypath.checkpoint.chat import MARK, ChatTemplate, chat_template, encode_chat
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.tokenizer import continuing, read_tokenizer
from bypath.errors import UsageError, check_text

Prompt = str | Sequence[int]


class ContextError(UsageError):
    """More tokens than the context holds."""


class Encoder:
    def __init__(self, folder: Folder, context: int) -> None:
        self.folder, self.context = folder, context

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.folder)

    @cached_property
    def has_tokenizer(self) -> bool:
        return (self.folder / "tokenizer.json").is_file()

    @cached_property
    def template(self) -> ChatTemplate:
        return chat_template(self.folder)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, prompt: Prompt, continues: bool = False) -> Sequence[int]:
        """Text that `continues` other text gets neither a BOS nor SentencePiece's leading space."""
        if not isinstance(prompt, str):
            return prompt
        self._check_length(prompt)
        check_text(prompt)
        tokenizer = continuing(self.tokenizer) if continues else self.tokenizer
        # Only the batch form lets other threads run meanwhile.
        return tokenizer.encode_batch_fast([prompt], add_special_tokens=not continues)[0].ids

    def chat(
        self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None, tools: list[Any] | None = None
    ) -> list[int]:
        return encode_chat(self.template, self.tokenizer, messages, tools, variables, check=self._check_length)

    def turn_end_ids(self) -> set[int]:
        """The control token that the template writes after a user's message, if there is one."""
        with suppress(UsageError):
            closing = self.template.render([{"role": "user", "content": MARK(0)}]).partition(MARK(0))[2].strip()
            added = self.tokenizer.get_added_tokens_decoder()
            return set(self.tokenizer.encode(closing, add_special_tokens=False).ids[:1]) & added.keys()
        return set()

    def _check_length(self, text: str) -> None:
        if len(text) > 8 * self.context and len(text) > self.context * self._longest_token:
            raise ContextError(
                f"{len(text):,} characters cannot fit the context of {self.context:,} tokens. Shorten the text."
            )
