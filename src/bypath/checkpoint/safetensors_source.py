"""The tensors of a folder of safetensors, checked strictly against what its config.json implies."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from bypath.checkpoint import mxfp4
from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.arch.base import Slice
from bypath.checkpoint.quantised import BITS, SCALES, Encoding, Quantised
from bypath.checkpoint.snapshot import OTHER_PARTS, Shard, Snapshot
from bypath.checkpoint.tensor_source import ALL, TensorSource, bfloat16
from bypath.errors import UsageError, some_names
from bypath.tensors import EMBEDDING, HEAD, differences_name

FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
ROWS_COMPARED = 4096
WRAPPED = re.compile(r"^(model\.language_model\.|language_model\.model\.)|^language_model\.")


class Stored(NamedTuple):
    shard: Shard
    name: str  # with its wrapper's prefix
    shape: list[int]
    dtype: str


class SafetensorsSource(TensorSource):
    def __init__(self, folder: Snapshot) -> None:
        self._stored = {name: stored for shard in folder.shards for name, stored in _list_tensors(shard).items()}
        if any(stored.dtype == "BF16" for stored in self._stored.values()):
            bfloat16()
        self._architecture = folder_architecture(folder)
        spec = self._architecture.config.spec()
        # As in transformers, the weights win over the setting.
        super().__init__(replace(spec, tied=spec.tied and not self._has_a_head_of_its_own()))
        self.encodings = {name: found for name in self.tensors if (found := self._encoding(name))}
        self.ggml_types = dict.fromkeys(self._architecture.mxfp4_banks(), mxfp4.GGML_TYPE)
        locate = self._architecture.locate
        self._slices = {name: locate(name, tensor, self._stored) for name, tensor in self.tensors.items()}
        # Quantised whole experts are stored as sums, which leaves nothing shared.
        self._slices |= {name: [] for name in self.tensors if differences_name(name) in self.encodings}
        # A tied pair may be stored under either name.
        if self.spec.tied and HEAD in self._stored and self._slices[EMBEDDING][0].name not in self._stored:
            self._slices[EMBEDDING] = [Slice(HEAD, self.tensors[EMBEDDING].shape)]
        self._check(folder)

    def read_floats(self, name: str, expert: int | None, rows: slice) -> np.ndarray:
        if not self._slices[name]:
            return np.zeros(self.tensors[name].shape, np.float32)
        where = self._slices[name][expert or 0]
        if name in self.ggml_types:
            return mxfp4.to_floats(*self._read_mxfp4(where))
        values = self._read_stored(where.name, where.part, rows)
        values = values[where.pick] if where.pick else values
        return self._architecture.to_ours(name, values.T if where.transposed else values)

    def read_bytes(self, name: str, kind: str, expert: int | None = None, rows: slice = ALL) -> np.ndarray:
        return mxfp4.to_ggml(*self._read_mxfp4(self._slices[name][expert or 0]))

    def _read_mxfp4(self, where: Slice) -> list[np.ndarray]:
        return [self._read_stored(where.name + suffix, where.part, ALL)[where.pick] for suffix in mxfp4.SUFFIXES]

    def read_levels(self, name: str, expert: int | None, rows: slice) -> Quantised:
        part = () if expert is None else (expert,)
        return Quantised.from_stored(*(self._read_stored(each, part, rows) for each in (name, name + SCALES)))

    def _encoding(self, name: str) -> Encoding | None:
        if len(self.tensors[name].shape) < 2 or not {name, name + SCALES} <= self._stored.keys():
            return None
        planes, scales = self._stored[name], self._stored[name + SCALES]
        bits = planes.shape[-2] if len(planes.shape) > 3 else 0
        if planes.dtype != "U8" or bits not in BITS or (scales.dtype != "F16" and (scales.dtype, bits) != ("I8", 4)):
            raise UsageError(f"The quantised tensor {name} is damaged. Copy or download the model again.")
        return Encoding(bits, scales.dtype == "I8")

    def _read_stored(self, name: str, part: tuple[int | slice, ...], rows: slice) -> np.ndarray:
        """A copy. Only a mapped file gives a part of a tensor without reading the rest."""
        stored = self._stored[name]
        if rows != ALL:
            part = (*part, slice(*rows.indices(stored.shape[len(part)])))
        with stored.shard.reading() as path, safe_open(path, "np", backend="mmap" if part else "pread") as shard:
            return shard.get_slice(stored.name)[part] if part else shard.get_tensor(stored.name)

    def _has_a_head_of_its_own(self) -> bool:
        names = [self._architecture.stored_name(name) for name in (EMBEDDING, HEAD)]
        if not all(name in self._stored and self._stored[name].dtype in FLOAT_TYPES for name in names):
            return False
        if (shape := self._stored[names[0]].shape) != self._stored[names[1]].shape or not shape:
            return True
        parts = (slice(start, start + ROWS_COMPARED) for start in range(0, shape[0], ROWS_COMPARED))
        pairs = ([self._read_stored(name, (), rows).astype(np.float32) for name in names] for rows in parts)
        return not all(np.array_equal(embedding, head) for embedding, head in pairs)

    def _check(self, folder: Snapshot) -> None:
        plain = (slices for name, slices in self._slices.items() if name not in self.ggml_types)
        wanted = {each.name: each.shape for slices in plain for each in slices}
        floats, packed = wanted.keys() - self.encodings.keys(), dict[str, list[int]]()
        for first in (self._slices[name][0] for name in self.ggml_types):
            packed |= mxfp4.stored_shapes(first.name, first.shape)
        wanted |= packed
        for name, encoding in self.encodings.items():
            wanted |= encoding.stored_shapes(name, self.tensors[name].shape)
        if missing := wanted.keys() - self._stored.keys():
            raise UsageError(f"{folder} lacks the tensors {some_names(missing)}. Copy or download the model again.")
        for name, shape in wanted.items():
            *_, found, dtype = self._stored[name]
            if found != shape:
                raise UsageError(
                    f"The tensor {name} in {folder} has the shape {found}, but config.json implies {shape}."
                )
            if name in floats and dtype not in FLOAT_TYPES:
                raise UsageError(f"The tensor {name} is {dtype}. Bypath reads only floating-point checkpoints.")
            if name in packed and dtype != "U8":
                raise UsageError(f"The tensor {name} is {dtype}, where MXFP4 has bytes.")
        unknown = {name for name in self._stored.keys() - wanted.keys() if not self._architecture.is_unused(name)}
        if unknown := unknown - {HEAD}:  # a tied head may be stored too
            raise UsageError(f"{folder} has tensors that its config.json does not account for: {some_names(unknown)}.")


def _list_tensors(shard: Shard) -> dict[str, Stored]:
    """Those of the text model, by the names that it has without a wrapper."""
    try:
        with shard.reading() as path, safe_open(path, "np") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.offset_keys() if not OTHER_PARTS.match(name)}
            found = (Stored(shard, name, each.get_shape(), each.get_dtype()) for name, each in slices.items())
            return {WRAPPED.sub(lambda prefix: "model." if prefix[1] else "", each.name): each for each in found}
    except SafetensorError as error:
        raise UsageError(f"{shard.path} is truncated or damaged ({error}). Copy or download it again.") from error
