"""GGUF files as a source. Each is imported once into the cache, as an ordinary model folder.

This file needs neither torch nor the gguf package, so a model that is imported already starts without them.
"""

import re
from importlib import import_module
from pathlib import Path

from bypath.cache import code_digest, derived_folder, held_entry
from bypath.errors import UsageError, require_extra
from bypath.files import file_identity

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def imported_folder(path: Path) -> Path:
    """`path` may be any one part of a split file."""
    parts = _parts(path)
    identities = _identities(parts)

    def write(folder: Path) -> None:
        require_extra("gguf", "gguf")
        import_module(f"{__name__}.importer").write_folder(parts, folder)  # imports torch
        if _identities(parts) != identities:
            raise UsageError(f"{path} changed while it was being read. Try again once it is whole.")

    entry = held_entry("gguf", [identities, code_digest("checkpoint/gguf/*.py")])
    try:
        return derived_folder(entry, write, _size_and_time)
    except OSError as error:
        raise UsageError(f"Cannot import {path}. {error} BYPATH_CACHE names another place.") from error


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


def _identities(parts: list[Path]) -> list[object]:
    return [file_identity(part.stat()) for part in parts]


def _size_and_time(path: Path) -> list[int]:
    """A change or a truncation shows in these, without reading gigabytes at every start."""
    state = path.stat()
    return [state.st_size, state.st_mtime_ns]
