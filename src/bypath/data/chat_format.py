"""How the conversations in the data are written out for a model: by its own chat template, or else by a plain one."""

import json
from datetime import datetime
from functools import cached_property
from pathlib import Path

from bypath.checkpoint.chat import ChatTemplate, chat_template
from bypath.checkpoint.controls import ControlTokens, guarded_tokenizer
from bypath.checkpoint.messages import TOOLS_CLOSING, TOOLS_OPENING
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
    "{{ message.role | capitalize }}: {{ (message.content or '') | trim }}"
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

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    @cached_property
    def template(self) -> ChatTemplate:
        if self.folder is None:
            return ChatTemplate(PLAIN_TEMPLATE, {"eos_token": END_OF_TEXT})
        if template_texts(self.folder):
            return chat_template(self.folder)
        special = special_tokens(self.folder)
        if "eos_token" not in special:
            raise UsageError(f"{self.folder} has no chat template, nor an eos_token with which to end a turn.")
        start = "{{ bos_token }}" if start_ids(read_tokenizer(self.folder)) else ""
        return ChatTemplate(start + PLAIN_TEMPLATE, special)

    @cached_property
    def controls(self) -> ControlTokens:
        if self.folder is None or not (self.folder / "tokenizer.json").is_file():
            return ControlTokens([END_OF_TEXT])
        return guarded_tokenizer(read_tokenizer(self.folder)).controls

    def render(self, conversation: Conversation, turns: int | None = None, ask: bool = False) -> str:
        """Its first `turns` messages, as text for a GuardedTokenizer."""
        variables = {"strftime_now": FIXED_DATE.strftime}
        messages = conversation.messages[:turns]
        return self.template.render_guarded(self.controls, messages, conversation.tools, variables, ask)
