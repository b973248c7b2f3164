"""Llama 3: an answer that is nothing but `{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`."""

from bypath.engine.call_rules import Rules
from bypath.engine.conventions.base import Call, Convention, Found, json_call, json_call_rule
from bypath.engine.literals import read_json
from bypath.engine.tools import Toolset

PYTHON_TAG = "<|python_tag|>"


class Llama3(Convention):
    openers, hidden, endings = ("{", PYTHON_TAG), (PYTHON_TAG,), ("}",)
    only_at_start, is_parallel = True, False  # its template takes back only one call
    is_json = False  # since its opener is a part of the JSON

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        value, end = read_json(text, start + len(PYTHON_TAG) * text.startswith(PYTHON_TAG, start))
        return [json_call(value)], end

    def finds(self, call: Call, text: str, tools: Toolset) -> bool:
        return f'{{"name": "{call.name}", "parameters": ' in text and super().finds(call, text, tools)

    def calls_rule(self, rules: Rules, tools: Toolset) -> str:
        return json_call_rule(rules, tools, "parameters", opening="")


CONVENTIONS = [Llama3()]
