"""The start of a hub data set, streamed once into the cache, so that later passes and resumes read the same text."""

import errno
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bypath.cache import derived_folder, held_entry
from bypath.data.documents import Columns, as_record, check_named_columns, documents
from bypath.data.records import numbered, without_nulls
from bypath.data.tally import Tally, some
from bypath.errors import UsageError, log, require_extra

# Not a digest of the code, since a run must find the same text after an upgrade, whatever the hub holds by then.
FILE, FILE_VERSION = "records.jsonl", 1


def fetch(name: str, columns: Columns, characters: int) -> Path:
    """`name` is owner/name[:subset[:split]]. Return a JSON Lines file of about `characters` of its text."""
    expert = [columns.expert] if columns.expert else []
    entry = held_entry("text", [name, columns.named, columns.prefer_chats, characters, FILE_VERSION, *expert])
    try:
        return derived_folder(entry, lambda folder: _stream(name, columns, characters, folder / FILE)) / FILE
    except UsageError:
        raise
    except Exception as error:  # the hub's HTTP client has errors of its own
        if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UsageError(
            f"{name} is no file or folder, and did not load as a hub data set: {str(error).rstrip('.')}. "
            "Save its text as a local file, or check the name."
        ) from error


def hub_rows(name: str) -> Iterable[dict[str, Any]]:
    require_extra("train", f"{name} is no file or folder, and reading a hub data set")
    from datasets import load_dataset

    repository, subset, split = (*name.split(":", 2), "", "")[:3]
    return load_dataset(repository, subset or None, split=split or "train", streaming=True)


def _stream(name: str, columns: Columns, characters: int, path: Path) -> None:
    log.info(f"Streaming up to {characters:,} characters of {name}.")
    rows, tally = hub_rows(name), Tally()
    with path.open("w", encoding="utf-8") as file:
        for _, document, expert in documents(name, numbered(map(without_nulls, rows)), columns, tally):
            record = as_record(document) | ({columns.expert: expert} if columns.expert else {})
            file.write(json.dumps(record, default=str) + "\n")
            characters -= len(document if isinstance(document, str) else str(document[0]))
            if characters <= 0:
                break
    check_named_columns(columns, tally)
    if tally.skipped:
        log.warning(tally.skipped_text())
    if tally.unread:
        log.warning(f"These columns are not read: {some(tally.unread)}.")
