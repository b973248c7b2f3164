"""From `--data` to a list of sources, and from a source to tidy text, a bounded piece at a time."""

import logging
import sysconfig
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bypath.checkpoint.chat import ChatTemplate, chat_template
from bypath.data import records
from bypath.data.bpe import PLAIN_CHAT
from bypath.data.hub import fetch
from bypath.errors import UsageError

log = logging.getLogger("bypath")

PIECE_CHARACTERS = 2**16
HUB_CHARACTERS = 2_000_000  # enough to score or time a model
TEXT_SUFFIXES = {
    *(".txt", ".text", ".raw", ".md", ".markdown", ".rst", ".tex", ".org", ".html", ".xml", ".srt"),
    *(".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".rs", ".go", ".java", ".js", ".ts", ".rb", ".sh", ".sql"),
}
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


class Piece(NamedTuple):
    text: str
    ends_document: bool
    is_chat: bool = False


@dataclass(frozen=True)
class TextSource:
    """A text file is one document; each record of a table is one."""

    name: str
    path: Path
    columns: Sequence[str] = ()
    template_folder: Path | None = None  # whose chat template to use; None for that of a tokenizer we will train
    named: bool = False  # by the user, and not found in a folder

    def pieces(self) -> Iterator[Piece]:
        try:
            if records.suffix(self.path) in records.READERS:
                for document in records.read_documents(self.path, self.columns):
                    text = document if isinstance(document, str) else self._template.render(document)
                    chunks = (text[at : at + PIECE_CHARACTERS] for at in range(0, len(text), PIECE_CHARACTERS))
                    yield from _tidy(chunks, is_chat=isinstance(document, list))
            else:
                with records.open_text(self.path) as file:
                    yield from _tidy(iter(lambda: file.read(PIECE_CHARACTERS), ""), is_chat=False)
        except UnicodeError as error:
            raise UsageError(f"{self.name} is not UTF-8 text ({error}). Save it as UTF-8.") from error
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"Cannot read {self.name}: {error}.") from error

    @cached_property
    def _template(self) -> ChatTemplate:
        return PLAIN_CHAT if self.template_folder is None else chat_template(self.template_folder)


def find_sources(
    data: Sequence[str],
    columns: Sequence[str] = (),
    template_folder: Path | None = None,
    hub_characters: int = HUB_CHARACTERS,
) -> list[TextSource]:
    """With no `data`, the sources of the running Python's standard library."""
    if not data:
        return [TextSource(str(path), path) for path in _standard_library()]
    sources = []
    for name in data:
        path = Path(name).expanduser()
        if path.is_dir():
            sources += [TextSource(str(file), file, columns, template_folder) for file in _files_in(path)]
        elif path.is_file():
            sources.append(TextSource(str(path), path, columns, template_folder, named=True))
        elif path.exists():
            raise UsageError(f"{name} is a pipe or a device, and the data is read more than once. Save it to a file.")
        elif name.partition(":")[0].count("/") == 1 and not path.parent.exists() and not _is_known(path):
            sources.append(TextSource(name, fetch(name, columns, hub_characters), (), template_folder, named=True))
        else:
            raise UsageError(f"There is no file or folder {name}.")
    return sources


def _standard_library() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in sorted(library.iterdir()) if top.name not in NOT_LIBRARY]
    files = [path for top in tops for path in (sorted(top.rglob("*.py")) if top.is_dir() else [top])]
    return [path for path in files if path.suffix == ".py" and NOT_LIBRARY.isdisjoint(path.relative_to(library).parts)]


def _is_known(path: Path) -> bool:
    return records.suffix(path) in TEXT_SUFFIXES | records.READERS.keys()


def _files_in(folder: Path) -> list[Path]:
    visible = (path for path in folder.rglob("*") if not any(p.startswith(".") for p in path.relative_to(folder).parts))
    files = sorted(path for path in visible if path.is_file())
    known = [path for path in files if _is_known(path)]
    if not known:
        raise UsageError(f"{folder} holds no file with a known suffix, such as .txt or .jsonl. Name the files instead.")
    if len(known) < len(files):
        skipped = next(path for path in files if not _is_known(path))
        log.info(
            f"Skipping {len(files) - len(known)} of the files in {folder} for their suffix, such as {skipped.name}."
        )
    return known


def _tidy(chunks: Iterable[str], is_chat: bool) -> Iterator[Piece]:
    """One document, free of the marks that editors leave, cut just before white space so that no word is split."""
    held = ""
    for chunk in chunks:
        if "\0" in chunk:
            raise UnicodeError("it holds NUL bytes, as UTF-16 and binary files do")
        held += chunk.replace("\N{NO-BREAK SPACE}", " ")
        if len(held) >= PIECE_CHARACTERS:
            cut = len(held[: max(held.rfind("\n"), held.rfind(" "), 0)].rstrip()) or len(held.rstrip())
            # At least one visible character stays behind, to carry the end of the document.
            cut = min(cut, len(held.rstrip()[:-1].rstrip()))
            yield Piece(_tidy_lines(held[:cut]), False, is_chat)
            held = held[cut:]
    if held.strip():
        yield Piece(_tidy_lines(held.rstrip()) + "\n", True, is_chat)


def _tidy_lines(text: str) -> str:
    text.encode()  # refuses a lone surrogate, which JSON can spell
    return unicodedata.normalize("NFC", "\n".join(line.rstrip(" \t") for line in text.split("\n")))
