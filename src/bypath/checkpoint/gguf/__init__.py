"""GGUF files as a source. Each is imported once into the cache, as an ordinary model folder.

This file needs neither torch nor the gguf package, so a model that is imported already starts without them.
"""

import json
import re
import shutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from bypath.errors import UsageError, require_extra
from bypath.files import digest_of, draft_in, file_checksum, writable_cache, write_json

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
MANIFEST = "manifest.json"


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def imported_folder(path: Path) -> Path:
    """`path` may be any one part of a split file."""
    parts = _parts(path)
    states = [(state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(Path.stat, parts)]
    code = [file_checksum(source) for source in sorted(Path(__file__).parent.glob("*.py"))]
    folder = writable_cache("gguf") / digest_of([states, code])
    if _is_whole(folder):
        return folder
    require_extra("gguf", "gguf")
    draft = draft_in(folder.parent)
    try:
        import_module(f"{__name__}.importer").write_folder(parts, draft)  # imports torch
        write_json(draft / MANIFEST, _manifest(draft))
        if not _is_whole(folder):  # another process may have been quicker
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    except OSError as error:
        if not _is_whole(folder):
            raise UsageError(f"Cannot import {path} into {folder.parent}: {error}. See BYPATH_CACHE.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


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


def _manifest(folder: Path) -> dict[str, list[int]]:
    """A change or a truncation shows in these, without reading gigabytes at every start."""
    states = {path.name: path.stat() for path in folder.iterdir() if path.name != MANIFEST}
    return {name: [state.st_size, state.st_mtime_ns] for name, state in states.items()}


def _is_whole(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return json.loads((folder / MANIFEST).read_bytes()) == _manifest(folder)
    return False
