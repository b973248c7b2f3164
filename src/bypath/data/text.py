"""Opening text files, and freeing text of the marks that editors leave."""

import gzip
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TextIO

from bypath.errors import UsageError

PIECE_CHARACTERS = 2**16
BLANK_CHARACTERS = 2**18  # a longer run of white space is cut to about this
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


def tidy_pieces(chunks: Iterable[str], longest_blank: float = BLANK_CHARACTERS) -> Iterator[tuple[str, bool]]:
    """One document, cut just before white space so that no word is split. The last piece is marked."""
    held = ""
    for chunk in chunks:
        if len(held) > longest_blank and chunk.isspace():
            continue
        held += chunk.replace("\N{NO-BREAK SPACE}", " ")
        if len(held) >= PIECE_CHARACTERS:
            visible = held.rstrip()
            cut = len(held[: max(held.rfind("\n"), held.rfind(" "), 0)].rstrip()) or len(visible)
            # At least one visible character stays behind, to carry the end of the document.
            cut = min(cut, len(visible[:-1].rstrip()))
            yield _tidy_lines(held[:cut]), False
            held = held[cut:]
    if held.strip():
        yield _tidy_lines(held.rstrip()) + "\n", True


def tidy(text: str) -> str:
    """A cell or a message, with no white space around it."""
    text = text.strip().replace("\r\n", "\n").replace("\r", "\n")
    return "".join(piece for piece, _ in tidy_pieces(chunks_of(text))).removesuffix("\n")


def _tidy_lines(text: str) -> str:
    return unicodedata.normalize("NFC", "\n".join(line.rstrip(" \t") for line in text.split("\n")))
