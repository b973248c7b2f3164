"""LFM2: a Python list of calls, as in `<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>`."""

import re
from typing import Any

from bypath.checkpoint.messages import LFM2_CLOSE, LFM2_OPEN
from bypath.engine.call_rules import Json, Rules, literal, plain_arguments, plain_form
from bypath.engine.conventions.base import Call, Convention, Found, json_arguments_rule, json_call, past
from bypath.engine.literals import read_json, read_pairs
from bypath.engine.tools import Toolset


class Lfm2(Convention):
    openers, tags, hidden, is_json = (LFM2_OPEN,), (LFM2_CLOSE,), (LFM2_OPEN,), False
    endings = (LFM2_CLOSE,)

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        calls, at = [], past(r"\[", text, self.past_opener(text, start)).end()
        while not (head := past(r"\]|([^\s(,\[\]{]+)\((\*\*)?|(?=\{)", text, at))[0].endswith("]"):
            if not head[1]:  # told to write JSON, it does
                value, at = read_json(text, head.end())
                calls.append(json_call(value))
            elif head[2]:
                value, at = read_json(text, head.end())
                calls.append(json_call({"name": head[1], "arguments": value}))
                at = past(r"\)", text, at).end()
            else:
                arguments, at = read_pairs(text, head.end(), "=", ")")
                calls.append(Call(head[1], arguments))
            at = past(r",|(?=\])", text, at).end()
        return calls, past(rf"\](?:\s*{re.escape(LFM2_CLOSE)})" + "?" * is_last, text, at).end()

    def calls_rule(self, rules: Rules, tools: Toolset) -> str:
        call = rules.add(
            " | ".join(f'{literal(name + "(")} {_arguments(rules, tools, name)} ")"' for name in tools.functions)
        )
        return f'"[" {call} ' + f'(", " {call})* ' * tools.parallel + f'"]" {rules.marker(LFM2_CLOSE)}'


def _arguments(rules: Rules, tools: Toolset, name: str) -> str:
    if name not in tools.schemas:
        pair = rules.add(rf'/[\w.-]+=/ ({rules.json({}, {})} | "True" | "False" | "None")')
        return rules.add(f'({pair} (", " {pair})*)?')
    root = tools.arguments_schema(name)
    if not (plain := plain_arguments(root)):
        return f'"**" {json_arguments_rule(rules, tools, name)}'
    listed = plain.schema.get("properties", {})
    pairs = {key: f"{literal(key + '=')} {_value_rule(rules, each, root)}" for key, each in listed.items()}
    return rules.members(pairs, plain.schema.get("required", []), ", ")


def _value_rule(rules: Rules, schema: Any, root: Json) -> str:
    """JSON is Python too, but for its three words."""
    plain = plain_form(schema)
    words = [*['"True"', '"False"'] * (plain.kind == "boolean"), *['"None"'] * plain.is_nullable] if plain else []
    return rules.add(" | ".join([rules.json(schema, root), *words]))


CONVENTIONS = [Lfm2()]
