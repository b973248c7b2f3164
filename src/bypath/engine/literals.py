"""Reading the values in a tool call: JSON, Python's literals and Gemma's. A number keeps every digit."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

BLANKS = re.compile(r"\s*")
WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
WORD = re.compile(r"[\w.+-]+")
BARE_KEY = re.compile(r"[^\s:=,(){}\[\]](?:[^:=,(){}\[\]]*[^\s:=,(){}\[\]])?")
JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
PYTHON_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,9})?", re.ASCII)
QUOTED = re.compile(r"""(\"{3}|'{3}|["'])((?:\\.|(?!\1)[^\\])*+)\1""", re.DOTALL)
ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(.))", re.DOTALL)
ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{each: each for each in "\\/'\""}}


class Number(str):
    """Its text is valid JSON."""


def _refuse_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


DECODER = json.JSONDecoder(strict=False, parse_float=Number, parse_int=Number, parse_constant=_refuse_constant)


def to_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(str(key))}: {to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_json, value)) + "]"
    return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def read_json(text: str, at: int) -> tuple[Any, int]:
    """Each reader takes the value that comes next, and says where it ends. It raises ValueError if there is none."""
    return DECODER.raw_decode(text, _skip(text, at))


def read_value(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """JSON or Python, in which a key may be bare. `quote` is a further one, within which nothing is escaped."""
    at = _skip(text, at)
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if text.startswith("{", at):
        return read_pairs(text, at + 1, ":", "}", quote)
    if text.startswith(("[", "("), at):
        items, closer, at = [], "]" if text[at] == "[" else ")", at + 1
        while not text.startswith(closer, at := _skip(text, at)):
            item, at = read_value(text, at, quote)
            items.append(item)
            at = _past_comma(text, at, closer)
        return items, at + 1
    if quoted := QUOTED.match(text, at):
        return _unescaped(quoted[2]), quoted.end()
    if not (word := WORD.match(text, at)):
        raise ValueError("no value follows")
    return WORDS[word[0]] if word[0] in WORDS else _number(word[0]), word.end()


def read_pairs(text: str, at: int, between: str, closer: str, quote: str = "") -> tuple[dict[str, Any], int]:
    """Keys and values, from just after their opening bracket."""
    pairs = {}
    while not text.startswith(closer, at := _skip(text, at)):
        is_quoted = text.startswith(("'", '"', *filter(None, [quote])), at)
        key, at = (
            (bare[0], bare.end())
            if not is_quoted and (bare := BARE_KEY.match(text, at))
            else read_value(text, at, quote)
        )
        if not text.startswith(between, at := _skip(text, at)) or not isinstance(key, str):
            raise ValueError("a key has no value")
        pairs[key], at = read_value(text, at + 1, quote)
        at = _past_comma(text, at, closer)
    return pairs, at + 1


def as_value(text: str) -> Any:
    """What the whole text spells, or else the text."""
    with suppress(ValueError, RecursionError):
        value, end = read_value(text, 0)
        if not text[end:].strip():
            return value
    return text


def _skip(text: str, at: int) -> int:
    return BLANKS.match(text, at).end()  # type: ignore[union-attr]


def _past_comma(text: str, at: int, closer: str) -> int:
    if not text.startswith((",", closer), at := _skip(text, at)):
        raise ValueError("two values have no comma between them")
    return at + (text[at] == ",")


def _number(word: str) -> Number:
    if not PYTHON_NUMBER.fullmatch(word) and not JSON_NUMBER.fullmatch(word):
        raise ValueError("a word is not a value")
    return Number(word if JSON_NUMBER.fullmatch(word) else Decimal(word))


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        return chr(int(code, 16)) if (code := escape[1] or escape[2]) else ESCAPED.get(escape[3], escape[0])

    # JSON writes a rare character as a pair of surrogates.
    return ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
