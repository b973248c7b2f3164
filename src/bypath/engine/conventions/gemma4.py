"""Gemma 4: `<|tool_call>call:F{key:<|"|>text<|"|>}<tool_call|>`. Keys are bare, and a string has a token for quotes."""

import re
from typing import Any

from bypath.engine.call_rules import Json, Plain, Rules, literal, plain_arguments, plain_form
from bypath.engine.conventions.base import Call, Convention, Found, json_arguments_rule, past
from bypath.engine.literals import read_pairs
from bypath.engine.tools import Toolset

OPENER, CLOSER, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'


class Gemma4(Convention):
    openers, tags, hidden, is_json = (OPENER,), (CLOSER, QUOTE), (OPENER,), False
    endings = (CLOSER,)

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        head = past(r"call:([^\s{]+)\{", text, self.past_opener(text, start))
        arguments, at = read_pairs(text, head.end(), ":", "}", QUOTE)
        closer = re.compile(rf"(?:\s*{re.escape(CLOSER)})" + "?" * is_last).match(text, at)
        if not closer:
            raise ValueError("its closer may still come")
        return [Call(head[1], arguments)], closer.end()

    def calls_rule(self, rules: Rules, tools: Toolset) -> str:
        call = rules.add(
            " | ".join(f"{literal('call:' + name)} {_arguments(rules, tools, name)}" for name in tools.functions)
        )
        return call + f" ({rules.marker(OPENER)} {call})*" * tools.parallel


def _arguments(rules: Rules, tools: Toolset, name: str) -> str:
    """With the closer."""
    if name not in tools.schemas:
        quoted = f"({rules.until(QUOTE)})* " if rules.marker(QUOTE) != literal(QUOTE) else ""
        return f'"{{" {quoted}{rules.until(CLOSER)}'
    root = tools.arguments_schema(name)
    plain = plain_arguments(root)
    return f"{_object(rules, plain, root) if plain else json_arguments_rule(rules, tools, name)} {rules.marker(CLOSER)}"


def _object(rules: Rules, plain: Plain, root: Json) -> str:
    """Its template sorts the keys."""
    listed = sorted(plain.schema.get("properties", {}).items(), key=lambda item: item[0].lower())
    pairs = {key: f"{literal(key + ':')} {_value(rules, each, root)}" for key, each in listed}
    return f'"{{" {rules.members(pairs, plain.schema.get("required", []), ",")} "}}"'


def _value(rules: Rules, schema: Any, root: Json) -> str:
    plain, quote = plain_form(schema), rules.marker(QUOTE)
    if not plain or plain.kind == "boolean":
        return rules.json(schema, root)
    if plain.kind == "object":
        body = _object(rules, plain, root)
    elif plain.kind == "array":
        item = _value(rules, plain.schema.get("items", {}), root)
        body = f'"[" ({item} ("," {item})*)? "]"'
    elif "enum" in plain.schema:
        body = f"{quote} ({' | '.join(map(literal, plain.schema['enum']))}) {quote}"
    else:
        body = f"{quote} {rules.until(QUOTE)}"
    return rules.add(body + ' | "null"' * plain.is_nullable)


CONVENTIONS = [Gemma4()]
