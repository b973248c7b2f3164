"""Text files, a bounded piece at a time. Decoding takes care of a BOM and of CRLF, and all the rest is content."""

import gzip
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TextIO

from bypath.errors import UsageError

PIECE_CHARACTERS = 2**16
RECORD_CHARACTERS = 2**26


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def lines_of(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number in count(1):
            if not (line := file.readline(RECORD_CHARACTERS + 1)):
                return
            if len(line) > RECORD_CHARACTERS:
                raise UsageError(f"Line {number} of {path} has over {RECORD_CHARACTERS:,} characters. Split it.")
            yield without_nul(line)


def without_nul(text: str) -> str:
    if "\0" in text:
        raise UnicodeError("it holds NUL bytes, as UTF-16 and binary files do")
    return text


def chunks_of(text: str) -> Iterator[str]:
    return (text[at : at + PIECE_CHARACTERS] for at in range(0, len(text), PIECE_CHARACTERS))


def cut_pieces(chunks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """One document, cut just before white space, where a cut changes no token. The last piece is marked."""
    held = ""
    for chunk in chunks:
        held += chunk
        if len(held) >= PIECE_CHARACTERS:
            cut = len(held[: max(held.rfind("\n"), held.rfind(" "), 0)].rstrip()) or len(held) - 1
            yield held[:cut], False
            held = held[cut:]
    if held:
        yield held, True
