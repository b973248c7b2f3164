"""The metadata and the tensors of a GGUF file, or of the parts of a split one."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bypath.errors import UsageError

REQUIRED: Any = object()


class GgufFile:
    def __init__(self, parts: dict[Path, str]) -> None:
        """`parts` gives, for each file, the name to open it by."""
        self.path, readers = next(iter(parts)), [_read(*part) for part in parts.items()]
        self.part_of = {tensor.name: part for part, reader in enumerate(readers) for tensor in reader.tensors}
        self._fields = readers[0].fields
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        if (count := self.get("split.count", int, 1)) > len(parts):
            raise UsageError(f"{self.path} is one of {count} parts. Name them as in model-00001-of-{count:05}.gguf.")
        self.architecture = self.get("general.architecture", str)

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        if key not in self._fields:
            if default is REQUIRED:
                raise UsageError(f"{self.path} lacks {key}, so it is not a model that Bypath can read.")
            return default
        try:
            value = self._fields[key].contents()
        except UnicodeError as error:
            raise UsageError(f"{key} in {self.path} is not UTF-8 text.") from error
        if not isinstance(value, int | float if kind is float else kind):
            raise UsageError(f"{key} in {self.path} is {str(value)[:40]}, where Bypath needs one {kind.__name__}.")
        return value

    def setting(self, key: str, kind: type = int, default: Any = REQUIRED) -> Any:
        """One of the architecture's own."""
        return self.get(f"{self.architecture}.{key}", kind, default)

    def shape(self, name: str) -> list[int]:
        """In torch's order, which is the reverse of the file's."""
        if name not in self.tensors:
            raise UsageError(f"{self.path} lacks the tensor {name}. Copy or download it again.")
        return [int(size) for size in reversed(self.tensors[name].shape)]


class _BoundedReader(gguf.GGUFReader):
    """The library reads past the end without a word, so a damaged count would keep it busy for ever."""

    def _get(self, offset: int, dtype: Any, count: int = 1, *args: Any, **kwargs: Any) -> Any:
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, *args, **kwargs)


def _read(path: Path, name: str) -> gguf.GGUFReader:
    try:
        reader = _BoundedReader(name)
    except EOFError as error:
        raise UsageError(f"{path} is cut short or damaged. Copy or download it again.") from error
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        raise UsageError(f"{path} is not a GGUF file that the gguf package can read: {error}.") from error
    if reader.byte_order == "S":
        raise UsageError(f"{path} is for a machine of the other byte order. Download the usual file.")
    return reader
