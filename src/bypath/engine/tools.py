"""The tools that a chat offers, and the types that their schemas give to arguments."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from bypath.engine.literals import Number, as_value
from bypath.engine.schema import Schema, check_size
from bypath.errors import UsageError, check_text

MOST_TOOLS = 1024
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
        """Of a tool that is held to it. It is checked first, since the caller takes it apart."""
        self.schemas[name].accepts(None)
        return _arguments_schema(self.functions[name])

    def parameter(self, name: str, key: str) -> Any:
        """The schema of one argument, if the tool lists it."""
        return reduce(_member, (name, "parameters", "properties", key), self.functions)

    def types(self, name: str, key: str) -> set[str]:
        return _types(self.parameter(name, key), reduce(_member, (name, "parameters"), self.functions))


def typed(value: Any, kinds: set[str], is_bare: bool = False) -> Any:
    """A value in one of the types that its schema allows, if it can be read so. A bare one could have no quotes."""
    if isinstance(value, Number):
        return str(value) if kinds == {"string"} else value
    if type(value) is not str or (not is_bare and (not kinds or "string" in kinds)):
        return value
    if type(read := as_value(value)) is str:
        return value
    kind = "number" if isinstance(read, Number) else JSON_TYPES[type(read)]
    return read if not kinds or kind in kinds else value


def _types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Those that it may allow, with integers as numbers; none if it does not say."""
    kinds, seen, unread = set[str](), set[int](), [schema]
    while unread:
        if not isinstance(node := unread.pop(), dict):
            return set()
        if id(node) in seen:
            continue
        seen.add(id(node))
        stated, lists = node.get("type"), {key: each for key, each in node.items() if isinstance(each, list)}
        own = {each for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, str)}
        own |= {JSON_TYPES[type(each)] for each in lists.get("enum", ()) if type(each) in JSON_TYPES}
        branches = [each for key in ("anyOf", "oneOf", "allOf") for each in lists.get(key, ())]
        if "$ref" in node:
            branches.append(reduce(_member, str(node["$ref"]).split("/")[1:], root))
        if not own and not branches:
            return set()
        kinds, unread = kinds | own, unread if own else unread + branches
    return {"number" if each == "integer" else each for each in kinds}


def _member(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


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
