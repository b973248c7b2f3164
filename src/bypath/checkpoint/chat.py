"""Chat templates, rendered as transformers renders them, except that no part of a chat may vanish.

Many templates pass over what they do not know: tools, calls, a tool's result, a system message. So each chat is first
rendered with a mark in every part. What is missing then is put in a form that the template does write, or is refused.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, reduce
from typing import Any

from tokenizers import Tokenizer

from bypath.checkpoint.controls import GUARD, ControlTokens, GuardedTokenizer, unguarded
from bypath.checkpoint.messages import (
    GRANITE_CALL,
    HERMES_OPEN,
    LFM2_OPEN,
    Message,
    as_user_messages,
    standard_message,
    with_alternating_roles,
    with_calls_as_text,
    with_descriptions,
    with_one_call_a_turn,
    with_one_system_message,
    with_results_from_the_user,
    with_short_ids,
    with_tools_as_text,
    with_words_as_reasoning,
)
from bypath.checkpoint.sandbox import compiled_template
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.tokenizer import special_tokens, template_texts
from bypath.errors import UsageError, check_text

USUAL_ROLES = ("system", "user", "assistant", "tool")
NO_CONTROLS = ControlTokens(())
# Digits come through any filter unchanged.
MARK, MARKS = "7305918264{:09}".format, re.compile(r"7305918264\d{9}")
TOOLS_MARK = MARK(10**8)
MOST_REPAIRS = 6
# Of the turns, in this order; and of the tools.
DEMANDS = (
    with_one_system_message,
    with_alternating_roles,
    with_words_as_reasoning,
    with_one_call_a_turn,
    with_short_ids,
    with_descriptions,
)


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    text: str
    special_tokens: dict[str, str]
    tool_use_text: str | None = None  # some models have a second template, for chats with tools
    date: datetime | None = None  # by default, now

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
            own = {"add_generation_prompt": ask, "strftime_now": (self.date or datetime.now()).strftime}

            def render(turns: list[Message], tools: Any) -> str:
                return template.render({**own, **self.special_tokens, **given, "messages": turns, "tools": tools})

            turns = [_guarded(standard_message(each), controls, names) for each in messages]
            openers = (each for each in (GRANITE_CALL, LFM2_OPEN) if each in source or each in controls.spellings)
            opener = next(openers, HERMES_OPEN)
            if "tool_calls" not in names:
                turns = [with_calls_as_text(turn, opener) for turn in turns]
            if given["tools"] and "tools" not in names:
                turns = with_tools_as_text(turns, given["tools"])
            shown_tools = given["tools"] if "tools" in names else None
            return _in_some_form(
                turns,
                shown_tools,
                lambda each, tools: render(_with_nothing_dropped(each, tools, opener, render), tools),
            )
        except UsageError:
            raise
        except Exception as error:  # a template is a program, and its variables may be of any type
            raise UsageError(f"The model's chat template failed: {error}") from error

    def written_text(self) -> str:
        """Its source and a sample of its output, in which to look for the tokens that it writes."""
        parts = [self.text, self.tool_use_text or ""]
        for roles in (USUAL_ROLES[1:3], USUAL_ROLES[:3], USUAL_ROLES[1:]):
            with suppress(UsageError):
                parts.append(self.render([{"role": role, "content": "0"} for role in roles], ask=True))
        return "\n".join(parts)


def chat_template(folder: Folder) -> ChatTemplate:
    texts = template_texts(folder)
    if "default" not in texts:
        raise UsageError(f"{folder} has no chat template. Give it plain text, or use a chat model.")
    return ChatTemplate(texts["default"], special_tokens(folder), texts.get("tool_use"))


@lru_cache(maxsize=4)
def guarded_tokenizer(tokenizer: Tokenizer, template: ChatTemplate) -> GuardedTokenizer:
    return GuardedTokenizer(tokenizer, template.written_text())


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
    guarded = guarded_tokenizer(tokenizer, template)
    text = template.render_guarded(guarded.controls, messages, tools, variables, ask)
    if check:
        check(unguarded(text))
    check_text(text)
    return guarded.encode(text)


def _guarded(message: Message, controls: ControlTokens, names: frozenset[str]) -> Message:
    guarded, role = controls.guard(message), message["role"]
    if role == "assistant":
        guarded["content"] = controls.in_answers.guard(message["content"])
    # Some templates build a control token around the role, so a role called "end" could close the turn.
    if role not in USUAL_ROLES and role not in names and any(role in each for each in controls.spellings):
        guarded["role"] += GUARD
    return guarded


def _in_some_form(turns: list[Message], tools: Any, render: Callable[[list[Message], Any], str]) -> str:
    """If a template refuses a chat, all the known demands are met, and then the needless ones are undone."""

    def meeting(demands: list[Any]) -> str:
        changed = reduce(lambda each, meet: each if meet is with_descriptions else meet(each), demands, turns)
        return render(changed, with_descriptions(tools) if with_descriptions in demands else tools)

    with suppress(Exception):
        return meeting([])
    try:
        text = meeting(needed := [*DEMANDS])
    except Exception:  # this comes last, since Mistral's templates refuse what it makes
        text = meeting(needed := [with_results_from_the_user, *DEMANDS])
    for demand in [*needed]:
        with suppress(Exception):
            text, needed = meeting(fewer := [each for each in needed if each is not demand]), fewer
    return text


def _with_nothing_dropped(
    turns: list[Message], tools: list[Any] | None, opener: str, render: Callable[[list[Message], Any], str]
) -> list[Message]:
    """Some templates have no place for words beside a call. That is their model's convention, and it stands."""
    marked_tools = _last_marked(tools, TOOLS_MARK) if isinstance(tools, list) and tools else tools
    for _ in range(MOST_REPAIRS):
        marks = MARKS.findall(render([_marked(turn, 2 * at) for at, turn in enumerate(turns)], marked_tools))
        found = {mark: place for place, mark in enumerate(marks)}
        spoken = [at for at, turn in enumerate(turns) if _counts(turn) and "tool_calls" not in turn]
        dropped = {at for at in spoken if MARK(2 * at) not in found}
        lacks_calls = any("tool_calls" in turn and MARK(2 * at + 1) not in found for at, turn in enumerate(turns))
        if lacks_calls:
            turns = [with_calls_as_text(turn, opener) for turn in turns]
        elif dropped:
            if odd := next((turns[at]["role"] for at in dropped if turns[at]["role"] not in ("system", "tool")), None):
                raise UsageError(f"The model's chat template drops a message with the role {unguarded(odd)[:40]!r}.")
            turns = as_user_messages(turns, dropped)
        elif tools and marked_tools != tools and TOOLS_MARK not in found:
            turns, marked_tools = with_tools_as_text(turns, tools), tools
        else:
            return _with_words_before_results(turns, found)
    raise UsageError("The model's chat template drops some of the system and tool messages, in any form.")


