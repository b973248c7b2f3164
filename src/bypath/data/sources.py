"""From `--data` to a list of sources, and from a source to its text, a bounded piece at a time."""

import os
import sysconfig
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from bypath.checkpoint.chat import ChatTemplate
from bypath.checkpoint.hub import HUB_ID
from bypath.checkpoint.snapshot import Folder
from bypath.data import text, token_ids
from bypath.data.chat_format import ChatFormat, leaves_out
from bypath.data.documents import Columns, TableEntry, documents
from bypath.data.hub import fetch
from bypath.data.records import READERS
from bypath.data.tally import NotDataError, Tally
from bypath.errors import UsageError, log
from bypath.files import file_checksum, file_identity

Item = TypeVar("Item")
HUB_CHARACTERS = 2_000_000  # enough to score or time a model
TEXT_SUFFIXES = {
    *(".txt", ".text", ".raw", ".md", ".markdown", ".rst", ".tex", ".org", ".html", ".xml", ".srt"),
    *(".py", ".c", ".h", ".cc", ".cpp", ".hpp", ".rs", ".go", ".java", ".js", ".ts", ".rb", ".sh", ".sql"),
}
NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
# A folder below the data that holds one of these is a virtual environment, a model or a run.
NOT_DATA_MARKS = ("pyvenv.cfg", "model.safetensors", "model.safetensors.index.json", "training/run.json")


class Piece(NamedTuple):
    text: str  # a chat's is guarded: see checkpoint/controls.py
    ends_document: bool
    template: ChatTemplate | None = None  # that wrote it, if it is a chat's
    starts_document: bool = True
    are_ids: bool = False  # see token_ids.py


@dataclass(frozen=True)
class TextSource:
    """A text file is one document; each record of a table is one."""

    name: str
    path: Path
    columns: Columns = field(default_factory=Columns)
    chat_format: ChatFormat = field(default_factory=lambda: ChatFormat(None))
    named: bool = False  # by the user, and not found in a folder
    is_from_hub: bool = False
    identity: object = field(init=False)  # of the file, which is read several times and must be the same each time

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", self._identity())

    def checksum(self) -> str:
        with self._reading(Tally()):
            return file_checksum(self.path)

    @property
    def is_table(self) -> bool:
        return text.suffix(self.path) in READERS

    def documents(self, tally: Tally) -> Iterator[TableEntry]:
        """Of a table."""
        with self._reading(tally):
            records = READERS[text.suffix(self.path)](self.path, self.columns, tally)
            yield from self._watched(documents(self.name, records, self.columns, tally))

    def pieces(self, tally: Tally | None = None) -> Iterator[Piece]:
        tally = tally or Tally()
        if self.path.suffix.lower() in token_ids.SUFFIXES:
            with self._reading(tally):
                for number, (ids, is_last) in enumerate(self._watched(token_ids.file_pieces(self.path))):
                    yield Piece(ids, is_last, None, not number, are_ids=True)
            return
        if not self.is_table:
            with self._reading(tally), text.open_text(self.path) as file:
                chunks = self._watched(iter(lambda: file.read(text.PIECE_CHARACTERS), ""))
                yield from pieces_of(map(text.without_nul, chunks))
            return
        for place, document, _ in self.documents(tally):
            if isinstance(document, token_ids.TokenIds):
                yield Piece(document, ends_document=True, are_ids=True)
                continue
            if isinstance(document, str):
                yield from pieces_of(text.chunks_of(document))
                continue
            template = self.chat_format.template  # a model with none is no fault of this record
            try:
                rendered = self.chat_format.render(document)
            except UsageError as error:
                tally.records -= 1
                tally.skip("that the chat template refuses", f"{place}. {error}")
            else:
                tally.incomplete_chats += leaves_out(document, rendered)
                yield from pieces_of(text.chunks_of(rendered), template)

    def _identity(self) -> tuple[int, ...]:
        return file_identity(self.path.stat())[:3]  # a new link or mode changes no text

    def _check_unchanged(self) -> None:
        if self._identity() != self.identity:
            raise UsageError(f"{self.name} changed while it was being read. Try again once it is whole.")

    def _watched(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            self._check_unchanged()
            yield item

    @contextmanager
    def _reading(self, tally: Tally) -> Iterator[None]:
        try:
            try:
                yield
                self._check_unchanged()
            except UnicodeError as error:
                raise NotDataError(f"{self.name} is not UTF-8 text ({error}). Save it as UTF-8.") from error
        except NotDataError as error:
            if self.named:
                raise
            tally.not_data = str(error)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"Cannot read {self.name}: {error}.") from error


