"""Finding tool calls in a model's text, as it is written.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` for each call. Granite writes one list
of such objects after `<|tool_call|>`, and some of its models after `<tool_call>`. Whatever is not a whole, valid call
to an offered tool stays text.
"""

import json
import re
import uuid
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from bypath.checkpoint.messages import GRANITE_CALL, HERMES_CLOSE, HERMES_OPEN
from bypath.checkpoint.reasoning import CLOSE, OPEN, ReasoningSplitter, opens_reasoning
from bypath.engine.grammar import Grammar
from bypath.engine.sampling import SchemaError
from bypath.engine.text import BROKEN_ANSWER, Delta, TextGeneration
from bypath.engine.tools import Toolset

ToolCall = dict[str, Any]
OPENERS = (GRANITE_CALL, HERMES_OPEN)
OPENER = re.compile("|".join(map(re.escape, OPENERS)))
BEGUN_OPENERS = tuple(each[:size] for each in OPENERS for size in range(1, len(each)))
# A call that is valid so far, and ends within one of its strings.
_STRING = r'"(?:\\.|[^"\\])*+'
IN_ARGUMENT = re.compile(
    rf'(?:{OPENER.pattern})\s*[{{[](?:[\s\d{{}}[\],:.eE+-]|true|false|null|{_STRING}")*+({_STRING})\\?\Z', re.DOTALL
)
PROMPT_END_TOKENS, RECENT_CHARACTERS = 32, 2**14
CLOSER = re.compile(rf"\s*{HERMES_CLOSE}")


class CallParser:
    def __init__(self, names: Collection[str]) -> None:
        self._names, self._held = names, ""
        self._is_after_call = False  # the blanks around a call are not text

    @property
    def is_in_argument(self) -> bool:
        return bool(IN_ARGUMENT.search(self._held))

    def push(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """Return the text that cannot be part of a call, and the calls that are now whole."""
        self._held += text
        shown, calls = "", list[ToolCall]()
        # Only the end of a closer, or of the turn, can end a call.
        while (opener := OPENER.search(self._held)) and (is_last or ">" in text):
            found, end = self._read(opener.end(), is_last)
            if not found and not is_last:
                break
            before = self._held[: opener.start()]
            shown += self._take(before.rstrip() if found else before + opener[0].replace(GRANITE_CALL, ""))
            calls, self._held, self._is_after_call = calls + found, self._held[end:], bool(found)
        free = len(self._held) if is_last else self._free_length()
        text, self._held = self._held[:free], self._held[free:]
        return shown + self._take(text), calls

    def _read(self, start: int, is_last: bool) -> tuple[list[ToolCall], int]:
        """The calls that begin at `start`, and where they end."""
        body = self._held[start:].lstrip()
        try:
            value, length = json.JSONDecoder(strict=False).raw_decode(body)
            calls = [self._call(each) for each in (value if isinstance(value, list) else [value])]
        except (ValueError, RecursionError):
            return [], start
        end = len(self._held) - len(body) + length
        closer = CLOSER.match(self._held, end)
        return (calls, closer.end() if closer else end) if calls and (closer or is_last) else ([], start)

    def _call(self, value: Any) -> ToolCall:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in self._names:
            raise ValueError("not a call to an offered tool")
        arguments = value.get("arguments", value.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
        return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}

    def _free_length(self) -> int:
        """Up to an opener, or to what may become one, and to the blanks before it."""
        if opener := OPENER.search(self._held):
            return len(self._held[: opener.start()].rstrip())
        begun = next((each for each in BEGUN_OPENERS if self._held.endswith(each)), "")
        return len(self._held.removesuffix(begun).rstrip())

    def _take(self, text: str) -> str:
        if self._is_after_call and not text.strip():
            return ""
        self._is_after_call = False
        return text


class ToolGeneration(TextGeneration):
    """Its deltas carry each call once that is whole. A call that the model only weighs in its reasoning stays text."""

    def __init__(self, tools: Toolset, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tools, self._parser, self._has_called = tools, CallParser(tools.functions), False
        # A grammar that binds the whole turn leaves no room for reasoning.
        self._may_reason = not self._constrained or bool(self._constrained.grammar.json_after)
        prompt_end = self._detokenizer.tokenizer.decode(self.prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)
        self._splitter = ReasoningSplitter(self._may_reason and opens_reasoning(prompt_end))
        self._recent, self._sees_tags = "", self._may_reason
        self._hidden_tags = {OPEN, CLOSE}.intersection(self._specials.values())

    def take(self, logits: np.ndarray) -> str | None:
        if self._constrained:
            self._constrained.is_paused = self._splitter.is_open
        return super().take(logits)

    def _text_of(self, token: int) -> str:
        spelled = self._specials.get(token, "")
        return spelled if spelled in (*OPENERS, HERMES_CLOSE, OPEN, CLOSE) else super()._text_of(token)

    def _show(self, delta: Delta, reason: str | None) -> str | None:
        text, calls = "", list[ToolCall]()
        for shown, found in self._parse(delta.text, is_last=bool(reason)):
            text, calls = text + shown, calls + found
        if calls and not self._tools.parallel:
            calls, reason = calls[:1], "stop"
        for function in (call["function"] for call in calls):
            if (schema := self._tools.schemas.get(function["name"])) and not schema.accepts_text(function["arguments"]):
                raise SchemaError(BROKEN_ANSWER)
        self._has_called |= bool(calls)
        reason = "tool_calls" if reason == "stop" and self._has_called else reason
        return super()._show(Delta(text, delta.logprobs, calls), reason)

    def _parse(self, text: str, is_last: bool) -> Iterator[tuple[str, list[ToolCall]]]:
        """A tag at a time, since one in a call's argument, or in backticks, is only text."""
        for part in re.split("(?=<)", text):
            if part.startswith("<") and self._splitter.is_open:
                weighed = IN_ARGUMENT.search(self._recent)
                self._sees_tags = not weighed or "\n" in weighed[1]  # a call that it only weighs may break off
            elif part.startswith("<"):
                self._sees_tags = self._may_reason and not self._parser.is_in_argument and self._recent[-1:] != "`"
            self._recent = (self._recent + part)[-RECENT_CHARACTERS:]
            yield from map(self._parse_run, self._splitter.push(part, sees_tags=self._sees_tags))
        if is_last:
            yield from map(self._parse_run, self._splitter.push("", is_last=True))
            yield self._parser.push("", is_last=True)

    def _parse_run(self, run: tuple[str, bool]) -> tuple[str, list[ToolCall]]:
        text, is_reasoning = run
        shown, calls = self._parser.push("", is_last=True) if is_reasoning else self._parser.push(text, is_last=False)
        return shown + text * (is_reasoning and text not in self._hidden_tags), calls

    def _meets_grammar(self, grammar: Grammar) -> bool:
        return not self._tools.must_call and super()._meets_grammar(grammar)