def _with_words_before_results(turns: list[Message], places: dict[str, int]) -> list[Message]:
    """Gemma 4's template writes a call's words after its result, and then ends the turn too early."""
    start = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    results = (
        at for at in range(start + 1, len(turns)) if "tool_calls" in turns[at - 1] and turns[at]["role"] == "tool"
    )
    if any(places.get(MARK(2 * at - 2), 0) > places[MARK(2 * at)] for at in results):
        return turns[:start] + with_words_as_reasoning(turns[start:])
    return turns


def _counts(turn: Message) -> bool:
    """A tool's result answers its call even if it is empty."""
    return bool(turn["content"]) or turn["role"] == "tool"


def _marked(turn: Message, number: int) -> Message:
    calls = {"tool_calls": _last_marked(turn["tool_calls"], MARK(number + 1))} if "tool_calls" in turn else {}
    return turn | {"content": turn["content"] + MARK(number) * _counts(turn)} | calls


def _last_marked(items: list[Any], mark: str) -> list[Any]:
    """Of tools or calls, the last one's name gets the mark, since a template that writes only one writes the first."""
    *others, last = items
    function = last.get("function", last) if isinstance(last, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        return items
    function = function | {"name": f"{function['name']}{mark}"}
    return [*others, last | {"function": function} if "function" in last else function]
