"""A model in the engine's layout, and where its experts are read from: a packed file, or the user's own GGUF file."""

import fcntl
import mmap
import os
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from bypath.backends.cpu.file_table import FileTable
from bypath.backends.cpu.layer_inputs import LayerInputs
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.placement import Bank, Floats, Matrix
from bypath.backends.cpu.sizes import DISK_BLOCK
from bypath.checkpoint.snapshot import Shard
from bypath.tensors import EMBEDDING, LAYER_EMBEDDING

if TYPE_CHECKING:
    from bypath.checkpoint.gguf.weights import GgufSource


class Read(NamedTuple):
    """One run of bytes of each expert in a bank."""

    file: Shard
    offset: int
    size: int
    stride: int  # from one expert's to the next's
    matrix: Matrix | None = None  # if these are its rows in a GGUF file; otherwise they are the whole expert, packed


class PackedModel:
    advice = "Start again, and the weights will be packed afresh."

    def __init__(self, layout: Layout, memory: mmap.mmap, *files: Shard) -> None:
        """With `files`, `memory` holds all but the experts and per-layer embeddings. Without, it holds everything."""
        self.spec, self.layout, self.files = layout.spec, layout, files
        self._bytes = np.frombuffer(memory, np.uint8)
        self.address = self._bytes.ctypes.data
        self._direct: dict[Shard, int] = {}

    def floats(self, place: Floats) -> np.ndarray:
        return self._bytes[place.offset : place.offset + 4 * place.length].view(np.float32)

    def touch(self) -> None:
        """Make a mapped file resident now, so that it shows in the memory that the process holds."""
        self._bytes[:: mmap.PAGESIZE].max()

    def expert_reads(self, bank: Bank) -> list[Read]:
        return [Read(file, self.layout.expert_offset(bank.first), bank.size, bank.size) for file in self.files]

    def layer_embeddings(self, ids: list[int]) -> np.ndarray:
        """[tokens, layers, size]"""
        table = cast(LayerInputs, self.layout.layer_inputs)
        rows = np.empty((len(ids), table.row_bytes), np.uint8)
        for row, offset in zip(rows, (self.layout.table_offset + token * table.row_bytes for token in ids)):
            if self.files:
                self.files[0].read_into(row.data, offset)
            else:
                row[:] = self._bytes[offset : offset + len(row)]
        return table.decode(rows)

    def check_unchanged(self) -> None:
        for file in self.files:
            if file.has_changed():
                raise OSError(f"{file.path} was cut short or changed while the engine was using it. {self.advice}")

    def descriptor(self, file: Shard) -> int:
        """To read experts by."""
        return self._direct.get(file, file.descriptor)

    def bypass_page_cache(self) -> None:
        """Have the disk write straight into our memory. A file system that cannot do so goes on as before."""
        for file in self.files:
            with suppress(OSError):
                self._direct[file] = descriptor = open_direct(f"/dev/fd/{file.descriptor}")
                weakref.finalize(self, os.close, descriptor)


class GgufModel(PackedModel):
    """All but the experts and the embeddings were laid out in memory at the start. Those are read when needed."""

    advice = "Start again once it is whole."

    def __init__(self, layout: Layout, memory: mmap.mmap, source: "GgufSource") -> None:
        super().__init__(layout, memory, *source.parts)
        self._source = source
        names = source.tensors.keys() & {EMBEDDING, LAYER_EMBEDDING}
        self._tables = {name: FileTable(source, name, layout.formats) for name in names}

    def expert_reads(self, bank: Bank) -> list[Read]:
        return [Read(*self._source.locate(matrix.name), matrix) for matrix in bank.matrices]

    def embeddings(self, ids: list[int]) -> np.ndarray:
        return self._tables[EMBEDDING].rows(ids) * np.float32(self.spec.embedding_scale)

    def layer_embeddings(self, ids: list[int]) -> np.ndarray:
        return self._tables[LAYER_EMBEDDING].rows(ids).reshape(len(ids), len(self.spec.layers), -1)


def open_direct(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    try:
        if hasattr(fcntl, "F_NOCACHE"):  # macOS
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        os.preadv(descriptor, [mmap.mmap(-1, DISK_BLOCK)], 0)  # some file systems accept the flag, and refuse the reads
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
