"""Qwen3.5 and Qwen3-Coder: `<tool_call><function=F><parameter=K>V</parameter></function></tool_call>`, a line each.

A string stands as it is, with no quotes, so only the tool's schema says what type a value has.
"""

from typing import Any

from bypath.checkpoint.messages import HERMES_CLOSE, HERMES_OPEN
from bypath.engine.call_rules import Json, Rules, literal, plain_arguments, plain_form
from bypath.engine.conventions.base import Call, Convention, Found, json_arguments_rule, json_call, past
from bypath.engine.literals import as_value, read_json
from bypath.engine.tools import Toolset, typed

PARAMETER = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"
END_OF_VALUE = "\n</parameter>\n"


class QwenXml(Convention):
    openers = (HERMES_OPEN, "<function=")  # Qwen3-Coder often leaves out the first
    tags, endings, is_json = (HERMES_CLOSE,), (HERMES_CLOSE,), False

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        head = past(rf"(?:{HERMES_OPEN}\s*)?<function=([^>\n]+)>\s*", text, start)
        name, at, arguments = head[1], head.end(), {}
        if text.startswith("{", at):
            value, at = read_json(text, at)
            arguments = json_call({"name": name, "arguments": value}).arguments
        while past(r"<parameter=|</function>", text, at)[0].endswith("="):
            parameter = past(PARAMETER, text, at)
            arguments[parameter[1]], at = _value(parameter[2], tools, name, parameter[1]), parameter.end()
        closer = rf"</function>(?:\s*{HERMES_CLOSE})" + "?" * is_last
        return [Call(name, arguments)], past(closer, text, at).end()

    def finds(self, call: Call, text: str, tools: Toolset) -> bool:
        return HERMES_OPEN in text and super().finds(call, text, tools)

    def calls_rule(self, rules: Rules, tools: Toolset) -> str:
        heads = {name: literal(f"\n<function={name}>\n") for name in tools.functions}
        call = rules.add(" | ".join(f"{head} {_arguments(rules, tools, name)}" for name, head in heads.items()))
        body = rules.add(rf'{call} "</function>\n" {rules.marker(HERMES_CLOSE)}')
        return body + rf' ("\n" {rules.marker(HERMES_OPEN)} {body})*' * tools.parallel


def _value(text: str, tools: Toolset, name: str, key: str) -> Any:
    schema = tools.parameter(name, key)
    is_json = name in tools.schemas and not ((plain := plain_form(schema)) and plain.kind == "string")
    return as_value(text) if is_json else typed(text, tools.types(name, key), is_bare=True)


def _arguments(rules: Rules, tools: Toolset, name: str) -> str:
    if name not in tools.schemas:
        return rules.add(rf'("<parameter=" /[^>\n]+/ ">\n" {rules.until(END_OF_VALUE)})*')
    root = tools.arguments_schema(name)
    if not (plain := plain_arguments(root)):
        return rf'{json_arguments_rule(rules, tools, name)} "\n"'
    listed = plain.schema.get("properties", {})
    pairs = {
        key: literal(f"<parameter={key}>\n") + " " + _value_rule(rules, each, root) for key, each in listed.items()
    }
    return rules.members(pairs, plain.schema.get("required", []), "")


def _value_rule(rules: Rules, schema: Any, root: Json) -> str:
    plain = plain_form(schema)
    if not plain or plain.kind not in ("string", "boolean"):
        return f"{rules.json(schema, root)} {literal(END_OF_VALUE)}"
    if plain.kind == "string" and "enum" not in plain.schema:
        return rules.until(END_OF_VALUE)
    words = [*plain.schema.get("enum", ["true", "false", "True", "False"]), *["null", "None"] * plain.is_nullable]
    return rules.add(" | ".join(literal(word + END_OF_VALUE) for word in words))


CONVENTIONS = [QwenXml()]
