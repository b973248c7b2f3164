"""The records of a table: JSON Lines, JSON, CSV, TSV or Parquet."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from bypath.data.documents import Columns, Record, is_chat, key
from bypath.data.tables import table_records
from bypath.data.tally import NotDataError, Tally
from bypath.data.text import lines_of, open_text, without_nul
from bypath.errors import UsageError, require_extra

JSON_CHARACTERS = 2**30  # a .json file is read whole


def numbered(values: Iterable[Any]) -> Iterator[Record]:
    return ((f"record {number}", value) for number, value in enumerate(values, 1))


def _json_lines(path: Path, columns: Columns, tally: Tally) -> Iterator[Record]:
    for number, line in enumerate(lines_of(path), 1):
        # Files that were joined with cat have a BOM in the middle.
        if not (line := line.removeprefix("\ufeff").strip()):
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"Line {number} of {path} is not one JSON value ({_why(error)}): {line[:40]!r}."
            ) from error
        yield from ((f"line {number}", record) for record in _records_in(value, columns))


def _json(path: Path, columns: Columns, tally: Tally) -> Iterator[Record]:
    with open_text(path) as file:
        first = next((line for line in iter(lambda: file.readline(JSON_CHARACTERS + 1), "") if line.strip()), "[]")
        more = file.read(2**16)
        # datasets and pandas write a record a line into files that they call .json.
        if more.strip() and _is_json(first):
            yield from _json_lines(path, columns, tally)
            return
        text = without_nul(first + more + file.read(JSON_CHARACTERS))
    if len(text) > JSON_CHARACTERS:
        raise UsageError(f"{path} has over {JSON_CHARACTERS:,} characters. Save it as .jsonl, a record a line.")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        # Settings files often have comments. A list that is cut short is damaged data.
        kind = UsageError if text.lstrip().startswith("[") else NotDataError
        raise kind(f"{path} is not JSON ({_why(error, with_place=True)}).") from error
    yield from numbered(_records_in(_unwrapped(value, columns, tally), columns))


def _records_in(value: Any, columns: Columns) -> list[Any]:
    """A list holds records. A list of messages is one conversation, unless --column picks a field of each."""
    if is_chat(value) and not columns.named:
        return [{"messages": value}]
    return [{"messages": each} if is_chat(each) else each for each in (value if isinstance(value, list) else [value])]


def _unwrapped(value: Any, columns: Columns, tally: Tally) -> Any:
    """The records of a file such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or columns.found_in({*map(key, value)}):
        return value
    lists = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(lists) != 1 or is_chat(lists[0]):
        return value
    tally.unread |= dict.fromkeys(name for name, each in value.items() if each is not lists[0] and each)
    return lists[0]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _why(error: Exception, with_place: bool = False) -> str:
    if isinstance(error, json.JSONDecodeError):
        return str(error) if with_place else error.msg
    return "it is nested too deeply" if isinstance(error, RecursionError) else "a number in it is too long"


def _parquet(path: Path, columns: Columns, tally: Tally) -> Iterator[Record]:
    require_extra("train", f"Reading {path}")
    from pyarrow import ArrowException, parquet, struct

    try:
        file = parquet.ParquetFile(path)
        tally.columns.update((key(name), name) for name in file.schema_arrow.names)
        kind, batches = struct(file.schema_arrow), file.iter_batches(batch_size=256)
        yield from numbered(_as_json(record, kind) for batch in batches for record in batch.to_pylist())
    except ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from error


def _as_json(value: Any, kind: Any) -> Any:
    """A value of the Arrow type `kind`, as JSON Lines would hold it.

    A struct has the fields of all its rows, with a null for each that this row lacks. So a null there counts as absent.
    """
    from pyarrow import types

    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if types.is_struct(kind):
        return {name: _as_json(each, kind.field(name).type) for name, each in value.items() if each is not None}
    if types.is_map(kind):
        return {name: _as_json(each, kind.item_type) for name, each in value}
    if isinstance(value, list):
        return [_as_json(each, getattr(kind, "storage_type", kind).value_type) for each in value]
    if isinstance(value, Decimal):
        return float(value)
    return value.isoformat() if isinstance(value, date | time) else value


def without_nulls(value: Any) -> Any:
    """The same for a hub data set, whose rows come from Arrow too."""
    if isinstance(value, dict):
        return {name: without_nulls(each) for name, each in value.items() if each is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


READERS: dict[str, Callable[[Path, Columns, Tally], Iterator[Record]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": table_records,
    ".tsv": table_records,
    ".parquet": _parquet,
}
