"""The text in tables: JSON Lines, JSON, CSV, TSV and Parquet."""

import csv
import gzip
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from bypath.errors import UsageError

HEADER_LINES = 20  # how far down a header may stand
SEPARATORS = ",\t;|"
USUAL_COLUMNS = ("text", "messages", "conversations", "content")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
Records = Iterator[Any]
Document = str | list[dict[str, str]]  # text, or the messages of a chat


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def read_documents(path: Path, columns: Sequence[str]) -> Iterator[Document]:
    return documents(str(path), READERS[suffix(path)](path, _wanted(columns)), columns)


def documents(name: str, records: Iterable[Any], columns: Sequence[str]) -> Iterator[Document]:
    """Those of `columns` that each record has, a line each. With none named, the first usual one, or a lone one."""
    wanted, found, seen = _wanted(columns), False, dict[str, str]()
    for record in records:
        if isinstance(record, str):
            record = {wanted[0]: record}
        if not isinstance(record, dict):
            raise UsageError(f"Each record of {name} must be an object or a string, not {str(record)[:40]}.")
        fields = {_key(column): value for column, value in record.items()}
        values = [fields[column] for column in wanted if column in fields]
        seen |= zip(map(_key, record), record)
        if not columns:
            # A record that has lost its text must not offer its id instead.
            lone = [value for value in record.values() if len(seen) == 1 and isinstance(value, str | list)]
            values = values[:1] or lone
        found = found or bool(values)
        if len(values) == 1 and isinstance(values[0], list):
            yield [_message(name, turn) for turn in values[0]] or ""
        else:
            yield "\n".join(_text(name, value) for value in values if value is not None)
    if seen and not found:
        names = ", ".join(seen.values())
        raise UsageError(f"{name} has no column {' or '.join(wanted)}. Pick from {names} with --column.")


def _text(name: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise UsageError(f"{name} holds {str(value)[:40]} where text should be. Pick another --column.")
    return str(value).strip().replace("\r\n", "\n").replace("\r", "\n")


def _message(name: str, turn: Any) -> dict[str, str]:
    fields = {_key(key): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    for role, content in (("role", "content"), ("from", "value")):  # OpenAI's names, and ShareGPT's
        if role in fields and content in fields:
            speaker = _key(str(fields[role]))
            return {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": _text(name, fields[content] or "")}
    raise UsageError(f"{name} holds {str(turn)[:40]} where a message with a role and a content should be.")


def _wanted(columns: Sequence[str]) -> list[str]:
    return [_key(column) for column in columns or USUAL_COLUMNS]


def _key(column: str) -> str:
    return column.strip().casefold()


def _json_lines(path: Path, wanted: Sequence[str]) -> Records:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            try:
                value = json.loads(line) if line.strip() else []
            except json.JSONDecodeError as error:
                raise UsageError(
                    f"Line {number} of {path} is not one JSON value ({error.msg}): {line[:40]!r}."
                ) from error
            yield from value if isinstance(value, list) else [value]


def _json(path: Path, wanted: Sequence[str]) -> Records:
    with open_text(path) as file:
        try:
            value = json.load(file)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path} is not JSON ({error}). If it holds a record a line, name it .jsonl.") from error
    yield from value if isinstance(value, list) else [value]


def _table(path: Path, wanted: Sequence[str]) -> Records:
    """The header is the first line that names a wanted column, and it shows the separator."""
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        top = list(islice(file, HEADER_LINES))
        for skipped, line in enumerate(top):
            for separator in "\t" + SEPARATORS if suffix(path) == ".tsv" else SEPARATORS:
                header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if any(_key(column) in wanted for column in header):
                    yield from _rows(path, chain(top[skipped + 1 :], file), header, separator, skipped + 1)
                    return
    if first := next((line.strip() for line in top if line.strip()), None):
        raise UsageError(
            f"{path} has no column {' or '.join(wanted)}; it starts {first[:80]!r}. Pick one with --column."
        )


def _rows(path: Path, lines: Iterator[str], header: list[str], separator: str, above: int) -> Records:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("it has more fields than the header")
            # A table pasted from Markdown ends in a fence, whose opening was passed over as a title.
            if "".join(row).strip() not in ("", "```"):
                yield dict(zip(header, row))
    except csv.Error as error:
        raise UsageError(
            f"Line {above + reader.line_num} of {path} is malformed: {error}. Check its quotes."
        ) from error


def _parquet(path: Path, wanted: Sequence[str]) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        for batch in parquet.ParquetFile(path).iter_batches(batch_size=256):
            yield from batch.to_pylist()
    except ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from error


READERS: dict[str, Callable[[Path, Sequence[str]], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
