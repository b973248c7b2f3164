"""Mistral: `[TOOL_CALLS]` and a JSON list of calls, or in later models `[TOOL_CALLS]NAME[ARGS]{...}` for each."""

import uuid

from bypath.checkpoint.messages import SHORT_ID
from bypath.engine.call_rules import Rules, literal
from bypath.engine.conventions.base import Convention, Found, json_arguments_rule, json_call, json_call_rule, past
from bypath.engine.literals import read_json
from bypath.engine.tools import Toolset

OPENER, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class MistralList(Convention):
    openers, hidden, endings = (OPENER,), (OPENER,), ("]", "}")

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        value, end = read_json(text, self.past_opener(text, start))
        return [*map(json_call, value if isinstance(value, list) else [value])], end

    def new_id(self) -> str:
        return uuid.uuid4().hex[:SHORT_ID]

    def calls_rule(self, rules: Rules, tools: Toolset) -> str:
        call = json_call_rule(rules, tools)
        return f'"[" {call} ' + f'(", " {call})* ' * tools.parallel + '"]"'


class MistralNamed(MistralList):
    tags, is_json = (CALL_ID, ARGS), False

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        head = past(r"([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", text, self.past_opener(text, start))
        arguments, end = read_json(text, head.end())
        return [json_call({"name": head[1], "arguments": arguments})], end

    def calls_rule(self, rules: Rules, tools: Toolset) -> str:
        middle = rules.add(f"({rules.marker(CALL_ID)} /[a-zA-Z0-9]{{{SHORT_ID}}}/)? {rules.marker(ARGS)}")
        calls = (f"{literal(name)} {middle} {json_arguments_rule(rules, tools, name)}" for name in tools.functions)
        call = rules.add(" | ".join(calls))
        return call + f" ({rules.marker(OPENER)} {call})*" * tools.parallel


CONVENTIONS = [MistralList(), MistralNamed()]
