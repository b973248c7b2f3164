"""The tools that a chat offers, and the grammar that holds a call to its tool's schema."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from bypath.checkpoint import reasoning
from bypath.checkpoint.messages import GRANITE_CALL, HERMES_CLOSE, HERMES_OPEN
from bypath.engine.grammar import Grammar
from bypath.engine.schema import Schema, check_size
from bypath.engine.stops import special_spellings
from bypath.errors import UsageError, check_text

MOST_TOOLS = 1024
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class ToolChoiceError(UsageError):
    """A tool_choice that the tools cannot meet."""


@dataclass(frozen=True)
class Toolset:
    described: list[dict[str, Any]]  # as the caller gave them, for the chat template
    functions: dict[str, dict[str, Any]]  # those that may be called, by name
    must_call: bool
    parallel: bool

    @cached_property
    def schemas(self) -> dict[str, Schema]:
        """Of the tools whose calls are held to them. As in OpenAI's API, a chosen call is free unless it is strict."""
        held, size = {}, 0
        for name, function in self.functions.items():
            if self.must_call or function.get("strict"):
                held[name] = Schema(_arguments_schema(function))
                check_size(size := size + held[name].size)
        return held

    def grammar(self, tokenizer: Tokenizer, answer: Schema | None) -> Grammar | None:
        """`answer` is the schema for a turn that calls nothing, if that is constrained too."""
        if not (schemas := [*self.schemas.values(), *filter(None, [answer])]):
            return None
        check_size(sum(schema.size for schema in schemas))
        specials = {text: f"<[{token}]>" for token, text in special_spellings(tokenizer).items()}
        is_granite = tokenizer.token_to_id(GRANITE_CALL) is not None
        opener = GRANITE_CALL if is_granite else HERMES_OPEN
        rules = {"open": specials.get(opener, _literal(opener)), **self._call_rules()}
        if is_granite:
            rules["calls"] = '"[" call (", " call)* "]"' if self.parallel else '"[" call "]"'
        else:
            rules["body"] = rf'"\n" call "\n" {specials.get(HERMES_CLOSE, _literal(HERMES_CLOSE))}'
            rules["calls"] = r'body ("\n" open body)*' if self.parallel else "body"
        if self.must_call:
            rules["start"] = "open calls"
        elif answer:
            rules |= {"start": "open calls | answer", "answer": answer.rule}
        else:
            # A lazy rule ends at its first match, so the text cannot run past an opener.
            rules |= {"TEXT": "/(?s:.*)/", "text_and_open[lazy]": f"TEXT {_literal(opener)}"}
            rules["start"] = "TEXT | text_and_open calls" + (" | TEXT? open calls" if opener in specials else "")
        lark = "\n".join(f"{name}: {body}" for name, body in rules.items())
        if self.must_call or answer:
            return Grammar(lark, schemas, answer)
        thinking = [token for token, text in special_spellings(tokenizer).items() if text == reasoning.OPEN]
        return Grammar(lark, schemas, json_after=opener.encode(), asides=thinking)

    def _call_rules(self) -> dict[str, str]:
        rules, calls = {"free": Schema({"type": "object"}).rule}, []
        for index, name in enumerate(self.functions):
            rules[f"arguments_{index}"] = self.schemas[name].rule if name in self.schemas else "free"
            head = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            calls.append(f'{_literal(head)} arguments_{index} "}}"')
        return rules | {"call": " | ".join(calls)}


def toolset(tools: Any, choice: Any = "auto", parallel: bool = True) -> Toolset | None:
    """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. None if nothing may be called."""
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if not isinstance(tools, list | tuple | None):
        raise UsageError(f"tools must be a list, not a {type(tools).__name__}.")
    if len(tools or ()) > MOST_TOOLS:
        raise UsageError(f"There are {len(tools or ()):,} tools, past the limit of {MOST_TOOLS:,}.")
    functions = {}
    for index, tool in enumerate(tools or ()):
        function = _function(tool, f"tools[{index}]")
        if function["name"] in functions:
            raise UsageError(f"Two tools are named {function['name'][:80]!r}. Rename one.")
        functions[function["name"]] = function
    if not functions:
        raise ToolChoiceError("This tool_choice needs at least one tool in tools.")
    if choice in ("auto", "required"):
        return Toolset(list(tools or ()), functions, choice == "required", parallel)
    named = choice.get("function") if isinstance(choice, dict) else None
    name = named.get("name") if isinstance(named, dict) else None
    if not isinstance(name, str):
        raise ToolChoiceError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": NAME}}.'
        )
    if name not in functions:
        raise ToolChoiceError(f"tool_choice names {name[:80]!r}, which is not in tools.")
    return Toolset(list(tools or ()), {name: functions[name]}, must_call=True, parallel=False)


def _function(tool: Any, place: str) -> dict[str, Any]:
    """Chat templates also take the function alone, without the object around it."""
    is_function = isinstance(tool, dict) and tool.get("type", "function") == "function"
    function = tool.get("function", tool) if is_function else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UsageError(f'{place} must be {{"type": "function", "function": {{"name": NAME, "parameters": SCHEMA}}}}.')
    if not isinstance(function.get("parameters"), dict | None):
        raise UsageError(f"The parameters of {place} must be a JSON schema.")
    check_text(function["name"])
    return function


def _arguments_schema(function: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists, though JSON Schema would allow any others."""
    schema = function.get("parameters") or {"properties": {}}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= PLAIN_KEYWORDS and isinstance(required, list)
    if is_plain and isinstance(listed, dict) and all(str(name) in listed for name in required):
        schema = schema | {"additionalProperties": False}
    return schema | {"type": "object"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
