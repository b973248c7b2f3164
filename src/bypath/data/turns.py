"""One conversation as training examples. An example is the prompt as it would be served, and then the whole answer.

Answers share an example for as long as each one's prompt starts with the example so far. Many templates write a turn
differently once another follows it, and then each answer needs an example of its own.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bypath.checkpoint.chat import guarded_tokenizer
from bypath.checkpoint.tokenizer import continuing
from bypath.data.answers import AnswerWriter, is_answer
from bypath.data.chat_format import ChatFormat
from bypath.data.documents import Conversation
from bypath.errors import UsageError

TOKEN = np.dtype([("id", np.uint32), ("trained", bool), ("first", bool)])  # `first` starts an example
SHORT_HISTORY = 4  # messages, which cost no more to render whole


class Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]
    loss: str | None  # what of the answer could not be written


@dataclass
class Turns:
    examples: list[np.ndarray] = field(default_factory=list)  # of TOKEN
    is_cut: bool = False
    losses: set[str] = field(default_factory=set)


class TooLongError(Exception):
    pass


class TurnEncoder:
    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer, longest: int) -> None:
        self.format, self.longest = chat_format, longest
        self._tokenizer = guarded_tokenizer(tokenizer, chat_format.template)
        self._continuing = guarded_tokenizer(continuing(tokenizer), chat_format.template)
        self._writer = AnswerWriter(chat_format)
        self._most_characters = longest * max(map(len, tokenizer.get_vocab()))

    def encode(self, conversation: Conversation) -> Turns:
        """A conversation that is too long ends at the last answer that fits."""
        return self._examples(conversation, may_shorten=True) or self._examples(conversation) or Turns()

    def _examples(self, conversation: Conversation, may_shorten: bool = False) -> Turns | None:
        """Rendering every prompt whole costs the square of the turns. So, with `may_shorten`, an example grows by what
        a turn adds to a shortened conversation, and only its last prompt is rendered whole. None if that then differs.
        """
        messages, turns = conversation.messages, Turns()
        numbers = [at for at, message in enumerate(messages) if at and is_answer(message)]
        ids, trained = list[int](), list[bool]()  # of the example so far
        last, unchecked, is_growing = 0, False, False
        after_answers = messages[numbers[-1] :] if numbers else []
        if any(message["content"] and message["role"] != "assistant" for message in after_answers):
            turns.losses.add("with messages after the last answer, from which nothing is learnt")

        def is_as_served() -> bool:
            turn = self._turn(conversation, last)
            return turn.prompt + turn.answer == ids

        def close_example() -> None:
            if ids:
                tokens = np.zeros(len(ids), TOKEN)
                tokens["id"], tokens["trained"], tokens["first"][0] = ids, trained, True
                turns.examples.append(tokens)

        try:
            for number in numbers:
                turn = None
                if may_shorten and is_growing and last > numbers[0] + SHORT_HISTORY:
                    turn = self._shortened_turn(conversation, numbers[0], last, number)
                if not (is_short := turn is not None):
                    if unchecked and not is_as_served():
                        return None
                    turn, unchecked = self._turn(conversation, number), False
                    is_growing = bool(ids) and turn.prompt[: len(ids)] == ids
                    turn = turn._replace(prompt=turn.prompt[len(ids) * is_growing :])
                assert turn is not None
                if len(ids) * is_growing + len(turn.prompt) + len(turn.answer) > self.longest:
                    raise TooLongError
                turns.losses.update(filter(None, [turn.loss]))
                if turn.answer:
                    if not is_growing:
                        close_example()
                        ids, trained = [], []
                    ids += turn.prompt + turn.answer
                    trained += [False] * len(turn.prompt) + [True] * len(turn.answer)
                    last, unchecked = number, is_short
        except TooLongError:
            turns.is_cut = True
        try:
            if unchecked and not is_as_served():
                return None
        except TooLongError:
            return None
        close_example()
        return turns

    def _turn(self, conversation: Conversation, number: int) -> Turn:
        prompt = self.format.render(conversation, number, ask=True)
        text, loss = self._writer.write(conversation, number, prompt)
        if len(prompt) + len(text) > self._most_characters:
            raise TooLongError
        served, joined = self._tokenizer.encode(prompt), self._tokenizer.encode(prompt + text)
        # A token that spans the seam would change the prompt's end.
        answer = joined[len(served) :] if joined[: len(served)] == served else self._continuing.encode(text)
        return Turn(served, answer, loss)

    def _shortened_turn(self, conversation: Conversation, first: int, last: int, number: int) -> Turn | None:
        """With only the prompt that follows the answer `last`, as if that were the first. None if it is rewritten."""
        short = conversation._replace(messages=conversation.messages[:first] + conversation.messages[last : number + 1])
        try:
            before, turn = self._turn(short, first), self._turn(short, len(short.messages) - 1)
        except UsageError:  # such as for a tool's result whose call was left out
            return None
        start = before.prompt + before.answer
        return turn._replace(prompt=turn.prompt[len(start) :]) if turn.prompt[: len(start)] == start else None
