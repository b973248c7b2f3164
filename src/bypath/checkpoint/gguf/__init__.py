"""GGUF files as a source. The weights are read from the user's own file, and only its header is put in the cache.

This file does not import the gguf package, so a model that is packed already starts without it.
"""

import re
from importlib import import_module
from pathlib import Path

from bypath.cache import code_digest, derived_folder, held_entry
from bypath.checkpoint.snapshot import Shard, Snapshot
from bypath.errors import UsageError
from bypath.files import file_identity

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Repositories on the hub are often called something.GGUF too, but in capitals."""
    return path.suffix.lower() == ".gguf" and not path.is_dir() and (path.exists() or path.suffix.islower())


def open_gguf(path: Path) -> Snapshot:
    """`path` may be any one part of a split file."""
    parts = [*map(Shard, _parts(path))]
    entry = held_entry("gguf", [[file_identity(part.state) for part in parts], code_digest("checkpoint/gguf/*.py")])
    try:
        folder = derived_folder(entry, lambda new: import_module(f"{__name__}.importer").write_header(parts, new))
    except OSError as error:
        raise UsageError(f"Cannot import {path}. {error} BYPATH_CACHE names another place.") from error
    return Snapshot(folder, parts)


def _parts(path: Path) -> list[Path]:
    parts = [path]
    if split := SPLIT_NAME.fullmatch(path.name):
        stem, count, suffix = split.groups()
        parts = [
            path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in range(1, int(count) + 1)
        ] or parts
    if missing := next((part for part in parts if not part.is_file()), None):
        raise UsageError(f"There is no file {missing}" + (", which is a part of this model." if split else "."))
    return parts
