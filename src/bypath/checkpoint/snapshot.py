"""A model's folder as it was at one moment, for as long as a command or an engine lasts.

Its small files are read at once, and its weights are held open. So a model that is saved again meanwhile, as a running
`train` does, changes nothing, and weights that are overwritten in place are an error.
"""

import copy
import io
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from bypath.errors import UsageError
from bypath.files import file_identity, read_json

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *TEMPLATE_FILES.values(),
]
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = ["config.json", "generation_config.json", INDEX, *TOKENIZER_FILES]
# The tensors of a wrapper's other senses, and of the heads that draft further tokens.
OTHER_PARTS = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+|embed_(vision|audio)|multi_modal_projector|mtp)\.")
ATTEMPTS = 3
MOST_READ_BYTES = 2**30  # one read moves under 2 GiB


class SmallFile(NamedTuple):
    """It answers as its `Path` did when the snapshot was taken."""

    path: Path
    content: bytes | None

    def is_file(self) -> bool:
        return self.content is not None

    def read_bytes(self) -> bytes:
        if self.content is None:
            raise FileNotFoundError(f"There is no file {self.path}")
        return self.content

    def read_text(self, encoding: str) -> str:
        return io.TextIOWrapper(io.BytesIO(self.read_bytes()), encoding).read()

    def __str__(self) -> str:
        return str(self.path)


class Shard:
    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.state = os.fstat(self.descriptor)

    @contextmanager
    def reading(self) -> Iterator[str]:
        """Yield a name that leads to the open file. Whatever is to be kept must be copied within the block."""
        self._check_unchanged()
        try:
            yield f"/dev/fd/{self.descriptor}" if os.name == "posix" else str(self.path)
        finally:
            self._check_unchanged()

    def read_into(self, target: memoryview, offset: int) -> None:
        """On macOS, all who open /dev/fd/N share one position, even across a fork. So this uses none where it can."""
        with self.reading() as name:
            if os.name != "posix":
                with open(name, "rb") as file:  # noqa: PTH123
                    file.seek(offset)
                    file.readinto(target)
                return
            left = target.cast("B") if target.nbytes else memoryview(b"")
            while left and (count := os.preadv(self.descriptor, [left[:MOST_READ_BYTES]], offset)):
                left, offset = left[count:], offset + count

    def has_changed(self) -> bool:
        now = os.fstat(self.descriptor)
        return (now.st_size, now.st_mtime_ns) != (self.state.st_size, self.state.st_mtime_ns)

    def _check_unchanged(self) -> None:
        if self.has_changed():
            raise UsageError(f"{self.path} changed while it was being read. Try again once it is whole.")


class Snapshot:
    is_gguf = False
    adapter: Path | None = None  # the adapter, or the folder of experts, that was asked for and has this as its base
    is_named = False  # the user named this base, and not that adapter's own record

    def __init__(self, path: Path) -> None:
        self.path = path
        for _ in range(ATTEMPTS):
            before = _identities(path)
            with suppress(FileNotFoundError):
                self._take()
                if _identities(path) == before:
                    return
        raise UsageError(f"{path} keeps changing. Try again once it has been saved.")

    def __truediv__(self, name: str) -> SmallFile:
        return self._files[name]

    def __str__(self) -> str:
        return str(self.path)

    def under(self, adapter: Path, own: Path | None = None, is_named: bool = False) -> Self:
        """As the base of an adapter, or of experts of which `own` is one. Training may have added chat files."""
        other = self.with_files_of(own or adapter, TEMPLATE_FILES["default"], "generation_config.json")
        other.adapter, other.is_named = adapter, is_named
        return other

    def with_files_of(self, folder: Path, *names: str) -> Self:
        other, paths = copy.copy(self), (folder / name for name in names)
        other._files = self._files | {path.name: SmallFile(path, path.read_bytes()) for path in paths if path.is_file()}
        return other

    def forget(self, *names: str) -> None:
        self._files |= {name: self._files[name]._replace(content=None) for name in names}

    @property
    def shards(self) -> list[Shard]:
        self.check_is_model()
        return self._shards

    @property
    def has_weights(self) -> bool:
        return bool(self._shards)

    def check_is_model(self) -> None:
        """Only now is a folder refused for its weights, since it may have been given for its tokenizer alone."""
        if self._refusal:
            raise UsageError(self._refusal)

    def indexed_files(self) -> list[str]:
        """Those that hold a part of the text model."""
        names = read_json(self / INDEX).get("weight_map")
        if not isinstance(names, dict):
            raise UsageError(f"{self / INDEX} has no weight_map.")
        return sorted({Path(str(file)).name for tensor, file in names.items() if not OTHER_PARTS.match(tensor)})

    def _take(self) -> None:
        paths = {name: self.path / name for name in SMALL_FILES}
        self._files = {name: SmallFile(at, at.read_bytes() if at.is_file() else None) for name, at in paths.items()}
        try:
            self._shards, self._refusal = [*map(Shard, self._weight_files())], ""
        except UsageError as error:
            self._shards, self._refusal = [], str(error)

    def _weight_files(self) -> list[Path]:
        folder = self.path
        if not (self / "config.json").is_file():
            hint = "".join(f" To run {path.name}, name that file." for path in sorted(folder.glob("*.gguf"))[:1])
            raise UsageError(f"{folder} is not a model: it has no config.json.{hint}")
        if (folder / SINGLE_FILE).is_file():
            return [folder / SINGLE_FILE]
        if not (self / INDEX).is_file():
            raise UsageError(
                f"{folder} has no {SINGLE_FILE}. Other formats can run code, so Bypath does not open them."
            )
        shards = [folder / name for name in self.indexed_files()]
        if missing := [shard.name for shard in shards if not shard.is_file()]:
            raise UsageError(f"{folder} lacks {', '.join(missing)}. Copy or download the model again.")
        return shards


Folder = Path | Snapshot  # what reads only small files takes either


def _identities(folder: Path) -> dict[Path, object]:
    found: dict[Path, object] = {}
    for path in (*(folder / name for name in SMALL_FILES), *folder.glob("*.safetensors")):
        with suppress(OSError):
            found[path] = file_identity(path.stat())
    return found
