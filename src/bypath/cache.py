"""The cache folder: derived files, which are made again whenever they are missing or damaged.

BYPATH_CACHE may name a folder that holds other things too. So an entry's name carries a checksum of the rest of that
name, and nothing else is ever counted or deleted.

Each kind is cut back to a limit. An engine keeps its files open, so deleting them cannot harm it.
A training run reads its files again, so it locks them.
"""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import platformdirs

from bypath.errors import UsageError
from bypath.files import (
    digest_of,
    file_checksum,
    is_temp,
    locked,
    make_writable,
    remove,
    remove_dead_temps,
    temp_folder,
)

KINDS = {
    "weights": "Models packed for the engine",
    "kernels": "Compiled kernels",
    "tokens": "Trained tokenizers and tokenized data",
    "text": "Text streamed from hub data sets",
}
MANIFEST = "manifest.json"
DEFAULT_GIGABYTES = 20  # for each kind
RUN_ENTRIES = 4  # the latest runs' data stays, however large it is
KEY_DIGITS, CHECK_DIGITS = 32, 16
_locks = ExitStack()  # they last as long as the process


class Usage(NamedTuple):
    entries: int
    bytes: int


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("BYPATH_CACHE") or platformdirs.user_cache_path("bypath")).expanduser() / kind


def entry_path(kind: str, key: object, suffix: str = "") -> Path:
    """Where to keep what is derived from `key`, which JSON must be able to hold."""
    return cache_folder(kind) / _entry_name(digest_of(key)[:KEY_DIGITS], suffix)


def held_entry(kind: str, key: object, suffix: str = "") -> Path:
    """As `entry_path`, in a writable folder that `bypath cache --clear` leaves alone while this process lives."""
    if not make_writable(folder := cache_folder(kind)):
        raise UsageError(f"Cannot write to {folder}. Set BYPATH_CACHE to a writable folder.")
    path = entry_path(kind, key, suffix)
    for file in filter(Path.is_file, (path, path / MANIFEST)):  # so that it is the latest used, and is not evicted
        with suppress(OSError):
            os.utime(file, ns=(time.time_ns(), file.stat().st_mtime_ns))
    _hold(folder, folder.stat().st_ino)
    return path


def derived_folder(folder: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` fill an empty folder that becomes `folder`, unless that is there and every file in it is whole."""
    if _is_whole(folder):
        return folder
    with temp_folder(folder.parent, folder) as temp:
        (new := temp / folder.name).mkdir()
        write(new)
        names = [str(path.relative_to(new)) for path in new.rglob("*") if path.is_file()]
        (new / MANIFEST).write_text(json.dumps({name: file_checksum(new / name) for name in names}))
        if not _is_whole(folder):  # another process may have been quicker
            with suppress(FileNotFoundError):
                folder.rename(temp / "damaged")
            try:
                new.rename(folder)
            except OSError:
                if not _is_whole(folder):
                    raise
    return folder


@cache
def code_digest(*patterns: str) -> str:
    """Of the source files that match `patterns` in this package, for the key of what they derive."""
    package = Path(__file__).parent
    return digest_of([file_checksum(path) for pattern in patterns for path in sorted(package.glob(pattern))])


def entries(kind: str) -> Iterator[Path]:
    folder = cache_folder(kind)
    for path in folder.iterdir() if folder.is_dir() else ():
        if path.name == _entry_name(path.name[:KEY_DIGITS], path.name[KEY_DIGITS + CHECK_DIGITS :]):
            yield path


def usage(kind: str) -> Usage:
    paths = list(entries(kind))
    return Usage(len(paths), _size([*paths, *filter(is_temp, cache_folder(kind).glob(".*"))]))


def clear(kind: str) -> bool:
    """Return False, and delete nothing, if a running process needs this part of the cache."""
    with locked(folder := cache_folder(kind)) as is_free:
        if is_free is not False:
            remove_dead_temps(folder)
            for path in entries(kind):
                remove(path)
    return is_free is not False


def make_room(kind: str, needed: int, most: float = math.inf, spared: int = 0) -> None:
    """Delete the entries used longest ago until `needed` more bytes fit. The `spared` latest do not count."""
    setting = os.environ.get("BYPATH_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        room = min(most, float(setting) * 1e9) - needed
    except ValueError as error:
        raise UsageError(f"BYPATH_CACHE_GB must be a number, not {setting!r}.") from error
    used_at = {}
    for path in entries(kind):
        with suppress(FileNotFoundError):  # another process has just evicted it
            # Measuring a folder reads it, so its own time of access would say nothing.
            files = [each for each in path.rglob("*") if each.is_file()] or [path]
            used_at[path] = max(each.stat().st_atime for each in files)
    for path in sorted(used_at, key=used_at.__getitem__, reverse=True)[spared:]:
        if (room := room - _size([path])) < 0:
            remove(path)


def _entry_name(key: str, suffix: str) -> str:
    return key + digest_of(["bypath", key, suffix])[:CHECK_DIGITS] + suffix


@cache
def _hold(folder: Path, inode: int) -> None:
    with locked(folder) as is_free:
        if is_free:  # no run is reading any of it
            make_room(folder.name, 0, spared=RUN_ENTRIES)
    _locks.enter_context(locked(folder, shared=True))


def _is_whole(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        listed = json.loads((folder / MANIFEST).read_bytes())
        return all(file_checksum(folder / name) == stored for name, stored in listed.items())
    return False


def _size(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):  # another process has just removed it
            total += _size(path.iterdir()) if path.is_dir() and not path.is_symlink() else path.lstat().st_size
    return total
