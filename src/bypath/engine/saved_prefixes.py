"""The prefix cache on disk, so that it outlasts a restart.

A file is one entry: the SHA-256 of its header, the header's length, the header as JSON, the state's arrays, and their
CRC-32. Its name and its header both have the backend's key, so a file of another model, weight format or layout is
never read. The header holds the entry's tokens, which is why only their owner may read the files.
"""

import hashlib
import json
import os
import re
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from bypath.engine.backend import StorableState
from bypath.engine.prefix_cache import Entry
from bypath.engine.runtime import Runtime
from bypath.engine.snapshots import CACHED_SHARE
from bypath.errors import UsageError, log
from bypath.files import atomic_file, digest_of, remove_dead_temps

FILE_NAME = re.compile(r"([0-9a-f]{16})-[0-9a-f]{16}\.prefix")  # nothing else in the folder is ever touched
FRONT, BACK = struct.Struct("<32sI"), struct.Struct("<I")
MOST_BYTES, MOST_HEADER_BYTES = 20 * 10**9, 2**26  # the first is for all models' files together
LEAST_TOKENS = 64  # fewer are read again as quickly
PIECE_BYTES = 2**20  # so that the checksum finds each in the CPU's cache


class Interrupted(Exception):
    """A request has come, and matters more."""


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--save-prefixes cannot make the folder {folder}: {error.strerror}.") from error
    if (state := folder.stat()).st_uid != os.getuid() or state.st_mode & 0o022 or not os.access(folder, os.W_OK):
        raise UsageError(f"--save-prefixes needs a folder that you alone can write to, and {folder} is not one.")


class SavedPrefixes:
    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self.runtime, self.folder, self.cache = runtime, folder, runtime.scheduler.prefix_cache
        if (key := runtime.backend.state_key) is None or not self.cache.most_entries:
            raise UsageError("--save-prefixes needs the native backend, and --keep-chats above 0.")
        self._key = key
        prepare_folder(folder)

    def load(self) -> None:
        """The newest first, for as long as they fit, as if their requests had just ended."""
        budget = self.runtime.backend.cache_bytes
        for path in [each for each in self._files() if each.name.startswith(self._key[:16])][: self.cache.most_entries]:
            room = int(CACHED_SHARE * budget) - self.cache.nbytes if self.cache.entries else budget
            try:
                with path.open("rb", buffering=0) as file:
                    entry = self._read(file, room)
            except (OSError, ValueError) as error:
                log.warning(f"A saved prefix is passed over, since {getattr(error, 'strerror', None) or error}.")
            else:
                if entry:
                    self.cache.restore(entry)
        if self.cache.entries:
            tokens = sum(entry.state.computed for entry in self.cache.entries)
            log.info(f"The prefix cache has {tokens:,} tokens from {self.folder}.")

    def save(self, is_wanted_elsewhere: Callable[[], bool] = lambda: False) -> None:
        """Make this model's files those of the entries that are in memory now."""
        entries, room = dict[Path, Entry](), MOST_BYTES
        for entry in reversed(self.cache.entries):
            if entry.state.computed >= LEAST_TOKENS and (room := room - entry.state.nbytes) >= 0:
                entries[self._path(entry)] = entry
        try:
            remove_dead_temps(self.folder)
            for path, entry in reversed(entries.items()):
                if not path.exists():
                    self._write(path, entry, is_wanted_elsewhere)
                os.utime(path, ns=(now := time.time_ns(), now))  # which keeps their order
            for path in (each for each in self._files() if each not in entries):
                if path.name.startswith(self._key[:16]) or (room := room - path.stat().st_size) < 0:
                    path.unlink()
        except Interrupted:
            pass
        except (OSError, UsageError) as error:
            log.warning(f"The prefix cache cannot be saved: {error}")

    def _files(self) -> list[Path]:
        """The newest first."""
        times = {}
        for path in (each for each in self.folder.iterdir() if FILE_NAME.fullmatch(each.name)):
            with suppress(OSError):
                times[path] = path.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)

    def _path(self, entry: Entry) -> Path:
        own = [entry.scope, entry.prompt_length, entry.state.computed, hashlib.sha256(entry.tokens.data).hexdigest()]
        return self.folder / f"{self._key[:16]}-{digest_of(own)[:16]}.prefix"

    def _write(self, path: Path, entry: Entry, is_wanted_elsewhere: Callable[[], bool]) -> None:
        state, checksum = cast(StorableState, entry.state), 0
        header = {"key": self._key, "scope": entry.scope, "prompt_length": entry.prompt_length}
        text = json.dumps(header | {"tokens": entry.tokens.tolist(), "state": state.description()}).encode()
        with atomic_file(path) as temp_path:
            temp_path.touch(0o600)
            with temp_path.open("wb") as file:
                file.write(FRONT.pack(hashlib.sha256(text).digest(), len(text)) + text)
                for piece in _pieces(state):
                    if is_wanted_elsewhere():
                        raise Interrupted
                    checksum = zlib.crc32(piece, checksum)
                    file.write(piece)
                file.write(BACK.pack(checksum))

    def _read(self, file: BinaryIO, room: int) -> Entry | None:
        """None if it does not fit. A damaged one is removed, so that the next save writes it again."""
        try:
            digest, length = FRONT.unpack(file.read(FRONT.size))
            if length > MOST_HEADER_BYTES or hashlib.sha256(text := file.read(length)).digest() != digest:
                raise struct.error
            header, checksum = json.loads(text), 0
            tokens, length = header["tokens"], header["prompt_length"]
            if header["key"] != self._key or len(tokens) > self.runtime.context + 1:
                return None
            state = cast(
                StorableState, self.runtime.backend.allocate(tokens[:length], len(tokens), self.runtime.stickiness)
            )
            state.restore(header["state"])
            if state.nbytes > room:
                return None
            for piece in _pieces(state):
                checksum = zlib.crc32(piece[: file.readinto(piece)], checksum)  # type: ignore[attr-defined]
            if BACK.unpack(file.read(BACK.size + 1)) != (checksum,):
                raise struct.error
        except struct.error as error:
            Path(file.name).unlink()
            raise ValueError("it is damaged") from error
        scope = header["scope"]
        return Entry(np.array(tokens), length, state, tuple(scope) if isinstance(scope, list) else scope)


def _pieces(state: StorableState) -> list[memoryview]:
    arrays = [array.data.cast("B") for array in state.arrays()]
    return [array[start : start + PIECE_BYTES] for array in arrays for start in range(0, len(array), PIECE_BYTES)]
