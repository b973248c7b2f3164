"""Where a model's weights come from: a packed file in the cache folder, or the user's GGUF file as it is.

A packed file never changes, and is rebuilt whenever it cannot be trusted. It is the weights, their formats as JSON, and
that text's length and checksum. Its name comes from its source's files and the layout's version, and its modification
time is set to a constant. So any change shows without reading it.
"""

import json
import mmap
import os
import shutil
import struct
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from bypath.backends.cpu.layout import LAYOUT_VERSION, Layout
from bypath.backends.cpu.native import lazy_memory
from bypath.backends.cpu.pack import Packer
from bypath.backends.cpu.packed import GgufModel, PackedModel
from bypath.cache import entry_path, make_room
from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.snapshot import Shard, Snapshot
from bypath.checkpoint.source import open_tensors
from bypath.errors import UsageError, log
from bypath.files import atomic_file, file_identity, make_writable, remove_dead_temps
from bypath.machine import free_memory
from bypath.spec import ModelSpec

FOOTER = struct.Struct("<QI")
SEALED_NS = 10**18


def model_key(folder: Snapshot) -> list[object]:
    """All that its packed bytes depend on, but for their format."""
    shards, spec = [file_identity(shard.state) for shard in folder.shards], folder_architecture(folder).config.spec()
    return [shards, (folder / "config.json").read_bytes().hex(), repr(spec), LAYOUT_VERSION]


class Store:
    """It knows the layout at once, and reads no weight until `open`."""

    def __init__(self, folder: Snapshot, weights: str) -> None:
        self._path, spec = (
            entry_path("weights", model_key(folder), f".{weights}"),
            folder_architecture(folder).config.spec(),
        )
        self._packed = _open(self._path, spec)
        self._packer = cast(Packer, None if self._packed else Packer(open_tensors(folder), weights))
        self.layout = (self._packed or self._packer).layout
        self.needs_packing = not self._packed and not self.layout.in_place

    def open(self, may_stay_in_memory: bool = True) -> PackedModel:
        if self.layout.in_place:
            self._packer.write(memory := lazy_memory(self.layout.resident_bytes, huge_pages=True))
            return GgufModel(self.layout, memory, cast(Any, self._packer.source))
        return self._packed or _pack(self._packer, self._path, may_stay_in_memory)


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
    packer.write(memory := lazy_memory(packer.layout.size, huge_pages=True))
    return PackedModel(packer.layout, memory)


def _write(packer: Packer, path: Path) -> None:
    layout, size = packer.layout, packer.layout.size
    if not make_writable(path.parent):
        raise OSError("the folder is not writable")
    remove_dead_temps(path.parent)
    make_room("weights", size)
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise OSError(f"they need {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")
    with atomic_file(path) as temp_path:
        with temp_path.open("wb") as file:
            packer.write(file)
            text = json.dumps([layout.spec.tied, layout.format.name, layout.stored]).encode()
            file.seek(size)
            file.write(text + FOOTER.pack(len(text), zlib.crc32(text)))
        os.utime(temp_path, ns=(time.time_ns(), SEALED_NS))


def _open(path: Path, spec: ModelSpec) -> PackedModel | None:
    with suppress(OSError):
        state = (file := Shard(path)).state
        if state.st_mtime_ns != SEALED_NS or state.st_size <= FOOTER.size:
            return None
        length, checksum = FOOTER.unpack(os.pread(file.descriptor, FOOTER.size, state.st_size - FOOTER.size))
        body = state.st_size - FOOTER.size - length
        if body <= 0 or not length or zlib.crc32(text := os.pread(file.descriptor, length, body)) != checksum:
            return None
        tied, weights, stored = json.loads(text)
        layout = Layout(replace(spec, tied=tied), weights, stored)
        if layout.size != body:
            return None
        with suppress(OSError):  # the access time orders eviction, and many file systems do not keep it themselves
            os.utime(path, ns=(time.time_ns(), SEALED_NS))
        memory = mmap.mmap(file.descriptor, layout.resident_bytes, access=mmap.ACCESS_READ)
        return PackedModel(layout, memory, file)
    return None
