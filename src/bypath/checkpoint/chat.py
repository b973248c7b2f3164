"""Chat templates, rendered as transformers renders them. A template is a stranger's, so it runs in a sandbox."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from bypath.checkpoint.controls import GUARD, ControlTokens, guarded_tokenizer, unguarded
from bypath.checkpoint.messages import GRANITE_CALL, Message, standard_message, with_calls_as_text, with_tools_as_text
from bypath.checkpoint.tokenizer import special_tokens, template_texts
from bypath.errors import UsageError, check_text

USUAL_ROLES = ("system", "user", "assistant", "tool")
NO_CONTROLS = ControlTokens(())


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    special_tokens: dict[str, str]
    tool_use_text: str | None = None  # some models have a second template, for chats with tools

    def render(
        self,
        messages: list[Message],
        ask: bool = False,
        variables: dict[str, Any] | None = None,
        tools: list[Any] | None = None,
    ) -> str:
        """The text, to show or to measure. With `ask`, it ends by opening the assistant's next turn."""
        return unguarded(self.render_guarded(NO_CONTROLS, messages, tools, variables, ask))

    def render_guarded(
        self,
        controls: ControlTokens,
        messages: list[Message],
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
        ask: bool = False,
    ) -> str:
        """The text for a GuardedTokenizer: the only control tokens in it are the template's own."""
        if not isinstance(messages, list | tuple):
            raise UsageError(f"The messages must be a list, not {str(messages)[:40]}.")
        try:
            given = controls.guard({"tools": None, "documents": None, **(variables or {})})
            given["tools"] = given["tools"] if tools is None else controls.guard(tools)
            source = self.tool_use_text if given["tools"] is not None and self.tool_use_text else self.text
            template, names = compiled_template(source)
            turns = [_guard_role(controls.guard(standard_message(each)), controls, names) for each in messages]
            if "tool_calls" not in names:
                granite = GRANITE_CALL in source or GRANITE_CALL in controls.spellings
                turns = [with_calls_as_text(turn, granite) for turn in turns]
            if given["tools"] and "tools" not in names:
                turns = with_tools_as_text(turns, given["tools"])
            return template.render({"add_generation_prompt": ask, **self.special_tokens, **given, "messages": turns})
        except UsageError:
            raise
        except Exception as error:  # a template is a program, and its variables may be of any type
            raise UsageError(f"The model's chat template failed: {error}") from error


def chat_template(folder: Path) -> ChatTemplate:
    texts = template_texts(folder)
    if "default" not in texts:
        raise UsageError(f"{folder} has no chat template. Give it plain text, or use a chat model.")
    return ChatTemplate(texts["default"], special_tokens(folder), texts.get("tool_use"))


def encode_chat(
    template: ChatTemplate,
    tokenizer: Tokenizer,
    messages: list[Message],
    tools: list[Any] | None = None,
    variables: dict[str, Any] | None = None,
    ask: bool = True,
    check: Callable[[str], None] | None = None,
) -> list[int]:
    """The ids of a chat. No text in the messages, the tools or the variables can become a control token.

    `check` sees the text before it is tokenized, which is the slow part.
    """
    guarded = guarded_tokenizer(tokenizer)
    text = template.render_guarded(guarded.controls, messages, tools, variables, ask)
    if check:
        check(unguarded(text))
    check_text(text)
    return guarded.encode(text)[0]


def _guard_role(message: Message, controls: ControlTokens, names: frozenset[str]) -> Message:
    """Some templates build a control token around the role, so a role called "end" could close the turn."""
    role = message["role"]
    if role in USUAL_ROLES or role in names or not any(role in each for each in controls.spellings):
        return message
    return message | {"role": role + GUARD}


@lru_cache(maxsize=8)
def compiled_template(text: str) -> tuple[Template, frozenset[str]]:
    """The template, and every variable, attribute and constant that it names."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # Generation tags only mark what to train on.
    tree = sandbox.parse(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", text))
    names = {node.name for node in tree.find_all(nodes.Name)} | {node.attr for node in tree.find_all(nodes.Getattr)}
    names |= {str(node.value) for node in tree.find_all(nodes.Const)}
    return sandbox.from_string(tree), frozenset(names)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML. A guard must not be escaped either, or it could not be dropped."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options).replace(json.dumps(GUARD)[1:-1], GUARD)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(unguarded(str(message)))
