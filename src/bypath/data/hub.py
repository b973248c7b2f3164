"""The start of a hub data set, streamed once into the cache, so that later passes and resumes read the same text."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from bypath.data.records import documents
from bypath.errors import UsageError
from bypath.files import atomic_file, digest_of, writable_cache

log = logging.getLogger("bypath")


def fetch(name: str, columns: Sequence[str], characters: int) -> Path:
    """`name` is owner/name[:subset[:split]]. Return a JSON Lines file of about `characters` of its text."""
    path = writable_cache("text") / f"{digest_of([name, columns, characters])}.jsonl"
    if path.is_file():
        return path
    from datasets import load_dataset

    log.info(f"Streaming up to {characters:,} characters of {name}.")
    repository, subset, split = (*name.split(":", 2), "", "")[:3]
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8") as file:
        try:
            rows = load_dataset(repository, subset or None, split=split or "train", streaming=True)
            for document in documents(name, rows, columns):
                file.write(json.dumps({"text": document}) + "\n")
                characters -= len(str(document))
                if characters <= 0:
                    break
        except UsageError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"{name} is no file or folder, and did not load as a hub data set: {str(error).rstrip('.')}. "
                "Save its text as a local file, or check the name."
            ) from error
    return path
