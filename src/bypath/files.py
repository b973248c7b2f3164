"""Where derived files live, and writes that a reader sees whole or not at all."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from bypath.errors import UsageError

DRAFT = ".draft-"
WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("BYPATH_CACHE") or platformdirs.user_cache_path("bypath")).expanduser() / kind


def make_writable(folder: Path) -> bool:
    """Create `folder` if need be, and say whether files can be made in it."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def writable_cache(kind: str) -> Path:
    """`bypath cache --clear` leaves this folder alone for as long as this process lives."""
    if not make_writable(folder := cache_folder(kind)):
        raise UsageError(f"Cannot write to {folder}. Set BYPATH_CACHE to a writable folder.")
    _hold(folder, folder.stat().st_ino)
    return folder


@cache
def _hold(folder: Path, inode: int) -> None:
    with suppress(OSError, ImportError):  # some file systems have no locks, and Windows has no fcntl
        import fcntl

        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def is_in_use(folder: Path) -> bool:
    with suppress(OSError, ImportError), ExitStack() as stack:
        import fcntl

        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def digest_of(key: object) -> str:
    """A name for what is derived from `key`, which JSON must be able to hold."""
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def derived_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` make the file, unless it is there already and still matches the checksum stored beside it."""
    checksum = path.with_name(path.name + ".sha256")
    with suppress(OSError):
        if checksum.read_bytes() == file_checksum(path).encode():
            return path
    with atomic_file(checksum) as checksum_draft, atomic_file(path) as draft:
        write(draft)
        checksum_draft.write_text(file_checksum(draft))
    return path


def refuse_to_replace(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder that already holds something under one of `names`, which are glob patterns."""
    for name in names:
        place = folder / name
        # Unlike glob, lexists sees a link that leads nowhere.
        if taken := [*folder.glob(name), *([place] if os.path.lexists(place) else [])]:
            raise UsageError(f"{taken[0]} exists, and would be replaced. Move it, or choose another --out.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold one JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a name to write to, which replaces `path` only if the block succeeds."""
    draft = draft_in(path.parent)
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_model(folder: Path) -> Iterator[Path]:
    """Yield a folder to save a model in, whose files move to `folder` only if the block succeeds.

    config.json moves last, since it is what makes a folder a model.
    """
    folder.mkdir(parents=True, exist_ok=True)
    draft = draft_in(folder)
    draft.mkdir()
    try:
        yield draft
        files = (path for path in draft.rglob("*") if path.is_file())
        names = sorted((str(path.relative_to(draft)) for path in files), key=lambda name: name == "config.json")
        for name in names:
            (draft / name).chmod(draft.stat().st_mode & 0o666)  # safetensors would let only the owner read
            _sync(draft / name)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder / name)
        if any(map(WEIGHT_FILE.fullmatch, names)):  # an earlier save's shards would be read instead
            for path in folder.iterdir():
                if WEIGHT_FILE.fullmatch(path.name) and path.name not in names:
                    path.unlink()
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Clear what a killed writer left. Only for a folder that no other process is writing to."""
    for draft in filter(is_draft, folder.glob(DRAFT + "*")):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()


def draft_in(folder: Path) -> Path:
    """A draft's name ends in a checksum of its start, so that no file of a user's is ever taken for one."""
    return folder / _draft_name(secrets.token_hex(8))


def is_draft(path: Path) -> bool:
    return path.name == _draft_name(path.name.removeprefix(DRAFT)[:16])


def _draft_name(start: str) -> str:
    return DRAFT + start + digest_of(start)[:16]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
