"""What a convention must say: how its calls are read from text, and the grammar that holds them to their schemas."""

import re
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

from bypath.engine.call_rules import Rules, literal
from bypath.engine.grammar import Grammar
from bypath.engine.literals import DECODER, to_json
from bypath.engine.schema import Schema
from bypath.engine.tools import Toolset


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]  # in which a number is a literals.Number


Found = tuple[list[Call], int]  # with where they end


class Convention:
    openers: tuple[str, ...]  # the first is the one that a grammar writes
    tags: tuple[str, ...] = ()  # its other markers, which the parser must see even if they are special tokens
    hidden: tuple[str, ...] = ()  # openers that are not shown, even if no call follows
    endings: tuple[str, ...]  # one of these, or the end of the turn, ends a call
    only_at_start = False  # of the answer
    is_json = True  # all that follows an opener
    is_parallel = True

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        """The calls whose opener is at `start`. It raises ValueError if they are not whole, or not yet."""
        raise NotImplementedError

    def calls_rule(self, rules: Rules, tools: Toolset) -> str:
        """The body of a Lark rule, for all that follows the first opener."""
        raise NotImplementedError

    def new_id(self) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"

    def is_in_argument(self, text: str) -> bool:
        """Whether the text ends within a call, where a tag for reasoning is only text."""
        return any(opener in text for opener in self.openers)

    def is_weighing_an_argument(self, reasoning: str) -> bool:
        """The same, within a call that is only a part of the reasoning."""
        return False

    def finds(self, call: Call, text: str, tools: Toolset) -> bool:
        for opener in re.finditer("|".join(map(re.escape, self.openers)), text):
            with suppress(ValueError):
                if self.read(text, opener.start(), tools, is_last=True)[0] == [call]:
                    return True
        return False

    def grammar(self, rules: Rules, tools: Toolset | None, answer: Schema | None) -> Grammar:
        """`answer` is the schema for a turn that calls nothing, if that is constrained too."""
        if tools is None:
            assert answer
            return rules.grammar(answer.rule, answer)
        opener = self.opener(rules)
        opening, calls = rules.marker(opener), rules.add(self.calls_rule(rules, tools))
        if tools.must_call or answer:
            others = "" if tools.must_call or not answer else f" | {rules.add(answer.rule)}"
            return rules.grammar(f"{opening} {calls}{others}", answer, is_json=self.is_json)
        if self.only_at_start:
            return rules.grammar(f"{opening} {calls} | {rules.text_without(opener)}", is_json=False)
        free = f"TEXT | {rules.until(opener, or_spelled=True)} {calls}"
        return rules.grammar(free, is_json=self.is_json, free_until=opener)

    def opener(self, rules: Rules) -> str:
        return self.openers[0]

    def past_opener(self, text: str, start: int) -> int:
        return start + max(len(opener) for opener in self.openers if text.startswith(opener, start))


def past(pattern: str, text: str, at: int) -> re.Match[str]:
    """The pattern must come next, after any blanks."""
    if not (found := re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(text, at)):
        raise ValueError(f"{pattern} does not follow")
    return found


def json_call(value: Any, keys: tuple[str, ...] = ("arguments", "parameters")) -> Call:
    """From an object with a name and arguments, which some models write as a string of JSON."""
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise ValueError("not a call")
    arguments: Any = next(filter(None, map(value.get, keys)), {})
    arguments = DECODER.decode(arguments) if type(arguments) is str else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return Call(name, arguments)


def json_arguments_rule(rules: Rules, tools: Toolset, name: str) -> str:
    return rules.add((tools.schemas.get(name) or Schema({"type": "object"})).rule)


def json_call_rule(rules: Rules, tools: Toolset, key: str = "arguments", opening: str = "{") -> str:
    heads = {name: literal(f'{opening}"name": {to_json(name)}, "{key}": ') for name in tools.functions}
    return rules.add(
        " | ".join(f'{head} {json_arguments_rule(rules, tools, name)} "}}"' for name, head in heads.items())
    )
