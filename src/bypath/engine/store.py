"""Packed models: immutable files in the cache folder, memory-mapped, and rebuilt whenever they cannot be trusted.

A file is the weights, a JSON header, and the header's length and checksum. Its name comes from its source's files, and
its modification time is set to a constant. So a changed source, a write or a truncation all show without reading it.
"""

import hashlib
import json
import logging
import mmap
import os
import struct
import time
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from bypath.checkpoint.source import weight_files
from bypath.engine.formats import FORMATS
from bypath.engine.layout import Header, Layout
from bypath.errors import UsageError
from bypath.files import atomic_file, cache_folder, make_writable
from bypath.shape import Shape

log = logging.getLogger("bypath")

PACKING_SOURCES = ("formats.py", "layout.py", "quantise.py", "pack.py", "store.py", "../shape.py")
FOOTER = struct.Struct("<QI")
SEALED_NS = 10**18
DEFAULT_GIGABYTES = 20
ABANDONED_SECONDS = 3600


class PackedModel:
    def __init__(self, header: Header, memory: mmap.mmap) -> None:
        self.header, self.layout, self.memory = header, Layout(header), memory
        self.address = np.frombuffer(memory, np.uint8).ctypes.data
        shape = header.shape
        self.votes = np.frombuffer(memory, np.float32, shape.vocab * shape.experts, self.layout.votes).reshape(
            shape.vocab, -1 if shape.experts else 0
        )
        self._resident: set[int] = set()

    def keep_experts(self, used: set[int]) -> None:
        """Hand the pages of every other expert back to the system."""
        for expert in self._resident - used:
            span = self.layout.experts[expert]
            self.memory.madvise(mmap.MADV_DONTNEED, span.start, len(span))
        self._resident = used


def open_packed(folder: Path, weights: str) -> PackedModel:
    root = cache_folder("weights")
    path = root / f"{_identify(folder)}.{weights}"
    if packed := _open(path):
        return packed

    log.info(f"Packing the weights as {weights}. Later starts reuse them.")
    from bypath.engine.pack import Packer  # imports torch

    packer = Packer(folder, FORMATS[weights])
    if make_writable(root):
        with suppress(OSError):  # such as a full disk
            _make_room(root, packer.layout.size)
            with atomic_file(path) as draft:
                with draft.open("wb") as file:
                    packer.write(file)
                    header = json.dumps(asdict(packer.header)).encode()
                    file.seek(packer.layout.size)
                    file.write(header + FOOTER.pack(len(header), zlib.crc32(header)))
                os.utime(draft, ns=(time.time_ns(), SEALED_NS))
    if packed := _open(path):
        return packed
    log.warning(f"Cannot write to {root}, so the weights are packed in memory at every start. Set BYPATH_CACHE.")
    memory = mmap.mmap(-1, packer.layout.size)
    packer.write(memory)
    return PackedModel(packer.header, memory)


def _identify(folder: Path) -> str:
    states = [path.stat() for path in weight_files(folder)]
    shards = [(state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states]
    code = [(Path(__file__).parent / name).read_bytes() for name in PACKING_SOURCES]
    return hashlib.sha256(repr((shards, (folder / "config.json").read_bytes(), code)).encode()).hexdigest()[:32]


def _open(path: Path) -> PackedModel | None:
    try:
        with path.open("rb") as file:
            state = os.fstat(file.fileno())
            if state.st_mtime_ns != SEALED_NS or state.st_size <= FOOTER.size:
                return None
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return None
    length, checksum = FOOTER.unpack(memory[-FOOTER.size :])
    body = len(memory) - FOOTER.size - length
    if body <= 0 or zlib.crc32(text := memory[body : -FOOTER.size]) != checksum or not text:
        return None
    fields = json.loads(text)
    packed = PackedModel(Header(**fields | {"shape": Shape(**fields["shape"])}), memory)
    with suppress(OSError):  # the access time orders eviction, and many file systems do not keep it themselves
        os.utime(path, ns=(time.time_ns(), SEALED_NS))
    return packed if packed.layout.size == body else None


def _make_room(root: Path, needed: int) -> None:
    """Delete the files used longest ago until `needed` more bytes fit. An engine that has one mapped keeps it."""
    setting = os.environ.get("BYPATH_CACHE_GB") or DEFAULT_GIGABYTES
    try:
        room = float(setting) * 1e9 - needed
    except ValueError as error:
        raise UsageError(f"BYPATH_CACHE_GB must be a number, not {setting!r}.") from error
    for path, state in sorted(((path, path.stat()) for path in root.iterdir()), key=lambda entry: -entry[1].st_atime):
        is_draft = path.name.startswith(".")
        room -= 0 if is_draft else state.st_size
        if time.time() - state.st_ctime > ABANDONED_SECONDS if is_draft else room < 0:
            path.unlink(missing_ok=True)
