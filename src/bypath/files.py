"""Where derived files live, and writes that a reader sees whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from bypath.errors import UsageError


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("BYPATH_CACHE") or platformdirs.user_cache_path("bypath")).expanduser() / kind


def make_writable(folder: Path) -> bool:
    """Create `folder` if need be, and say whether files can be made in it."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def writable_cache(kind: str) -> Path:
    if not make_writable(folder := cache_folder(kind)):
        raise UsageError(f"Cannot write to {folder}. Set BYPATH_CACHE to a writable folder.")
    return folder


def digest_of(key: object) -> str:
    """A name for what is derived from `key`, which JSON must be able to hold."""
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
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
    draft = _draft_in(path.parent)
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
    draft = _draft_in(folder)
    draft.mkdir()
    try:
        yield draft
        written = sorted(draft.iterdir(), key=lambda path: path.name == "config.json")
        for path in written:
            path.chmod(draft.stat().st_mode & 0o666)  # safetensors would let only the owner read
            _sync(path)
        landed = {path.replace(folder / path.name) for path in written}
        if any(path.match("model*.safetensors") for path in landed):
            for stale in {*folder.glob("model-*-of-*.safetensors"), *folder.glob("model.safetensors*")} - landed:
                stale.unlink()
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Clear what a killed writer left. Only for a folder that no other process is writing to."""
    for draft in folder.glob(".draft-*"):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()


def _draft_in(folder: Path) -> Path:
    return folder / f".draft-{uuid.uuid4().hex}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
