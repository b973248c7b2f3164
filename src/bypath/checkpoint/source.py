"""From a folder or a hub id to the files of a model. Only data is ever fetched or opened: no code, no pickles."""

import os
from pathlib import Path
from typing import Any

from bypath.errors import UsageError
from bypath.files import read_json

Source = str | os.PathLike[str]
HUB_FILES = ["*.json", "model*.safetensors", "*.jinja", "merges.txt"]


def find_folder(source: Source, revision: str | None = None, patterns: list[str] = HUB_FILES) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise UsageError(f"{source} is a file. Give the folder that holds the model.")
    if not isinstance(source, str) or source.count("/") != 1 or folder.parent.exists():
        raise UsageError(f"There is no folder {source}. Give a model's folder, or a hub id such as owner/name.")

    from huggingface_hub import snapshot_download  # a third of a second, which a local model need not pay
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows nothing if the files are already here."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs, delay=1)

    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=patterns, tqdm_class=LateBar))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"{source} is not a folder, and could not be fetched from the hub: {reason}") from error


def model_name(source: str) -> str:
    """A hub id, or a folder's own name with no path."""
    folder = Path(source).expanduser()
    return folder.resolve().name if folder.is_dir() else source


def weight_files(folder: Path) -> list[Path]:
    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} is not a model: it has no config.json.")
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if not (index := folder / "model.safetensors.index.json").is_file():
        raise UsageError(
            f"{folder} has no model.safetensors. Other formats can run code, so Bypath does not open them."
        )
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict):
        raise UsageError(f"{index} has no weight_map.")
    shards = [folder / name for name in sorted({Path(str(name)).name for name in names.values()})]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise UsageError(f"{folder} lacks {', '.join(missing)}. Copy or download the model again.")
    return shards


def generation_settings(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.is_file() else {}


def stop_ids(folder: Path) -> list[int]:
    """The ids that end a response: generation_config.json's if it has any, else config.json's."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.is_file() and (ids := read_json(path).get("eos_token_id")) is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def start_id(folder: Path, bos: int | None) -> int:
    """What stands before a text."""
    return min(stop_ids(folder), default=0) if bos is None else bos
