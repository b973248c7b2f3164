"""JSON between tags, as Hermes, Qwen2.5 and Qwen3 write it: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`.

Granite writes one list of such objects after `<|tool_call|>`, and some of its models after `<tool_call>`.
"""

import re

from bypath.checkpoint.messages import GRANITE_CALL, HERMES_CLOSE, HERMES_OPEN
from bypath.engine.call_rules import Rules
from bypath.engine.conventions.base import Convention, Found, json_call, json_call_rule
from bypath.engine.literals import read_json
from bypath.engine.tools import Toolset

CLOSER = re.compile(rf"\s*{HERMES_CLOSE}")
# A call that is valid so far, and ends within one of its strings.
_STRING = r'"(?:\\.|[^"\\])*+'
IN_ARGUMENT = re.compile(
    rf"(?:{re.escape(GRANITE_CALL)}|{HERMES_OPEN})"
    rf'\s*[{{[](?:[\s\d{{}}[\],:.eE+-]|true|false|null|{_STRING}")*+({_STRING})\\?\Z',
    re.DOTALL,
)


class Hermes(Convention):
    openers, hidden = (HERMES_OPEN, GRANITE_CALL), (GRANITE_CALL,)
    tags = endings = (HERMES_CLOSE,)

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        value, end = read_json(text, self.past_opener(text, start))
        if not (closer := CLOSER.match(text, end)) and not is_last:
            raise ValueError("its closer may still come")
        return [*map(json_call, value if isinstance(value, list) else [value])], closer.end() if closer else end

    def is_in_argument(self, text: str) -> bool:
        return bool(IN_ARGUMENT.search(text))

    def is_weighing_an_argument(self, reasoning: str) -> bool:
        """A call that the model only weighs may break off, so a string with a line break in it does not count."""
        return bool(found := IN_ARGUMENT.search(reasoning)) and "\n" not in found[1]  # type: ignore[index]

    def opener(self, rules: Rules) -> str:
        return HERMES_OPEN if rules.tokenizer.token_to_id(GRANITE_CALL) is None else GRANITE_CALL

    def calls_rule(self, rules: Rules, tools: Toolset) -> str:
        call = json_call_rule(rules, tools)
        if self.opener(rules) == GRANITE_CALL:
            return f'"[" {call} ' + f'(", " {call})* ' * tools.parallel + '"]"'
        body = rules.add(rf'"\n" {call} "\n" {rules.marker(HERMES_CLOSE)}')
        return body + rf' ("\n" {rules.marker(HERMES_OPEN)} {body})*' * tools.parallel


CONVENTIONS = [Hermes()]
