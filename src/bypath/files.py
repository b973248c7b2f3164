"""Writes that a reader sees whole or not at all.

Everything is written in a temporary folder and then renamed. The folder's name proves that Bypath made it, and its lock
shows that its writer is alive. So whoever writes next in the same place can remove what a killed writer left.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError

from bypath.errors import UsageError

TEMP_PREFIX = ".draft-"
CONFIGS = ("config.json", "adapter_config.json")
WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")


class Readable(Protocol):
    def read_bytes(self) -> bytes: ...


def digest_of(key: object) -> str:
    """A name for what is derived from `key`, which JSON must be able to hold."""
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_identity(state: os.stat_result) -> tuple[int, int, int, int]:
    """It differs once a file has been replaced or written to."""
    return state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns


def make_writable(folder: Path) -> bool:
    """Create `folder` if need be, and say whether files can be made in it."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def read_json(path: Readable) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read {path} as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold one JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_file(path) as temp_path:
        temp_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` only if the block succeeds."""
    with temp_folder(path.parent, path) as folder:
        yield (temp_path := folder / path.name)
        _publish(folder, [temp_path.name], path.parent)


@contextmanager
def atomic_model(folder: Path) -> Iterator[Path]:
    """Yield a folder to save a model in, whose files move to `folder` only if the block succeeds.

    The config moves last, since it is what makes a folder a model or an adapter.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with temp_folder(folder, folder) as temp:
        yield temp
        files = (path for path in temp.rglob("*") if path.is_file())
        names = sorted((str(path.relative_to(temp)) for path in files), key=lambda name: name in CONFIGS)
        for name in names:
            (temp / name).chmod(temp.stat().st_mode & 0o666)  # safetensors would let only the owner read
        _publish(temp, names, folder)
        if any(map(WEIGHT_FILE.fullmatch, names)):  # an earlier save's shards would be read instead
            for path in folder.iterdir():
                if WEIGHT_FILE.fullmatch(path.name) and path.name not in names:
                    path.unlink()


@contextmanager
def temp_folder(parent: Path, destination: Path) -> Iterator[Path]:
    """A new folder in `parent`, for as long as the block lasts."""
    # Within another temporary folder, that one's owner knows the real destination.
    with nullcontext() if is_temp(parent) else failures_named(destination):
        remove_dead_temps(parent)
        while True:  # another process may take it for dead before it is locked
            (folder := parent / temp_name(secrets.token_hex(8))).mkdir()
            with locked(folder) as is_mine:
                if is_mine is not False and folder.is_dir():
                    try:
                        yield folder
                    finally:
                        shutil.rmtree(folder, ignore_errors=True)
                    return


@contextmanager
def failures_named(destination: Path) -> Iterator[None]:
    """Libraries report a full disk in their own ways, and name a temporary file or none."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if TEMP_PREFIX not in str(getattr(error, "filename", None) or TEMP_PREFIX):
            raise  # it is about a file that was being read
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise OSError(f"Cannot write {destination}: {reason}. Check that its disk has space.") from error


@contextmanager
def locked(path: Path, shared: bool = False) -> Iterator[bool | None]:
    """Lock a file or a folder without waiting. Yield whether that worked, or None where there are no locks."""
    descriptor, is_mine = None, None
    try:
        with suppress(OSError, ImportError):  # some file systems have no locks, and Windows has no fcntl
            import fcntl

            descriptor = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_mine = True
            except BlockingIOError:
                is_mine = False
        yield is_mine
    finally:
        if descriptor is not None:
            os.close(descriptor)


def remove_dead_temps(folder: Path) -> None:
    for path in filter(is_temp, folder.glob(TEMP_PREFIX + "*")):
        with locked(path) as is_dead:
            if is_dead:
                remove(path)


def remove(path: Path) -> None:
    """A file, a link or a whole folder. Another process may be removing it too."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def temp_name(start: str) -> str:
    """It ends in a checksum of its 16 characters of `start`, so that no file of a user's is ever taken for one."""
    return TEMP_PREFIX + start + digest_of(start)[:16]


def is_temp(path: Path) -> bool:
    return path.name == temp_name(path.name.removeprefix(TEMP_PREFIX)[:16])


def _publish(temp: Path, names: list[str], folder: Path) -> None:
    for name in names:
        descriptor = os.open(temp / name, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (temp / name).replace(folder / name)
