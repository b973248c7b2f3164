"""The text in tables: JSON Lines, JSON, CSV, TSV, Parquet and hub data sets."""

import csv
import gzip
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from bypath.errors import UsageError

HEADER_LINES = 20  # how far down a header may stand
SEPARATORS = ",\t;|"
Records = Iterator[Any]


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> TextIO:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def texts(name: str, columns: Sequence[str], on_hub: bool) -> Iterator[str]:
    """For each record, those of `columns` that it has, a line each. The default is "text", or a lone field."""
    wanted = [_key(column) for column in columns or ["text"]]
    found, seen = False, dict[str, Any]()
    for record in _hub(name) if on_hub else READERS[suffix(Path(name))](Path(name), wanted):
        if isinstance(record, str):
            record = {wanted[0]: record}
        if not isinstance(record, dict):
            raise UsageError(f"Each record of {name} must be an object or a string, not {str(record)[:40]}.")
        fields = {_key(column): value for column, value in record.items()}
        values = [*fields.values()] if len(fields) == 1 and not columns else [fields[c] for c in wanted if c in fields]
        if any(isinstance(value, list | dict | bytes) for value in values):
            raise UsageError(f"The column {' or '.join(wanted)} of {name} holds nested values, not text.")
        found, seen = found or bool(values), seen or record
        text = "\n".join(str(value).strip() for value in values if value is not None)
        yield text.replace("\r\n", "\n").replace("\r", "\n")
    if seen and not found:
        raise UsageError(f"{name} has no column {' or '.join(wanted)}. Pick from {', '.join(seen)} with --column.")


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
            if any(cell.strip() for cell in row):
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


def _hub(name: str) -> Records:
    """`name` is owner/name, or owner/name:config."""
    from datasets import load_dataset

    repository, _, config = name.partition(":")
    try:
        return iter(load_dataset(repository, config or None, split="train"))
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is no file or folder, and did not load as a hub data set: {error}") from error


READERS: dict[str, Callable[[Path, Sequence[str]], Records]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
