"""Building the grammar of a tool call, also where its arguments are not JSON.

A plain schema is written in the model's own syntax. Any other falls back on JSON, which every convention also reads. So
a call always meets its schema.
"""

import json
import re
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from bypath.engine.grammar import Grammar
from bypath.engine.schema import Schema, check_size
from bypath.engine.stops import special_spellings

Json = dict[str, Any]
NOTES = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}  # which allow any value
KEYWORDS = {"string": {"enum"}, "boolean": set(), "array": {"items"}}
KEYWORDS["object"] = {"properties", "required", "additionalProperties"}
INNER_REFERENCE = re.compile(
    r'"\$(ref": "(?!#/(\$defs|definitions)/)|id"|anchor"|dynamicRef")'
)  # into the schema itself
PLAIN_KEY = re.compile(r"[\w.-]+")


class Plain(NamedTuple):
    """A schema that says little more than its type."""

    kind: str
    schema: Json
    is_nullable: bool


def plain_form(schema: Any) -> Plain | None:
    if not isinstance(schema, dict):
        return None
    own = {key: value for key, value in schema.items() if key not in NOTES}
    if own.keys() == {"anyOf"} and len(branches := own["anyOf"]) == 2 and {"type": "null"} in branches:
        inner = plain_form(branches[branches[0] == {"type": "null"}])
        return inner and inner._replace(is_nullable=True)
    kinds = own.get("type", "string" if "enum" in own else [])
    kinds = kinds if isinstance(kinds, list) else [kinds]
    kind = next((each for each in KEYWORDS if [other for other in kinds if other != "null"] == [each]), None)
    if kind is None or not own.keys() <= {"type", *KEYWORDS[kind]}:
        return None
    if "enum" in own and not (own["enum"] and all(isinstance(each, str) and "<" not in each for each in own["enum"])):
        return None
    listed = own.get("properties", {})
    is_closed = own.get("additionalProperties") is False and {*own.get("required", ())} <= listed.keys()
    if kind == "object" and not (is_closed and all(map(PLAIN_KEY.fullmatch, listed)) and False not in listed.values()):
        return None
    return Plain(kind, own, "null" in kinds and "enum" not in own)


def plain_arguments(schema: Json) -> Plain | None:
    """Its parts must also be schemas by themselves."""
    return None if INNER_REFERENCE.search(json.dumps(schema)) else plain_form(schema)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """The rules of one Lark grammar. Each method returns an expression for use in another."""

    def __init__(self, tokenizer: Tokenizer, schemas: list[Schema]) -> None:
        check_size(sum(schema.size for schema in schemas))
        self.tokenizer, self.schemas, self._lines = tokenizer, schemas, ["TEXT: /(?s:.*)/"]
        self._specials = {text: f"<[{token}]>" for token, text in special_spellings(tokenizer).items()}
        self._names: dict[tuple[str, str], str] = {}

    def add(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = name = f"rule_{len(self._names)}"
            self._lines.append(f"{name}{options}: {body}")
        return self._names[body, options]

    def marker(self, text: str) -> str:
        return self._specials.get(text, literal(text))

    def until(self, marker: str, or_spelled: bool = False) -> str:
        """Any text, and then the marker. A lazy rule ends at its first match, so the text cannot run past one."""
        ways = [f"TEXT? {self._specials[marker]}"] if marker in self._specials else []
        ways += [self.add(f"TEXT {literal(marker)}", "[lazy]")] if or_spelled or not ways else []
        return self.add(" | ".join(ways))

    def text_without(self, first: str) -> str:
        """Any that does not start with this character."""
        return rf"/\s*[^\s{re.escape(first[0])}](?s:.*)/"

    def json(self, schema: Any, root: Json) -> str:
        """`schema` is a part of `root`."""
        own = schema if isinstance(schema, dict) else {}
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root and "$ref" in json.dumps(own)}
        return self.add(Schema(own | shared).rule)

    def members(self, pairs: dict[str, str], required: list[str], separator: str) -> str:
        """`pairs` has the expression of each key with its value. They come in that order."""
        first = rest = '""'
        for key, pair in reversed(pairs.items()):
            is_optional = key not in required
            first = self.add(f"{pair} {rest}" + f" | {first}" * is_optional)
            rest = self.add(f"({literal(separator)} {pair}){'?' * is_optional} {rest}")
        return first

    def grammar(self, start: str, answer: Schema | None = None, is_json: bool = True, free_until: str = "") -> Grammar:
        lark = "\n".join([f"start: {start}", *self._lines])
        return Grammar(lark, self.schemas, answer, free_until.encode(), is_json)
