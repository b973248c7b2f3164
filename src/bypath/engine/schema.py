"""A JSON schema in two forms: one that llguidance enforces exactly, and one that checks the finished value.

Every rewrite here keeps the schema's values or narrows them, so what meets ours meets the user's.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import jsonschema_rs

from bypath.engine.patterns import FORMATS, MOST_FORCED_CHARACTERS, checked_pattern
from bypath.engine.sampling import SchemaError

Json = dict[str, Any]

MOST_SCHEMA_BYTES = 100_000
# llguidance follows references by recursion, and some thousands of levels overflow its stack and kill the process.
MOST_REFERENCE_DEPTH = 1000
MOST_REFERENCES_FOLLOWED = 200_000  # in checking one value; branches that share references can double at each level
EXACT_INTEGERS = 2**53 - 1  # llguidance holds every number as a double
# With free whitespace, a weak model can write blanks until it runs out of tokens.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

HOLD_SCHEMAS = ("allOf", "anyOf", "oneOf", "prefixItems", "items", "additionalItems", "additionalProperties")
NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
ANNOTATIONS = (
    *("$schema", "$comment", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "x-guidance"),
)
# Generators write these to name a programming language's type, or a form's widget.
TYPE_HINTS = ("binary", "byte", "password", "path", "file-path", "directory-path", "enum", "textarea", "string")
MOVED = re.compile(r"^#.*/(oneOf|items|additionalItems|patternProperties)(/|$)")  # a $ref through what we may rename
COUNTED = re.compile(r"\{\d")  # a repeat, which the validator writes out
ANYTHING: tuple[Any, ...] = (True, {})
# Keywords that llguidance lacks: the type that each is about, and the values at which it constrains nothing.
IDLE_VALUES: dict[str, tuple[str, tuple[Any, ...]]] = {
    "uniqueItems": ("array", (False,)),
    "unevaluatedItems": ("array", ANYTHING),
    "unevaluatedProperties": ("object", ANYTHING),
    "propertyNames": ("object", (*ANYTHING, {"type": "string"})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ("object", ({},))),
    "contains": ("array", ()),
    "format": ("string", TYPE_HINTS),
}


class Schema:
    def __init__(self, schema: Json) -> None:
        try:
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            self.size, depth = len(text.encode()), _reference_depth(schema)
        except (TypeError, ValueError, RecursionError) as error:
            raise SchemaError(f"The schema is not JSON, or is nested too deeply: {error}.") from error
        check_size(self.size)
        if depth > MOST_REFERENCE_DEPTH:
            raise SchemaError(
                f"The schema has too many $refs: their depths sum to {depth:,}, "
                f"past the limit of {MOST_REFERENCE_DEPTH:,}."
            )
        root = json.loads(text)
        nodes = list(_subschemas(root))
        references = [(node, _target(root, node)) for node in nodes if MOVED.search(str(node.get("$ref")))]
        for node in nodes:
            _drop_idle_keywords(node)
            _make_numbers_exact(node)
            _make_strings_exact(node)
        _point_again(root, references)
        self.rule = "%json " + json.dumps(root | {"x-guidance": JSON_STYLE})  # the body of a Lark rule
        for node in (nodes := list(_subschemas(root))):
            _make_cheap_to_check(node)
        _point_again(root, references)
        for node in (each for each in nodes if "$ref" in each):
            _require(node, {"allOf": [{"x-reference": True}, {"$ref": node.pop("$ref")}]})
        self._checked = root

    def accepts(self, value: Any) -> bool:
        followed = 0

        class Reference:
            def __init__(self, *_: Any) -> None: ...

            def validate(self, _: Any) -> None:
                nonlocal followed
                if (followed := followed + 1) > MOST_REFERENCES_FOLLOWED:
                    raise ValueError

        try:
            validator = jsonschema_rs.Draft202012Validator(
                self._checked, offline=True, keywords={"x-reference": Reference}
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise SchemaError(f"The schema is not valid: {str(error).splitlines()[0][:300]}.") from error
        with suppress(ValueError):  # half a surrogate pair, or nesting past the validator's limit
            if validator.is_valid(value):
                return True
        if followed > MOST_REFERENCES_FOLLOWED:
            raise SchemaError(f"Checking the answer follows more $refs than the limit of {MOST_REFERENCES_FOLLOWED:,}.")
        return False

    def accepts_text(self, text: str) -> bool:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return False
        return self.accepts(value)


def check_size(size: int) -> None:
    if size > MOST_SCHEMA_BYTES:
        raise SchemaError(f"The request has {size:,} bytes of schemas, past the limit of {MOST_SCHEMA_BYTES:,}.")


def _subschemas(root: Json) -> Iterator[Json]:
    """Each once, with those that a $ref points at, which may stand anywhere."""
    waiting, seen = list[Any]([root]), set()
    while waiting:
        if not isinstance(node := waiting.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        for value in map(node.get, HOLD_SCHEMAS):
            waiting += value if isinstance(value, list) else [value]
        for value in map(node.get, NAME_SCHEMAS):
            waiting += value.values() if isinstance(value, dict) else ()
        waiting.append(_target(root, node))


def _target(root: Json, node: Json) -> Any:
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # llguidance names a bad one
        target: Any = root
        for step in unquote(node["$ref"]).partition("#")[2].split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        return target
    return None


def _point_again(root: Json, references: list[tuple[Json, Any]]) -> None:
    """Have each of these nodes name the place where its target stands now."""
    pointers, waiting = {}, list[tuple[str, Any]]([("#", root)] if references else [])
    while waiting:
        pointer, value = waiting.pop()
        if isinstance(value, dict | list):
            pointers[id(value)] = pointer
            for step, each in value.items() if isinstance(value, dict) else enumerate(value):
                waiting.append((f"{pointer}/{quote(str(step).replace('~', '~0').replace('/', '~1'), safe='$')}", each))
    for node, target in references:
        node["$ref"] = pointers.get(id(target), node["$ref"])


def _drop_idle_keywords(node: Json) -> None:
    types = node.get("type")
    types = [types] if isinstance(types, str) else types
    idle = [*ANNOTATIONS]
    for keyword, (kind, values) in IDLE_VALUES.items():
        if (isinstance(types, list) and kind not in types) or (keyword in node and node[keyword] in values):
            idle.append(keyword)
    idle += ["uniqueItems"] * (node.get("maxItems") in (0, 1)) + ["not"] * (node.get("not") is False)
    idle += ["unevaluatedProperties"] * ("additionalProperties" in node)
    if "contains" in idle or "contains" not in node or (node.get("minContains") == 0 and "maxContains" not in node):
        idle += ["contains", "minContains", "maxContains"]
    if "if" not in node or (node.get("then", True) in ANYTHING and node.get("else", True) in ANYTHING):
        idle += ["if", "then", "else"]
    if not isinstance(types, list) and re.fullmatch(r"u?int\d*|float|double", str(node.get("format"))):
        idle.append("format")
    idle += ["$id"] * str(node.get("$id")).startswith("#")  # generators of draft 7 label every property so
    idle += ["required"] * isinstance(node.get("required"), bool)  # draft 3's, which says nothing of this value
    if isinstance(required := node.get("required"), list) and all(isinstance(name, str) for name in required):
        node["required"] = list(dict.fromkeys(required))
    for keyword in idle:
        node.pop(keyword, None)
    if "not" in node and node["not"] in ANYTHING:  # zod's way to write a branch that matches nothing
        node |= {"allOf": [False]}
        del node["not"]
    if isinstance(node.get("items"), list):  # the older spelling of a tuple
        node |= {"prefixItems": node["items"], "items": node.pop("additionalItems", True)}
        if not node["prefixItems"]:
            del node["prefixItems"]


def _make_numbers_exact(node: Json) -> None:
    for number in _numbers([node.get("const"), node.get("enum"), node.get("multipleOf")]):
        _check_exact(number)
    bounds = {}
    for sign, inclusive, exclusive in ((1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:  # the older spelling
            node[exclusive] = node.pop(inclusive)
        for keyword in (inclusive, exclusive):
            if type(node.get(keyword)) in (int, float):
                bounds[keyword] = node[keyword] = sign * max(sign * node[keyword], -EXACT_INTEGERS)
                _check_exact(node[keyword])
    # llguidance may allow an excluded bound if that is the end of the range that is nearer to 0.
    span = max(bounds.values(), default=0) - min(bounds.values(), default=0)
    for sign, inclusive, exclusive in ((1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum")):
        if sign * bounds.get(exclusive, -sign) >= 0 and node.get("type") != "integer":
            bound = node.pop(exclusive)
            digits = 12 - math.floor(math.log10(abs(bound) or min(span or 1, 1)))
            inside = round(bound + sign * 10.0**-digits, digits)
            node[inclusive] = sign * max(sign * inside, sign * bounds.get(inclusive, inside))


def _make_strings_exact(node: Json) -> None:
    if isinstance(node.get("pattern"), str):
        node["pattern"] = checked_pattern(node["pattern"])
    for pattern in node["patternProperties"] if isinstance(node.get("patternProperties"), dict) else ():
        checked_pattern(pattern)
    if type(node.get("minLength")) in (int, float) and node["minLength"] > MOST_FORCED_CHARACTERS:
        raise SchemaError(f"A minLength is past the limit of {MOST_FORCED_CHARACTERS:,} characters.")
    if isinstance(node.get("format"), str) and node["format"] in FORMATS and not node.keys() & {"enum", "const"}:
        _require(node, {"pattern": f"^{FORMATS[node.pop('format')]}$"})


def _make_cheap_to_check(node: Json) -> None:
    """The validator holds the GIL, and compiles a pattern whole. llguidance has proved that a oneOf cannot overlap."""
    node.pop("pattern", None)
    if "oneOf" in node:
        _require(node, {"anyOf": node.pop("oneOf")})
    if isinstance(patterns := node.get("patternProperties"), dict) and any(map(COUNTED.search, patterns)):
        node["x-patternProperties"] = node.pop("patternProperties")  # where a $ref may still find them
        node.pop("additionalProperties", None)


def _require(node: Json, also: Json) -> None:
    if isinstance(node.setdefault("allOf", []), list):
        node["allOf"].append(also)


def _check_exact(number: float) -> None:
    if abs(number) > EXACT_INTEGERS:
        raise SchemaError(f"The schema's number {str(number)[:40]} is too large to enforce exactly. Make it a string.")


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _numbers(each)
    elif type(value) in (int, float):
        yield value


def _reference_depth(value: Any, depth: int = 1) -> int:
    """A bound on how deep a chain of references can lead."""
    if isinstance(value, dict):
        return depth * ("$ref" in value) + sum(_reference_depth(each, depth + 1) for each in value.values())
    return sum(_reference_depth(each, depth + 1) for each in value) if isinstance(value, list | tuple) else 0
