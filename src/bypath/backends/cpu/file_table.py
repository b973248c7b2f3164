"""An embedding that stays in a GGUF file, from which each step reads its tokens' rows."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from bypath.backends.cpu.ggml.types import GGML_FORMATS
from bypath.backends.cpu.kernels.compiled import callable_routine
from bypath.backends.cpu.kernels.weights import WeightFormat
from bypath.backends.cpu.sizes import LANES

if TYPE_CHECKING:
    from bypath.checkpoint.gguf.weights import GgufSource


class FileTable:
    """NumPy takes half a millisecond to dequantise a row. So the kernels do it, if they are compiled for its type."""

    def __init__(self, source: "GgufSource", name: str, compiled: Collection[WeightFormat]) -> None:
        self._source, self._name, self._columns = source, name, source.tensors[name].shape[1]
        weights = GGML_FORMATS.get(source.ggml_types.get(name, ""))
        self._is_native = weights in compiled
        if weights and self._is_native:
            self._lay_out, self._read_row = (callable_routine(weights, each) for each in ("lay_out", "read_row"))
            self._stored = np.zeros((LANES, self._columns // weights.span * weights.size), np.uint8)
            self._tile = np.empty(weights.tile_bytes(self._columns), np.uint8)
            self._addresses = self._tile.ctypes.data, self._stored.ctypes.data

    def rows(self, ids: list[int]) -> np.ndarray:
        """[tokens, columns] float32"""
        if not self._is_native:
            return self._source.read_some(self._name, ids)
        found, (tile, stored) = np.empty((len(ids), self._columns), np.float32), self._addresses
        for start in range(0, len(ids), LANES):
            some = ids[start : start + LANES]
            for lane, token in enumerate(some):
                self._source.read_row_into(self._stored[lane].data, self._name, token)
            self._lay_out(tile, stored, 1, self._columns)
            for lane in range(len(some)):
                self._read_row(tile, self._columns, lane, found[start + lane].ctypes.data)
        return found
