"""What a grammar cannot see in JSON: a key that its object already has, and a number that no double can hold."""

import re
from typing import NamedTuple, Self

QUOTE, BACKSLASH = ord('"'), ord("\\")
# A needless escape would let a key pass as another than the one that it spells.
PLAIN_ESCAPE = re.compile(rb'\\(["\\bfnrt]?|u(0(0([01][0-9a-f]?)?)?)?)')
HUGE_NUMBER = re.compile(rb"[eE]\+?0*[1-9][0-9]{2}\Z")
EXACT_DIGITS = 15


class JsonPlace(NamedTuple):
    """A place in JSON text, which a grammar keeps well formed."""

    keys: tuple[frozenset[bytes] | None, ...] = ()  # for each open object, its keys so far; None for an array
    expects_key: bool = False
    in_string: bool = False
    word: bytes = b""  # the key or the number that is being written
    escape: bytes = b""  # the escape that is being written

    def after(self, text: bytes) -> Self | None:
        """None if `text` breaks a rule."""
        keys, expects_key, in_string, word, escape = self
        for byte in text:
            character = bytes([byte])
            if not in_string:
                word = word + character if character in b"0123456789.eE+" else b""
                in_string = byte == QUOTE
                if character in b"{[":
                    keys += (frozenset() if character == b"{" else None,)
                elif character in b"}]":
                    keys = keys[:-1]
                if character in b"{[,:]}":
                    expects_key = character in b"{," and bool(keys) and keys[-1] is not None
                if _is_past_a_double(word):
                    return None
            elif escape or byte == BACKSLASH:
                escape, word = escape + character, word + character * expects_key
                if expects_key and not PLAIN_ESCAPE.fullmatch(escape):
                    return None
                escape = b"" if len(escape) == (6 if escape[:2] == b"\\u" else 2) else escape
            elif byte != QUOTE:
                word += character * expects_key
            else:
                if expects_key and (seen := keys[-1]) is not None:
                    if word in seen:
                        return None
                    keys = (*keys[:-1], seen | {word})
                in_string, word = False, b""
        return type(self)(keys, expects_key, in_string, word, escape)


def _is_past_a_double(number: bytes) -> bool:
    """Infinite, or with so many nines that it rounds up, perhaps to a bound which it must stay below."""
    digits = number.replace(b".", b"").lstrip(b"0")
    rounds_up = b"." in number and len(digits) > EXACT_DIGITS and digits.endswith(b"999")
    return rounds_up or bool(HUGE_NUMBER.search(number))
