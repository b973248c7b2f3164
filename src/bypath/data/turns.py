"""One conversation as training examples: its tokens, and which of them are the assistant's."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bypath.checkpoint.controls import guarded_tokenizer
from bypath.data.chat_format import ChatFormat
from bypath.data.documents import Conversation

TOKEN = np.dtype([("id", np.uint32), ("trained", bool), ("first", bool)])  # `first` starts an example


class Example(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # the spans of `text` that are trained on


@dataclass
class Turns:
    examples: list[np.ndarray] = field(default_factory=list)  # of TOKEN
    is_cut: bool = False


class TurnEncoder:
    """An answer is what the template adds to the prompt that asks for it, up to its first end token.

    So the model learns to write exactly what it will be asked to, and the template needs no generation tags.
    """

    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer, longest: int) -> None:
        self.format, self.tokenizer, self.longest = chat_format, guarded_tokenizer(tokenizer), longest
        self._control = self.tokenizer.controls.pattern
        self._end_token = chat_format.template.special_tokens.get("eos_token", "")
        self._closing = re.compile(rf"({self._control.pattern})(?:\s|{self._control.pattern})*\Z")

    def encode(self, conversation: Conversation) -> Turns:
        """Usually one example. A conversation that is too long ends at the last answer that fits."""
        turns, example = Turns(), Example("", [])
        for number, message in enumerate(conversation.messages):
            has_answer = message["content"] or "tool_calls" in message
            if message["role"] != "assistant" or not number or not has_answer or message.get("weight") == 0:
                continue
            prompt = self.format.render(conversation, number, ask=True)
            text = self.format.render(conversation, number + 1)
            start = _shared_length(prompt, text)
            text = text[:start] + self._ended(text[start:])
            # Some templates rewrite earlier turns, and then each answer needs an example of its own.
            continues = bool(example.text) and text.startswith(example.text)
            example = Example(text, [*(example.answers if continues else []), (start, len(text))])
            if len(tokens := self._tokens(example)) > self.longest:
                turns.is_cut = True
                break
            turns.examples[len(turns.examples) - continues :] = [tokens]
        return turns

    def _ended(self, answer: str) -> str:
        """Up to the first of the control tokens that close it. If none does, the model could not learn to stop."""
        closing = self._closing.search(answer)
        return answer[: closing.end(1)] if closing else answer.rstrip() + self._end_token

    def _tokens(self, example: Example) -> np.ndarray:
        ids, ends = self.tokenizer.encode(example.text)
        tokens, places = np.zeros(len(ids), TOKEN), np.array(ends)
        tokens["id"], tokens["first"][:1] = ids, True
        for start, end in example.answers:
            tokens["trained"] |= (start < places) & (places <= end)
        return tokens


def _shared_length(prompt: str, text: str) -> int:
    """A template may open an answer with words that it leaves out of a finished turn."""
    if text.startswith(prompt):
        return len(prompt)
    return next((at for at, (left, right) in enumerate(zip(prompt, text)) if left != right), len(text))
