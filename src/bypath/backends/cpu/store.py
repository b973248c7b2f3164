"""Packed models: immutable files in the cache folder, which are rebuilt whenever they cannot be trusted.

A file is the weights, their formats as JSON, and that text's length and checksum. Its name comes from its source's
files and the layout's version, and its modification time is set to a constant. So any change shows without reading it.
"""

import errno
import fcntl
import json
import logging
import mmap
import os
import shutil
import struct
import time
import weakref
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from bypath.backends.cpu.layout import LAYOUT_VERSION, Layout
from bypath.backends.cpu.pack import Packer
from bypath.backends.cpu.placement import Floats
from bypath.cache import entries, entry_path
from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.source import open_source, open_tensors
from bypath.errors import UsageError
from bypath.files import atomic_file, file_identity, make_writable, remove_dead_temps
from bypath.machine import free_memory
from bypath.spec import ModelSpec

log = logging.getLogger("bypath")

FOOTER = struct.Struct("<QI")
SEALED_NS = 10**18
DEFAULT_GIGABYTES = 20
READ_BYTES = 2**30  # one read moves under 2 GiB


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
            count, offset = 0, self.layout.expert_offset(index)
            while count < len(target) and (more := self._read(target[count : count + READ_BYTES], offset + count)):
                count += more
        except OSError as error:
            raise OSError(f"Cannot read an expert from {self.path}: {error}. {advice}") from error
        if count != len(target) or os.fstat(self.descriptor).st_mtime_ns != SEALED_NS:
            raise OSError(f"{self.path} was cut short or changed while the engine was using it. {advice}")

    def bypass_page_cache(self) -> None:
        """Have the disk write straight into the targets. A file system that cannot do so goes on as before."""
        with suppress(OSError):
            if hasattr(os, "O_DIRECT"):
                fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT)
            elif hasattr(fcntl, "F_NOCACHE"):  # macOS
                fcntl.fcntl(self.descriptor, fcntl.F_NOCACHE, 1)

    def _read(self, target: np.ndarray, offset: int) -> int:
        try:
            return os.preadv(self.descriptor, [target.data], offset)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        # Some file systems accept O_DIRECT, and then refuse the reads.
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, 0)
        return os.preadv(self.descriptor, [target.data], offset)


def open_packed(
    folder: Folder,
    weights: str,
    may_stay_in_memory: bool = True,
    meanwhile: Callable[[Layout], AbstractContextManager[object]] = nullcontext,
) -> PackedModel:
    """`meanwhile` is entered as soon as the layout is known, and lasts until the model is packed."""
    folder = open_source(folder)
    shards, spec = [file_identity(shard.state) for shard in folder.shards], folder_architecture(folder).config.spec()
    key = [shards, (folder / "config.json").read_bytes().hex(), repr(spec), LAYOUT_VERSION]
    if packed := _open(path := entry_path("weights", key, f".{weights}"), spec):
        with meanwhile(packed.layout):
            return packed
    packer = Packer(open_tensors(folder), weights)
    with meanwhile(packer.layout):
        return _pack(packer, path, may_stay_in_memory)


def _pack(packer: Packer, path: Path, may_stay_in_memory: bool) -> PackedModel:
    root, weights = path.parent, path.suffix[1:]
    log.info(f"Packing the weights as {weights}, {packer.layout.size / 1e6:,.0f} MB. Later starts reuse them.")
    try:
        _write(packer, path)
        if packed := _open(path, packer.layout.spec):
            return packed
        problem = "the file did not read back as it was written"
    except OSError as error:
        problem = getattr(error.__cause__ or error, "strerror", None) or str(error)
    if not may_stay_in_memory or packer.layout.size > free_memory():
        raise UsageError(f"Cannot pack the weights into {root}: {problem}. Free some room there, or set BYPATH_CACHE.")
    log.warning(
        f"Cannot write to {root}: {problem}. The weights are packed in memory at every start. Set BYPATH_CACHE."
    )
    memory = mmap.mmap(-1, packer.layout.size)
    packer.write(memory)
    return PackedModel(packer.layout, memory)


def _write(packer: Packer, path: Path) -> None:
    layout, size = packer.layout, packer.layout.size
    if not make_writable(path.parent):
        raise OSError("the folder is not writable")
    remove_dead_temps(path.parent)
    _make_room(size)
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise OSError(f"they need {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")
    with atomic_file(path) as temp_path:
        with temp_path.open("wb") as file:
            packer.write(file)
            text = json.dumps([layout.spec.tied, layout.format.name, layout.roles]).encode()
            file.seek(size)
            file.write(text + FOOTER.pack(len(text), zlib.crc32(text)))
        os.utime(temp_path, ns=(time.time_ns(), SEALED_NS))


def _open(path: Path, spec: ModelSpec) -> PackedModel | None:
    with suppress(OSError), path.open("rb") as file:
        state = os.fstat(file.fileno())
        if state.st_mtime_ns != SEALED_NS or state.st_size <= FOOTER.size:
            return None
        length, checksum = FOOTER.unpack(os.pread(file.fileno(), FOOTER.size, state.st_size - FOOTER.size))
        body = state.st_size - FOOTER.size - length
        if body <= 0 or not length or zlib.crc32(text := os.pread(file.fileno(), length, body)) != checksum:
            return None
        tied, weights, roles = json.loads(text)
        layout = Layout(replace(spec, tied=tied), weights, roles)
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
        with suppress(FileNotFoundError):  # another process has just evicted it
            states[path] = path.stat()
    for path, state in sorted(states.items(), key=lambda entry: -entry[1].st_atime):
        room -= state.st_size
        if room < 0:
            path.unlink(missing_ok=True)