def find_sources(
    data: Sequence[str],
    columns: Sequence[str] = (),
    template_folder: Folder | None = None,
    hub_characters: int = HUB_CHARACTERS,
    prefer_chats: bool = False,
    expert_column: str | None = None,
) -> list[TextSource]:
    """With no `data`, the sources of the running Python's standard library."""
    if not data:
        return [TextSource(str(path), path) for path in standard_library()]
    wanted, chat_format = Columns(columns, prefer_chats, expert_column), ChatFormat(template_folder)
    sources = []
    for name in data:
        path = Path(name).expanduser()
        if path.is_dir():
            sources += [TextSource(str(file), file, wanted, chat_format) for file in _files_in(path)]
        elif path.is_file():
            sources.append(TextSource(str(path), path, wanted, chat_format, named=True))
        elif path.exists():
            raise UsageError(f"{name} is a pipe or a device, and the data is read more than once. Save it to a file.")
        elif HUB_ID.fullmatch(name.partition(":")[0]) and not is_known(path):
            fetched = fetch(name, wanted, hub_characters)
            sources.append(
                TextSource(name, fetched, Columns(expert=expert_column), chat_format, named=True, is_from_hub=True)
            )
        else:
            raise UsageError(f"There is no file or folder {name}.")
    return sources


def pieces_of(chunks: Iterator[str], template: ChatTemplate | None = None) -> Iterator[Piece]:
    for number, (piece, is_last) in enumerate(text.cut_pieces(chunks)):
        yield Piece(piece, is_last, template, starts_document=not number)


def standard_library() -> list[Path]:
    library = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in sorted(library.iterdir()) if top.name not in NOT_LIBRARY]
    files = [path for top in tops for path in (sorted(top.rglob("*.py")) if top.is_dir() else [top])]
    return [path for path in files if path.suffix == ".py" and NOT_LIBRARY.isdisjoint(path.relative_to(library).parts)]


def is_known(path: Path) -> bool:
    return text.suffix(path) in TEXT_SUFFIXES | READERS.keys()


def _files_in(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, onerror=lambda error: log.warning(f"Skipping a folder: {error}.")):
        folders[:] = [name for name in folders if not name.startswith(".") and _may_hold_data(Path(parent, name))]
        files += [Path(parent, name) for name in names if not name.startswith(".") and Path(parent, name).is_file()]
    known = sorted(filter(is_known, files)) or sorted(
        path for path in files if path.suffix.lower() in token_ids.SUFFIXES
    )
    if not known:
        raise UsageError(f"{folder} holds no file with a known suffix, such as .txt or .jsonl. Name the files instead.")
    chosen = {*known}
    if skipped := [path for path in files if path not in chosen]:
        log.info(f"Skipping {len(skipped)} of the files in {folder} for their suffix, such as {min(skipped).name}.")
    return known


def _may_hold_data(folder: Path) -> bool:
    if folder.is_symlink():
        log.info(f"Skipping {folder}, which is a link. Name it with --data to read it.")
    elif folder.name == "node_modules" or any(os.path.lexists(folder / mark) for mark in NOT_DATA_MARKS):
        log.info(f"Skipping {folder}, which holds installed packages or a model.")
    else:
        return True
    return False
