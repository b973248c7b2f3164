"""The tools that a chat offers, and the types that their schemas give to arguments."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bypath.engine.literals import Number, as_value
from bypath.engine.schema import Schema, check_size
from bypath.errors import UsageError, check_text

MOST_TOOLS, MOST_BRANCH_DEPTH = 1024, 8
JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
JSON_TYPES[type(None)] = "null"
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

    def arguments_schema(self, name: str) -> dict[str, Any]:
        return _arguments_schema(self.functions[name])

    def parameter(self, name: str, key: str) -> Any:
        """The schema of one argument, if the tool lists it."""
        root = self.functions.get(name, {}).get("parameters") or {}
        return root["properties"].get(key) if isinstance(root.get("properties"), dict) else None


def typed(value: Any, schema: Any, is_bare: bool = False) -> Any:
    """A value in the type that its schema asks for, if it can be read so. A bare one could have no quotes."""
    kinds = _types(schema)
    if isinstance(value, Number):
        return str(value) if kinds == {"string"} else value
    if type(value) is not str or (not is_bare and (not kinds or "string" in kinds)):
        return value
    if type(read := as_value(value)) is str:
        return value
    kind = "number" if isinstance(read, Number) else JSON_TYPES[type(read)]
    return read if not kinds or kind in kinds else value


def _types(schema: Any, depth: int = 0) -> set[str]:
    """Those that it may allow, with integers as numbers; none if it does not say."""
    if not isinstance(schema, dict) or depth > MOST_BRANCH_DEPTH:
        return set()
    stated, lists = schema.get("type"), {key: each for key, each in schema.items() if isinstance(each, list)}
    kinds = {each for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, str)}
    kinds |= {JSON_TYPES[type(each)] for each in lists.get("enum", ()) if type(each) in JSON_TYPES}
    for branch in (*lists.get("anyOf", ()), *lists.get("oneOf", ())):
        kinds |= _types(branch, depth + 1) or set(JSON_TYPES.values())
    return {"number" if each == "integer" else each for each in kinds}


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
