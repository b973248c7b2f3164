"""From a folder or a hub id to the files of a model. Only data is ever fetched or opened: no code, no pickles."""

import fnmatch
import glob
import os
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, cast

from bypath.checkpoint import gguf
from bypath.checkpoint.adapters.folder import CONFIG, AdapterFolder, first_adapter
from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.gguf import is_gguf
from bypath.checkpoint.hub import HubName, download, hub_failures, list_files
from bypath.checkpoint.snapshot import INDEX, SINGLE_FILE, TOKENIZER_FILES, Folder, Snapshot
from bypath.checkpoint.tensor_source import TensorSource
from bypath.checkpoint.tokenizer import configured_stops, eos_id, template_texts
from bypath.errors import UsageError, log
from bypath.files import read_json

Source = str | os.PathLike[str]
WEIGHT_FILES = "model*.safetensors"
HUB_FILES = ["config.json", "generation_config.json", WEIGHT_FILES, "model*.index.json", *TOKENIZER_FILES]


class Found(NamedTuple):
    """A model that may have yet to be downloaded."""

    folder: Snapshot  # its settings and its tokenizer, and its weights if they are here
    download_bytes: int = 0
    fetch: Callable[[], Snapshot] | None = None

    def whole(self) -> Snapshot:
        return self.fetch() if self.fetch else self.folder


def open_source(source: Source | Snapshot, revision: str | None = None, patterns: list[str] = HUB_FILES) -> Snapshot:
    return find_source(source, revision, patterns).whole()


def find_source(
    source: Source | Snapshot | Found, revision: str | None = None, patterns: list[str] = HUB_FILES
) -> Found:
    """It downloads no weights, and refuses a model on the hub that could not run."""
    if isinstance(source, Snapshot | Found):
        return source if isinstance(source, Found) else Found(source)
    path, name = Path(source).expanduser(), HubName.parse(source, revision)
    if is_gguf(path):
        return Found(_open_gguf(path))
    if path.is_dir():
        first = None if (path / "config.json").is_file() else first_adapter(path)
        return _find_base(path, AdapterFolder(first), patterns) if first else Found(Snapshot(path))
    if path.exists():
        raise UsageError(f"{source} is a file, and not a GGUF one. Give the folder that holds the model.")
    # Repositories are often called something.GGUF too, but in capitals.
    if path.suffix == ".gguf" and not (name and name.file and not Path(path.parts[0]).is_dir()):
        raise UsageError(f"There is no file {path}.")
    if not name:
        raise UsageError(f"There is no folder {source}. Give a model's folder, or a hub id such as owner/name.")
    with hub_failures(source, name.revision):
        return _find_gguf(source, name) if name.tag or name.file else _find_on_hub(source, name, patterns)


def _find_base(path: Path, adapter: AdapterFolder, patterns: list[str]) -> Found:
    """Whoever opens the adapter checks that the base is still the same."""
    name, revision = (adapter.settings.get(key) for key in ("base_model_name_or_path", "revision"))
    remedy = f"Name a copy of the base as base_model_name_or_path in its {CONFIG}, or as the model, beside --adapter."
    if not name or not isinstance(name, str) or not isinstance(revision, str | None):
        raise UsageError(f"{path} is an adapter that names no base. {remedy}")
    if not Path(name, "config.json").is_file() and first_adapter(Path(name)):
        raise UsageError(f"The base of {path} is itself an adapter. {remedy}")
    try:
        base = find_source(name, revision, patterns)
    except UsageError as error:
        raise UsageError(f"{path} is an adapter, and its base cannot be opened. {error} {remedy}") from error
    fetch = base.fetch and (lambda: base.whole().under(path, adapter.path))
    return Found(base.folder.under(path, adapter.path), base.download_bytes, fetch)


def _find_on_hub(source: Source, name: HubName, patterns: list[str]) -> Found:
    try:
        folder = Snapshot(download(name.repo, name.revision, [each for each in patterns if each != WEIGHT_FILES]))
        if folder.has_weights or WEIGHT_FILES not in patterns:
            return Found(folder)
        sizes = list_files(name)
    except Exception as error:  # the hub's HTTP client has errors of its own
        with suppress(UsageError):
            if cached := import_module(f"{gguf.__name__}.remote").cached_files(name):
                return _find_gguf(source, name, dict.fromkeys(cached, 0))
        # Offline, the hub refuses a copy that lacks any one file. Whoever reads the folder names what it really needs.
        if not (partial := getattr(error, "snapshot_path", None)):
            raise
        log.warning(f"The hub cannot be reached, so this uses those files of {source} that are already here.")
        return Found(Snapshot(Path(partial)))
    if not (weights := fnmatch.filter(sizes, WEIGHT_FILES)):
        return _find_gguf(source, name, sizes) if fnmatch.filter(sizes, "*.gguf") else Found(folder)
    if (folder / "config.json").is_file():
        folder_architecture(folder)
    if SINGLE_FILE not in weights and (folder / INDEX).is_file():
        weights = sorted({*weights} & {*folder.indexed_files()})
        patterns = [*(each for each in patterns if each != WEIGHT_FILES), *map(glob.escape, weights)]

    def fetch() -> Snapshot:
        with hub_failures(source, name.revision):
            return Snapshot(download(name.repo, name.revision, patterns))

    return Found(folder, sum(sizes[each] for each in weights if not (folder.path / each).exists()), fetch)


def _find_gguf(source: Source, name: HubName, sizes: dict[str, int] | None = None) -> Found:
    remote = import_module(f"{gguf.__name__}.remote").RemoteGguf(name, sizes)

    def fetch() -> Snapshot:
        with hub_failures(source, name.revision):
            return _open_gguf(remote.fetch())

    return Found(remote.header(), remote.download_bytes, fetch) if remote.download_bytes else Found(fetch())


def _open_gguf(path: Path) -> Snapshot:
    return import_module(f"{gguf.__name__}.importer").open_gguf(path)


def model_name(source: str) -> str:
    """A hub id, or a folder's or a file's own name with no path."""
    folder = Path(source).expanduser()
    return folder.resolve().name if folder.is_dir() else folder.stem if folder.is_file() else source


def generation_settings(folder: Folder) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.is_file() else {}


def stop_ids(folder: Folder) -> list[int]:
    """The ids that end a response. A chat model also stops at its tokenizer's end token, as in llama.cpp and vLLM."""
    ids = configured_stops(folder)
    end = eos_id(folder) if template_texts(folder) else None
    return ids if end is None or end in ids else [*ids, end]


def suppressed_ids(folder: Folder, vocab: int) -> list[int]:
    """Those that a model is never to write, such as the marks of an image."""
    ids = generation_settings(folder).get("suppress_tokens") or []
    if not isinstance(ids, list) or not all(type(each) is int for each in ids):
        raise UsageError(f"suppress_tokens in {folder} must be a list of ids, not {str(ids)[:40]}.")
    return [each for each in ids if 0 <= each < vocab]


def start_id(folder: Folder, bos: int | None) -> int:
    """What stands before a text."""
    return min(configured_stops(folder), default=0) if bos is None else bos


def open_tensors(folder: Snapshot) -> TensorSource:
    """The readers are imported only now, since a model that is packed already needs neither."""
    if folder.is_gguf:
        from bypath.checkpoint.gguf.weights import GgufSource

        return GgufSource(cast(Any, folder))
    from bypath.checkpoint.safetensors_source import SafetensorsSource

    return SafetensorsSource(folder)
