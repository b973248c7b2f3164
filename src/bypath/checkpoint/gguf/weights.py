"""The tensors of a GGUF file, read in place."""

import math
from typing import NamedTuple

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.quantised import Encoding, Quantised
from bypath.checkpoint.snapshot import GGUF_INDEX, Snapshot
from bypath.checkpoint.tensor_source import TensorSource
from bypath.files import read_json
from bypath.rope import pairs_to_halves
from bypath.spec import QUANTISED_BLOCK

FLOAT_TYPES = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: ml_dtypes.bfloat16}
# These have one scale for each 32 levels, as ours do, so they lose nothing. Any other type is rounded to 8 bits.
KEPT_BITS = {Type.Q4_0: 4, Type.Q5_0: 5, Type.Q8_0: 8}
WEIGHTS_AT_ONCE = 2**20


class Place(NamedTuple):
    """An entry of the index that importer.py writes."""

    part: int  # of a split file
    offset: int
    type: str  # its name in GGML
    gain: float  # which the stored values are multiplied by
    paired_head_dim: int  # if its rows rotate as neighbours; else 0


class GgufSource(TensorSource):
    def __init__(self, folder: Snapshot) -> None:
        super().__init__(folder_architecture(folder).config.spec())
        self._parts = folder.gguf
        self._places = {name: Place(*entry) for name, entry in read_json(folder / GGUF_INDEX).items()}
        kinds = {name: Type[self._places[name].type] for name, tensor in self.tensors.items() if tensor.role}
        self.encodings = {name: Encoding(KEPT_BITS.get(kind, 8)) for name, kind in kinds.items() if is_quantised(kind)}

    def read_floats(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        """A 16-bit tensor stays so, unless it is scaled."""
        place, stored = self._places[name], self._read_rows(name, expert, rows)
        kind, tensor = Type[place.type], self.tensors[name]
        values = stored.view(FLOAT_TYPES[kind]) if kind in FLOAT_TYPES else gguf.dequantize(stored, kind)
        values = values.reshape(-1, *tensor.shape[1 + tensor.is_bank :])
        values = pairs_to_halves(values, place.paired_head_dim) if place.paired_head_dim else values
        return values if place.gain == 1 else values.astype(np.float32) * place.gain

    def read_levels(self, name: str, expert: int | None, rows: slice) -> Quantised:
        place, stored = self._places[name], self._read_rows(name, expert, rows)
        stored = pairs_to_halves(stored, place.paired_head_dim) if place.paired_head_dim else stored
        step = max(1, WEIGHTS_AT_ONCE // stored.shape[1])
        return Quantised.joined([_quantised(stored[at : at + step], place) for at in range(0, len(stored), step)])

    def _read_rows(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        """[rows, the bytes of one]. A vector is one row."""
        place, tensor = self._places[name], self.tensors[name]
        block, block_bytes = gguf.GGML_QUANT_SIZES[Type[place.type]]
        count, row_bytes = math.prod(tensor.shape[tensor.is_bank : -1]), tensor.shape[-1] // block * block_bytes
        start, stop, _ = rows.indices(count)
        stored = np.empty((stop - start, row_bytes), np.uint8)
        self._parts[place.part].read_into(stored.data, place.offset + ((expert or 0) * count + start) * row_bytes)
        return stored


def is_quantised(kind: Type) -> bool:
    return kind not in FLOAT_TYPES


@np.errstate(all="ignore")  # the caller refuses scales that are not finite
def _quantised(rows: np.ndarray, place: Place) -> Quantised:
    if (kind := Type[place.type]) in KEPT_BITS:
        # A block starts with its scale. With that set to 1, the library's weights are the levels themselves.
        blocks = rows.reshape(len(rows), -1, gguf.GGML_QUANT_SIZES[kind][1])
        scales = blocks[..., :2].copy().view(np.float16)[..., 0].astype(np.float32) * place.gain
        blocks[..., :2] = np.ones(1, np.float16).view(np.uint8)
        levels = gguf.dequantize(blocks, kind).astype(np.int8)
        return Quantised(levels, scales.astype(np.float16), Encoding(KEPT_BITS[kind]))
    weights = gguf.dequantize(rows, kind).reshape(len(rows), -1, QUANTISED_BLOCK) * place.gain
    scales = (abs(weights).max(-1) / 127).astype(np.float16)
    levels = np.rint(np.nan_to_num(weights / scales[..., None], nan=0, posinf=0, neginf=0)).clip(-127, 127)
    return Quantised(levels.astype(np.int8), scales, Encoding(8))
