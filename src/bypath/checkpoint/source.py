"""From a folder or a hub id to the files of a model. Only data is ever fetched or opened: no code, no pickles."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from bypath.checkpoint.gguf import is_gguf, open_gguf
from bypath.checkpoint.snapshot import TOKENIZER_FILES, Folder, Snapshot
from bypath.checkpoint.tensor_source import TensorSource
from bypath.checkpoint.tokenizer import eos_id, template_texts
from bypath.errors import UsageError
from bypath.files import read_json

log = logging.getLogger("bypath")

Source = str | os.PathLike[str]
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
HUB_FILES = ["config.json", "generation_config.json", "model*.safetensors", "model*.index.json", *TOKENIZER_FILES]


def open_source(source: Source | Snapshot, revision: str | None = None, patterns: list[str] = HUB_FILES) -> Snapshot:
    if isinstance(source, Snapshot):
        return source
    path = Path(source).expanduser()
    return open_gguf(path) if is_gguf(path) else Snapshot(find_folder(source, revision, patterns))


def find_folder(source: Source, revision: str | None = None, patterns: list[str] = HUB_FILES) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise UsageError(f"{source} is a file. Give the folder that holds the model, or a .gguf file.")
    if not isinstance(source, str) or not HUB_ID.fullmatch(source):
        raise UsageError(f"There is no folder {source}. Give a model's folder, or a hub id such as owner/name.")
    try:
        return download(source, revision, patterns)
    except Exception as error:  # the hub's HTTP client has errors of its own
        # Offline, the hub refuses a copy that lacks any one file. Whoever reads the folder names what it really needs.
        if not (partial := getattr(error, "snapshot_path", None)):
            raise UsageError(f"There is no folder {source}, and {_hub_reason(error, revision)}") from error
        log.warning(f"The hub cannot be reached, so this uses those files of {source} that are already here.")
        return Path(partial)


def download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # a third of a second, which a local model need not pay
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows nothing if the files are already here, or if there is no terminal."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1, "disable": None})

    return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns, tqdm_class=LateBar))


def _hub_reason(error: BaseException, revision: str | None) -> str:
    from huggingface_hub import errors

    # The hub reports most failures as a file missing from its cache, with the real one as the cause.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "that model on the hub is gated. Accept its terms on its page, then log in with: hf auth login"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the hub has no such model. Check the spelling, or log in if it is private: hf auth login"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"that model on the hub has no revision {revision or 'main'}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, so it cannot be downloaded. Unset that, or check the name."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        remedy = "Check your token with: hf auth whoami" if status in (401, 403) else "Try again later."
        return f"the hub answered with HTTP status {status}. {remedy}"
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if isinstance(error, OSError | ValueError):
        return f"its download failed: {reason}."
    return f"the hub cannot be reached ({reason}). Check your connection."


def model_name(source: str) -> str:
    """A hub id, or a folder's or a file's own name with no path."""
    folder = Path(source).expanduser()
    return folder.resolve().name if folder.is_dir() else folder.stem if folder.is_file() else source


def generation_settings(folder: Folder) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.is_file() else {}


def stop_ids(folder: Folder) -> list[int]:
    """The ids that end a response. A chat model also stops at its tokenizer's end token, as in llama.cpp and vLLM."""
    ids = _configured_stops(folder)
    end = eos_id(folder) if template_texts(folder) else None
    return ids if end is None or end in ids else [*ids, end]


def start_id(folder: Folder, bos: int | None) -> int:
    """What stands before a text."""
    return min(_configured_stops(folder), default=0) if bos is None else bos


def _configured_stops(folder: Folder) -> list[int]:
    """Those of generation_config.json if it has any, else those of config.json."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.is_file() and (stored := read_json(path).get("eos_token_id")) is not None:
            ids = stored if isinstance(stored, list) else [stored]
            if not all(type(each) is int for each in ids):
                raise UsageError(f"eos_token_id in {path} must be an id or a list of ids, not {stored!r}.")
            return ids
    return []


def open_tensors(folder: Snapshot) -> TensorSource:
    """The readers are imported only now, since a model that is packed already needs neither."""
    if folder.gguf:
        from bypath.checkpoint.gguf.weights import GgufSource

        return GgufSource(folder)
    from bypath.checkpoint.safetensors_source import SafetensorsSource

    return SafetensorsSource(folder)
