"""From text or a chat to ids. Text that cannot fit the context is refused before it is tokenized."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from bypath.checkpoint.chat import ChatTemplate, chat_template
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.errors import UsageError, check_text

Prompt = str | Sequence[int]


class ContextError(UsageError):
    """More tokens than the context holds."""


class Encoder:
    def __init__(self, folder: Path, context: int) -> None:
        self.folder, self.context = folder, context

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.folder)

    @cached_property
    def template(self) -> ChatTemplate:
        return chat_template(self.folder)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def encode(self, prompt: Prompt, special_tokens: bool = True) -> Sequence[int]:
        if not isinstance(prompt, str):
            return prompt
        if len(prompt) > 8 * self.context and len(prompt) > self.context * self._longest_token:
            raise ContextError(
                f"{len(prompt):,} characters cannot fit the context of {self.context:,} tokens. Shorten the text."
            )
        check_text(prompt)
        # Only the batch form lets other threads run meanwhile.
        return self.tokenizer.encode_batch_fast([prompt], add_special_tokens=special_tokens)[0].ids

    def chat(self, messages: list[dict[str, Any]], variables: dict[str, Any] | None = None) -> list[int]:
        text = self.template.render(messages, True, variables)
        return list(self.encode(text, special_tokens=False))  # a chat template writes its own
