"""An answer as its model must learn to write it, after the very prompt that will ask for it.

The template gives only the frame: it is rendered with marks in place of the answer's reasoning and text, which then
go in as they are. So no template can trim an answer, or cut its reasoning.
"""

import re
from contextlib import suppress
from functools import cached_property
from os.path import commonprefix

from bypath.checkpoint.chat import MARK
from bypath.checkpoint.messages import Message
from bypath.checkpoint.reasoning import CLOSE, FIELDS, OPEN, closes_reasoning, opens_reasoning, split_reasoning
from bypath.data.chat_format import ChatFormat
from bypath.data.documents import Conversation
from bypath.errors import UsageError

TEXT, REASONING, QUESTION = (MARK(10**9 - number) for number in (1, 2, 3))
LOST_TEXT = "with an answer that is not trained on, since the chat template has no place for words beside a call"
UNFINISHED = "with an answer that is not trained on, since its reasoning never ends"
LOST_REASONING = "with reasoning that is not trained on, since the chat template's prompt turns reasoning off"


def is_answer(message: Message) -> bool:
    is_filled = message["content"] or "tool_calls" in message or message.get(FIELDS[0])
    return message["role"] == "assistant" and bool(is_filled) and message.get("weight") != 0


class AnswerWriter:
    def __init__(self, chat_format: ChatFormat) -> None:
        self.format, self.controls = chat_format, chat_format.controls

    def write(self, conversation: Conversation, number: int, prompt: str) -> tuple[str, str | None]:
        """The guarded text of the answer `number` up to its end token, and what of it was lost, if anything."""
        message, is_open = conversation.messages[number], opens_reasoning(prompt)
        inline, text = split_reasoning(message["content"], is_open)
        reasoning = "\n".join(each.strip("\n") for each in (message.get(FIELDS[0]), inline) if each and each.strip())
        loss = LOST_REASONING if reasoning and closes_reasoning(prompt) else None
        reasoning = "" if loss else reasoning
        if inline is not None and CLOSE not in message["content"] and "tool_calls" not in message:
            return "", UNFINISHED
        bare = text if inline is None else text.lstrip("\n")
        marked = {key: value for key, value in message.items() if key not in FIELDS} | {"content": bare and TEXT}
        history = conversation._replace(messages=conversation.messages[:number])
        frame = self._ended(self._frame(history, marked | ({FIELDS[0]: REASONING} if reasoning else {}), prompt))
        if bare and TEXT not in frame:
            return "", LOST_TEXT

        own_block, rest = split_reasoning(frame, is_open)
        if REASONING not in frame and not closes_reasoning(prompt):
            if inline is not None and own_block is None and not is_open and bare and not message.get(FIELDS[0]):
                bare = message["content"]  # the template knows nothing of reasoning, so the data's own form stands
            elif reasoning or (is_open and own_block is None):
                # Without the closing tag, the engine would take the answer for reasoning.
                start = "" if is_open else f"{OPEN}\n"
                frame = f"{start}{REASONING}\n{CLOSE}\n\n" + rest.lstrip("\n")
        filling = {TEXT: self.controls.in_answers.guard(bare), REASONING: self.controls.guard(reasoning)}
        return re.sub(f"{TEXT}|{REASONING}", lambda mark: filling[mark[0]], frame), loss

    def _frame(self, history: Conversation, answer: Message, prompt: str) -> str:
        """What the template writes for `answer`, past the point at which `prompt` leaves the turn."""
        whole = self.format.render(history._replace(messages=[*history.messages, answer]))
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The earlier turns may read otherwise now, so the two are compared from the end of the last one.
        *earlier, question = history.messages
        asked = history._replace(messages=[*earlier, question | {"content": question["content"] + QUESTION}])
        prompt = self.format.render(asked, ask=True).rpartition(QUESTION)[2]
        whole = self.format.render(asked._replace(messages=[*asked.messages, answer])).rpartition(QUESTION)[2]
        shared = commonprefix([prompt, whole])  # noqa: RUF071
        if shared != prompt:
            shared = re.sub(r"[<\[][^<>\[\]]*\Z", "", shared)  # two tags may start alike
        return whole[len(shared) :]

    def _ended(self, frame: str) -> str:
        """Up to the token that ends the turn. If the template writes none, the model could not learn to stop."""
        start = max(frame.find(TEXT), frame.find(REASONING), 0)
        if self._end_token and (at := frame.rfind(self._end_token, start)) >= 0:
            return frame[: at + len(self._end_token)]
        frame = frame.rstrip()
        has_own = frame.endswith(tuple(self.controls.special))  # as some models have for a call
        return frame if has_own else frame + self.format.template.special_tokens.get("eos_token", "")

    @cached_property
    def _end_token(self) -> str | None:
        """The first special token after the text of a plain answer, or else the first control token."""
        plain = Conversation([{"role": "user", "content": "0"}, {"role": "assistant", "content": TEXT}])
        with suppress(UsageError):
            found = self.controls.pattern.findall(self.format.render(plain).partition(TEXT)[2])
            return min(found, key=lambda token: token not in self.controls.special, default=None)
        return None
