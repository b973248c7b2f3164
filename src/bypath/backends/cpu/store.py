"""Packed models: immutable files in the cache folder, which are rebuilt whenever they cannot be trusted.

A file is the weights, their description as JSON, and that text's length and checksum. Its name comes from its source's
files and from our code, and its modification time is set to a constant. So any change shows without reading it.
"""

import hashlib
import json
import logging
import mmap
import os
import shutil
import struct
import time
import weakref
import zlib
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import bypath
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.placement import Floats
from bypath.cache import ABANDONED_SECONDS, entries
from bypath.checkpoint.source import weight_files
from bypath.errors import UsageError
from bypath.files import atomic_file, cache_folder, is_draft, make_writable
from bypath.machine import free_memory
from bypath.spec import ModelSpec

if TYPE_CHECKING:
    from bypath.backends.cpu.pack import Packer

log = logging.getLogger("bypath")

# All our code that packing runs, from the importer to the formats. A test holds the list to that.
PACKING_CODE = ("*.py", "checkpoint/**/*.py", "model/**/*.py", "backends/__init__.py", "backends/cpu/**/*.py")
FOOTER = struct.Struct("<QI")
SEALED_NS = 10**18
DEFAULT_GIGABYTES = 20


class PackedModel:
    def __init__(self, layout: Layout, memory: mmap.mmap, path: Path | None = None, descriptor: int = -1) -> None:
        """With a `path`, `memory` maps all but the experts. Without one, it holds everything."""
        self.spec, self.layout, self.path, self.descriptor = layout.spec, layout, path, descriptor
        self._bytes = np.frombuffer(memory, np.uint8)
        self.address = self._bytes.ctypes.data
        if path:
            weakref.finalize(self, os.close, descriptor)

    def floats(self, place: Floats) -> np.ndarray:
        return self._bytes[place.offset : place.offset + 4 * place.length].view(np.float32)

    def read_expert(self, index: int, target: np.ndarray) -> None:
        advice = "Start again, and the weights will be packed afresh if need be."
        try:
            count = os.preadv(self.descriptor, [target.data], self.layout.expert_offset(index))
        except OSError as error:
            raise OSError(f"Cannot read an expert from {self.path}: {error}. {advice}") from error
        if count != len(target) or os.fstat(self.descriptor).st_mtime_ns != SEALED_NS:
            raise OSError(f"{self.path} was cut short or changed while the engine was using it. {advice}")


def open_packed(folder: Path, weights: str, may_stay_in_memory: bool = True) -> PackedModel:
    root = cache_folder("weights")
    path = root / f"{_identify(folder)}.{weights}"
    if packed := _open(path):
        return packed

    from bypath.backends.cpu.pack import Packer  # imports torch

    packer = Packer(folder, weights)
    log.info(f"Packing the weights as {weights}, {packer.layout.size / 1e6:,.0f} MB. Later starts reuse them.")
    try:
        _write(packer, path)
        if packed := _open(path):
            return packed
        problem = "the file did not read back as it was written"
    except OSError as error:
        problem = error.strerror or str(error)
    if not may_stay_in_memory or packer.layout.size > free_memory():
        raise UsageError(f"Cannot pack the weights into {root}: {problem}. Free some room there, or set BYPATH_CACHE.")
    log.warning(
        f"Cannot write to {root}: {problem}. The weights are packed in memory at every start. Set BYPATH_CACHE."
    )
    memory = mmap.mmap(-1, packer.layout.size)
    packer.write(memory)
    return PackedModel(packer.layout, memory)


def packing_code() -> list[Path]:
    package = Path(bypath.__file__).parent
    return sorted(path for pattern in PACKING_CODE for path in package.glob(pattern))


@cache
def _code_digest() -> str:
    """transformers is in it since it fills in a config's defaults, and computes scaled rotary frequencies."""
    return hashlib.sha256(
        repr(([path.read_bytes() for path in packing_code()], version("transformers"))).encode()
    ).hexdigest()


def _identify(folder: Path) -> str:
    states = [path.stat() for path in weight_files(folder)]
    shards = [(state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states]
    return hashlib.sha256(repr((shards, (folder / "config.json").read_bytes(), _code_digest())).encode()).hexdigest()[
        :32
    ]


def _write(packer: "Packer", path: Path) -> None:
    layout, size = packer.layout, packer.layout.size
    if not make_writable(path.parent):
        raise OSError("the folder is not writable")
    _make_room(size)
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise OSError(f"they need {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")
    with atomic_file(path) as draft:
        with draft.open("wb") as file:
            packer.write(file)
            text = json.dumps([asdict(layout.spec), layout.format.name, layout.roles]).encode()
            file.seek(size)
            file.write(text + FOOTER.pack(len(text), zlib.crc32(text)))
        os.utime(draft, ns=(time.time_ns(), SEALED_NS))


def _open(path: Path) -> PackedModel | None:
    with suppress(OSError), path.open("rb") as file:
        state = os.fstat(file.fileno())
        if state.st_mtime_ns != SEALED_NS or state.st_size <= FOOTER.size:
            return None
        length, checksum = FOOTER.unpack(os.pread(file.fileno(), FOOTER.size, state.st_size - FOOTER.size))
        body = state.st_size - FOOTER.size - length
        if body <= 0 or not length or zlib.crc32(text := os.pread(file.fileno(), length, body)) != checksum:
            return None
        spec, weights, roles = json.loads(text)
        layout = Layout(ModelSpec.from_dict(spec), weights, roles)
        if layout.size != body:
            return None
        with suppress(OSError):  # the access time orders eviction, and many file systems do not keep it themselves
            os.utime(path, ns=(time.time_ns(), SEALED_NS))
        memory = mmap.mmap(file.fileno(), layout.resident_bytes, access=mmap.ACCESS_READ)
        return PackedModel(layout, memory, path, os.dup(file.fileno()))
    return None


def _make_room(needed: int) -> None:
    """Delete the files used longest ago until `needed` more bytes fit. An engine that has one open keeps it."""
    setting = os.environ.get("BYPATH_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        room = float(setting) * 1e9 - needed
    except ValueError as error:
        raise UsageError(f"BYPATH_CACHE_GB must be a number, not {setting!r}.") from error
    states = {}
    for path in entries("weights"):
        with suppress(FileNotFoundError):  # another process has just renamed its draft
            states[path] = path.stat()
    for path, state in sorted(states.items(), key=lambda entry: -entry[1].st_atime):
        room -= 0 if is_draft(path) else state.st_size
        if time.time() - state.st_ctime > ABANDONED_SECONDS if is_draft(path) else room < 0:
            path.unlink(missing_ok=True)
