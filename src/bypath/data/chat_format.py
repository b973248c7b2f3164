"""How the conversations in the data are written out for a model: by its own chat template, or else by a plain one."""

import json
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from bypath.checkpoint.chat import ChatTemplate, chat_template, guarded_tokenizer
from bypath.checkpoint.controls import ControlTokens, unguarded
from bypath.checkpoint.messages import TOOLS_CLOSING, TOOLS_OPENING
from bypath.checkpoint.reasoning import FIELDS, split_reasoning
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.tokenizer import read_tokenizer, special_tokens, start_ids, template_texts
from bypath.data.documents import Conversation
from bypath.errors import UsageError

# Some templates write today's date. The data must not change overnight, or a run could not resume.
FIXED_DATE = datetime(2025, 1, 1)
END_OF_TEXT = "<|endoftext|>"  # the one special token of a tokenizer that Bypath trains
# It uses only plain words and the end token, so a base model has no new token to learn.
PLAIN_TEMPLATE = (
    "{% if tools %}System: {{ " + json.dumps(TOOLS_OPENING) + " }}"
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    "{{ " + json.dumps(TOOLS_CLOSING) + " }}\n{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '\\n' if message.content or not loop.first }}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n</tool_call>"
    "{% endfor %}"
    "{{ eos_token if message.role == 'assistant' }}\n"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


class ChatFormat:
    """`folder` holds the tokenizer, or is None for one that is yet to be trained. It is read on first use."""

    def __init__(self, folder: Folder | None) -> None:
        self.folder = folder

    @cached_property
    def template(self) -> ChatTemplate:
        if self.folder is None:
            return ChatTemplate(PLAIN_TEMPLATE, {"eos_token": END_OF_TEXT}, date=FIXED_DATE)
        if template_texts(self.folder):
            return replace(chat_template(self.folder), date=FIXED_DATE)
        special = special_tokens(self.folder)
        if "eos_token" not in special:
            raise UsageError(f"{self.folder} has no chat template, nor an eos_token with which to end a turn.")
        start = "{{ bos_token }}" if start_ids(read_tokenizer(self.folder)) else ""
        return ChatTemplate(start + PLAIN_TEMPLATE, special)

    @cached_property
    def controls(self) -> ControlTokens:
        if self.folder is None or not (self.folder / "tokenizer.json").is_file():
            return ControlTokens([END_OF_TEXT])
        return guarded_tokenizer(read_tokenizer(self.folder), self.template).controls

    def render(self, conversation: Conversation, turns: int | None = None, ask: bool = False) -> str:
        """Its first `turns` messages, as text for a GuardedTokenizer."""
        messages = conversation.messages[:turns]
        return self.template.render_guarded(self.controls, messages, conversation.tools, ask=ask)


def leaves_out(conversation: Conversation, rendered: str) -> bool:
    """Whether the text of a whole conversation lacks some of an answer's reasoning or words."""
    answers = [message for message in conversation.messages if message["role"] == "assistant"]
    parts = (part for each in answers for part in (each.get(FIELDS[0]), *split_reasoning(each["content"])))
    text, at = unguarded(rendered), 0
    return any((at := text.find(part.strip(), at)) < 0 for part in parts if part)
