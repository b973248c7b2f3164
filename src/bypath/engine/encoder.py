"""From text or a chat to ids. Text that cannot fit the context is refused before it is tokenized."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from bypath.checkpoint.chat import MARK, ChatTemplate, chat_template, encode_chat, guarded_tokenizer
from bypath.checkpoint.messages import opening_of
from bypath.checkpoint.reasoning import tags_of
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.tokenizer import continuing, read_tokenizer, start_ids
from bypath.engine.chat import TurnFormat, prompt_end
from bypath.engine.conventions import convention_of
from bypath.errors import UsageError, check_choice, check_text

THINK_VARIABLES = ("enable_thinking", "thinking")  # by which templates turn reasoning on and off
MIDDLE_TOKENS = ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")  # as Qwen, StarCoder and Granite, and SantaCoder spell them
Prompt = str | Sequence[int]


class ContextError(UsageError):
    """More tokens than the context holds."""


class ChatIds(list[int]):
    """A chat's prompt. The plan reads only its `opening`, so that every turn gets the same adapter."""

    opening = ""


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
    def turn_format(self) -> TurnFormat:
        convention = convention_of(self.template, guarded_tokenizer(self.tokenizer, self.template).controls)
        tags = tags_of(text := self.template.text)
        return TurnFormat(convention, tags, THINK_VARIABLES[0] in text, tags.close in text)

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
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any] | None = None,
        tools: list[Any] | None = None,
        think: bool | None = None,
    ) -> list[int]:
        """`think` turns reasoning on or off. None leaves that to the template."""
        check_choice("think", think, (None, True, False))
        variables = ({} if think is None else dict.fromkeys(THINK_VARIABLES, think)) | (variables or {})
        ids = ChatIds(encode_chat(self.template, self.tokenizer, messages, tools, variables, check=self._check_length))
        ids.opening = opening_of(messages)
        if think is False and (closing := self.turn_format.without_reasoning(prompt_end(self.tokenizer, ids))):
            ids += self.encode(closing, continues=True)
        return ids

    def fill_in_the_middle(self, prefix: str, suffix: str) -> list[int]:
        for spelling in MIDDLE_TOKENS:
            names = (spelling.format(part) for part in ("prefix", "suffix", "middle"))
            if len(marks := [each for each in map(self.tokenizer.token_to_id, names) if each is not None]) == 3:
                before, after = (self.encode(text, continues=True) for text in (prefix, suffix))
                return [*start_ids(self.tokenizer), marks[0], *before, marks[1], *after, marks[2]]
        raise UsageError("This model has no tokens for filling in the middle. Leave out suffix.")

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
