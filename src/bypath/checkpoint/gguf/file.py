"""The metadata and the list of tensors of a GGUF file, or of the parts of a split one.

The gguf package's reader makes several arrays for each string, which for a vocabulary takes seconds and gigabytes. It
also needs the whole file. This one reads the header once, from the start, so a download serves as well.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from bypath.checkpoint.arch.base import MOST_LAYERS
from bypath.errors import UsageError, check_integer

REQUIRED: Any = object()
MAGIC, VERSIONS, MOST_HEADER_BYTES, MOST_AXES = b"GGUF", (2, 3), 2**28, 4
NUMBERS = {kind: np.dtype(number) for kind, number in gguf.GGUFReader.gguf_scalar_to_np.items()}


class Part(NamedTuple):
    name: str
    size: int
    read: Callable[[int], bytes]  # its next bytes


class StoredTensor(NamedTuple):
    part: int
    offset: int
    type: Type
    shape: list[int]  # in torch's order, which is the reverse of the file's

    @property
    def row_bytes(self) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block * block_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class GgufFile:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.path, headers = parts[0].name, [_Header(part, number) for number, part in enumerate(parts)]
        self.metadata = headers[0].metadata
        self.tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
        if (count := self.get("split.count", int, 1)) > len(parts):
            raise UsageError(f"{self.path} is one of {count} parts. Name them as in model-00001-of-{count:05}.gguf.")
        self.architecture = self.get("general.architecture", str)
        self.rope_factors: np.ndarray | None = None  # the one setting that is a tensor, if it has been read

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        if key not in self.metadata:
            if default is REQUIRED:
                raise UsageError(f"{self.path} lacks {key}, so it is not a model that Bypath can read.")
            return default
        try:
            value = _plain(self.metadata[key])
        except UnicodeError as error:
            raise UsageError(f"{key} in {self.path} is not UTF-8 text.") from error
        if not isinstance(value, int | float if kind is float else kind):
            raise UsageError(f"{key} in {self.path} is {str(value)[:40]}, where Bypath needs one {kind.__name__}.")
        return value

    def setting(self, key: str, kind: type = int, default: Any = REQUIRED) -> Any:
        """One of the architecture's own."""
        return self.get(f"{self.architecture}.{key}", kind, default)

    @property
    def layer_count(self) -> int:
        """Without the blocks at the end that only draft further tokens."""
        count = self.setting("block_count") - self.setting("nextn_predict_layers", int, 0)
        check_integer(f"The number of layers in {self.path}", count, most=MOST_LAYERS)
        return int(count)

    def per_layer(self, key: str, default: Any = REQUIRED) -> list[Any]:
        """A setting that is one whole number or flag, or a list with one for each layer."""
        value, count = self.setting(key, object, default), self.layer_count
        values = value[:count] if isinstance(value, list) else [value] * count
        if len(values) < count or not all(each is default or isinstance(each, int) for each in values):
            raise UsageError(f"{key} in {self.path} is {str(value)[:40]}, where Bypath needs a number for each layer.")
        return values

    def shape(self, name: str) -> list[int]:
        if name not in self.tensors:
            raise UsageError(f"{self.path} lacks the tensor {name}. Copy or download it again.")
        return self.tensors[name].shape


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_plain, value)]
    return value.decode() if isinstance(value, bytes) else value.tolist()


class _Header:
    def __init__(self, part: Part, number: int) -> None:
        self._part, self._position = part, 0
        if self._take(4) != MAGIC:
            raise UsageError(f"{part.name} is not a GGUF file. Download it again.")
        if (version := self._number("I")) not in VERSIONS:
            kind = f"version {version}" if version & 0xFFFF else "the other byte order"
            raise UsageError(f"{part.name} is a GGUF file of {kind}, which Bypath cannot read. Download a newer one.")
        try:
            tensor_count, key_count = self._count(24), self._count(13)
            self.metadata = {self._string().decode(): self._value(self._number("I")) for _ in range(key_count)}
            tensors = {self._string().decode(): self._tensor(number) for _ in range(tensor_count)}
            alignment = int(self.metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT))
            start = self._position + -self._position % alignment
        except UsageError:
            raise
        except (KeyError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise self._damaged() from error
        self.tensors = {name: each._replace(offset=start + each.offset) for name, each in tensors.items()}
        if any(each.offset + each.nbytes > part.size for each in self.tensors.values()):
            raise self._damaged()

    def _tensor(self, part: int) -> StoredTensor:
        if not 0 < (axes := self._number("I")) <= MOST_AXES:
            raise self._damaged()
        shape, kind = [self._number("Q") for _ in range(axes)][::-1], self._number("I")
        if kind not in gguf.GGML_QUANT_SIZES:  # such as a fork's own
            raise UsageError(f"{self._part.name} has tensors of type number {kind}, which Bypath cannot read.")
        if shape[-1] % gguf.GGML_QUANT_SIZES[Type(kind)][0]:
            raise self._damaged()
        return StoredTensor(part, self._number("Q"), Type(kind), shape)

    def _value(self, kind: Any) -> Any:
        """Text stays bytes and numbers stay NumPy's, until they are asked for."""
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return np.frombuffer(self._take(NUMBERS[kind].itemsize), NUMBERS[kind])[0]
        if (item := self._number("I")) in NUMBERS:
            return np.frombuffer(self._take(self._number("Q") * NUMBERS[item].itemsize), NUMBERS[item])
        return [self._value(item) for _ in range(self._count(8))]

    def _string(self) -> bytes:
        return self._take(int.from_bytes(self._take(8), "little"))

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize(code)))[0]

    def _count(self, least_bytes: int) -> int:
        """Of items that follow. A damaged one is refused at once."""
        if (count := self._number("Q")) * least_bytes > min(self._part.size, MOST_HEADER_BYTES):
            raise self._damaged()
        return count

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > min(self._part.size, MOST_HEADER_BYTES) or len(found := self._part.read(size)) < size:
            raise self._damaged()
        return found

    def _damaged(self) -> UsageError:
        return UsageError(f"{self._part.name} is cut short or damaged. Copy or download it again.")
