"""Cutting a model's turn, as it is written, into reasoning, text and tool calls.

Whatever is not a whole, valid call to an offered tool stays text, and so a call is given only once it is whole. The
result does not depend on how the text is cut into pieces.
"""

import re
from typing import Any, NamedTuple

from bypath.checkpoint.controls import GUARD, unguarded
from bypath.checkpoint.reasoning import ReasoningSplitter, Tags, begun_at_end
from bypath.engine.conventions import harmony
from bypath.engine.conventions.base import Convention
from bypath.engine.literals import to_json
from bypath.engine.tools import Toolset, typed

ToolCall = dict[str, Any]
RECENT_CHARACTERS = 2**14
QUOTES, OPENING_QUOTE = "`\"'", re.compile(r"""[\s(][`"']""")


class Parsed(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple[ToolCall, ...] = ()

    def then(self, later: "Parsed") -> "Parsed":
        return Parsed(self.reasoning + later.reasoning, self.text + later.text, self.calls + later.calls)


def read_calls(convention: Convention, tools: Toolset, text: str, start: int, is_last: bool) -> tuple[Parsed, int]:
    """In OpenAI's form, with where they end; or nothing, if they are not whole and valid."""
    try:
        calls, end = convention.read(text, start, tools, is_last)
        found = []
        for name, given in calls if all(call.name in tools.functions for call in calls) else ():
            arguments = {key: typed(value, tools.types(name, key)) for key, value in given.items()}
            function = {"name": name, "arguments": to_json(arguments)}
            found.append({"id": convention.new_id(), "type": "function", "function": function})
    except (ValueError, RecursionError):
        return Parsed(), start
    return Parsed(calls=tuple(found)), end


class CallParser:
    """For the answer, which follows any reasoning."""

    def __init__(self, convention: Convention, tools: Toolset) -> None:
        self._convention, self._tools, self._held = convention, tools, ""
        self._opener = re.compile("|".join(map(re.escape, convention.openers)))
        self._is_after_call = False  # the blanks around a call are not text
        self._has_text, self._before = False, " "  # the two characters before what is held

    @property
    def is_in_argument(self) -> bool:
        return bool(self._next_opener()) and self._convention.is_in_argument(self._held)

    def push(self, text: str, is_last: bool) -> Parsed:
        """Return the text that cannot be part of a call, and the calls that are now whole."""
        self._held += text
        may_end = is_last or any(each in self._held[-len(text + each) :] for each in self._convention.endings)
        parsed = Parsed()
        while may_end and (opener := self._next_opener()):
            found, end = read_calls(self._convention, self._tools, self._held, opener.start(), is_last)
            if not found.calls and not is_last:
                break
            before, shown = self._held[: opener.start()], opener[0] * (opener[0] not in self._convention.hidden)
            parsed = parsed.then(self._take(before.rstrip() if found.calls else before + shown)).then(found)
            self._pop(end if found.calls else opener.end())
            self._is_after_call = bool(found.calls)
        return parsed.then(self._take(self._pop(len(self._held) if is_last else self._free_length())))

    def _pop(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        self._before = (self._before + text)[-2:]
        return text

    def _is_unquoted(self, opener: re.Match[str]) -> bool:
        return not OPENING_QUOTE.match((self._before + self._held[: opener.start()])[-2:])

    def _next_opener(self) -> re.Match[str] | None:
        if not self._convention.only_at_start:
            return next(filter(self._is_unquoted, self._opener.finditer(self._held)), None)
        return None if self._has_text else self._opener.match(self._held, len(self._held) - len(self._held.lstrip()))

    def _free_length(self) -> int:
        """Up to an opener, or to what may become one, and to the blanks before it."""
        if opener := self._next_opener():
            return len(self._held[: opener.start()].rstrip())
        return len(self._held.removesuffix(begun_at_end(self._held, self._convention.openers)).rstrip())

    def _take(self, text: str) -> Parsed:
        if self._is_after_call and not text.strip():
            return Parsed()
        self._is_after_call, self._has_text = False, self._has_text or bool(text.strip())
        return Parsed(text=text)


class Trimmed:
    """Text without the blanks at the ends of its blocks, which are joined by an empty line."""

    def __init__(self, label: str = "") -> None:
        self._label, self._held, self._is_in_block, self._joint = label, "", False, ""

    def push(self, text: str) -> str:
        self._held += text
        if not self._is_in_block:
            if self._label.startswith(start := self._held.lstrip()) or not (
                start := start.removeprefix(self._label).lstrip()
            ):
                return ""
            self._held, self._is_in_block, self._joint = self._joint + start, True, "\n\n"
        shown = self._held.rstrip()
        self._held = self._held[len(shown) :]
        return shown

    def end_block(self) -> None:
        self._held, self._is_in_block = "", False


class TaggedTurn:
    """Reasoning between tags. A block opens the turn; with tools it may come anywhere, as a call in it must not run."""

    def __init__(self, convention: Convention, tools: Toolset | None, tags: Tags, is_open: bool) -> None:
        self._convention, self._calls = convention, CallParser(convention, tools) if tools else None
        self._splitter, self._reasoning = ReasoningSplitter(is_open, tags), Trimmed(tags.label)
        markers = (tags.open, tags.close, *(convention.openers + convention.tags if tools else ()))
        self.markers = {each: each for each in markers}  # what it is to be given for a token that spells one
        self.closer, self.has_answered = tags.close, False
        self.is_bound = False  # a grammar holds all of the answer, in which a tag is then only text
        self.must_close = False  # the closer is being forced, and counts wherever it stands
        self._recent, self._follows_reasoning, self._blanks = "", False, ""

    @property
    def is_reasoning(self) -> bool:
        return self._splitter.is_open

    def push(self, text: str, is_last: bool) -> Parsed:
        """A tag at a time, since one in a call's argument, or in quotes, is only text."""
        parsed, first = Parsed(), self.closer[0]
        for part in re.split(f"(?={re.escape(first)})", text):
            if part.startswith(first):
                parsed = parsed.then(self._split("", is_last=True))  # what was held back is no tag after all
            parsed = parsed.then(self._split(part))
        if is_last:
            parsed = parsed.then(self._split("", is_last=True)).then(self._answer(self._take_blanks(), is_last=True))
        return parsed

    def _is_place_for_a_tag(self) -> bool:
        if self.is_reasoning:
            return self.must_close or not self._convention.is_weighing_an_argument(self._recent)
        if not self.has_answered:
            return True
        if not self._calls or self.is_bound:
            return False
        return self._recent[-1] not in QUOTES and not self._calls.is_in_argument

    def _split(self, text: str, is_last: bool = False) -> Parsed:
        parsed, sees_tags = Parsed(), not self._splitter.meets_a_tag(text) or self._is_place_for_a_tag()
        for run, is_reasoning in self._splitter.push(text, is_last, sees_tags):
            self._recent = (self._recent + run)[-RECENT_CHARACTERS:]
            if is_reasoning and run in self._splitter.tags[:2] and sees_tags:
                parsed, self._blanks, self._follows_reasoning = parsed.then(self._answer("", is_last=True)), "", True
                self._reasoning.end_block()
            elif is_reasoning:
                parsed = parsed.then(Parsed(self._reasoning.push(run)))
            elif self.has_answered or run.strip():
                run = run if self.has_answered or not self._follows_reasoning else run.lstrip()
                parsed, self.has_answered = parsed.then(self._answer(self._take_blanks() + run)), True
            elif not self._follows_reasoning:  # these count only if no reasoning follows them
                self._blanks += run
        return parsed

    def _take_blanks(self) -> str:
        blanks, self._blanks = self._blanks, ""
        return blanks

    def _answer(self, text: str, is_last: bool = False) -> Parsed:
        return self._calls.push(text, is_last) if self._calls else Parsed(text=text)


class HarmonyTurn:
    """See conventions/harmony.py. Its markers come with a guard before them, so text that spells one stays text."""

    ENDS = tuple(GUARD + each for each in harmony.ENDS)
    END = re.compile("|".join(map(re.escape, ENDS)))

    def __init__(self, convention: Convention, tools: Toolset | None) -> None:
        self._convention, self._tools, self._reasoning = convention, tools, Trimmed()
        self.markers, self.closer = {each: GUARD + each for each in convention.tags}, harmony.ENDS[0]
        self.has_answered = self.is_bound = self.must_close = False
        self._header: str | None = None  # of the message under way, once it is whole
        self._held = ""

    @property
    def is_reasoning(self) -> bool:
        return self._header is not None and f"{harmony.CHANNEL}analysis" in self._header and not self._is_call

    @property
    def _is_call(self) -> bool:
        return harmony.RECIPIENT in (self._header or "")

    def push(self, text: str, is_last: bool) -> Parsed:
        parsed, self._held = Parsed(), self._held + text
        while True:
            if self._header is None:
                header, marker, body = self._held.partition(GUARD + harmony.MESSAGE)
                if not marker:  # a turn with no header at all is plain text
                    is_plain = is_last and GUARD not in header and harmony.RECIPIENT not in header
                    return parsed.then(Parsed(text=header * is_plain))
                self._header, self._held = unguarded(header), body
            end = self.END.search(self._held)
            if not end and not is_last:
                length = 0 if self._is_call else len(self._held) - len(begun_at_end(self._held, self.ENDS))
                body, self._held = self._held[:length], self._held[length:]
                return parsed.then(self._body(body) if body else Parsed())
            parsed = parsed.then(self._body(self._held[: end.start()] if end else self._held))
            self._header, self._held = None, self._held[end.end() :] if end else ""
            self._reasoning.end_block()

    def _body(self, text: str) -> Parsed:
        text = unguarded(text)
        if self.is_reasoning:
            return Parsed(self._reasoning.push(text))
        self.has_answered, message = True, f"{self._header}{harmony.MESSAGE}{text}"
        if self._is_call and self._tools:
            found, _ = read_calls(self._convention, self._tools, message, message.index(harmony.RECIPIENT), True)
            if found.calls:
                return found
        return Parsed(text=text)
