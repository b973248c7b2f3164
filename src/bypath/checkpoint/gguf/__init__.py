"""GGUF files as a source. Nothing of them is copied: a start reads the header, and the weights stay in the user's file.

This file only finds a model's files, so a start from safetensors does not import the gguf package.
"""

import re
from pathlib import Path

from bypath.errors import UsageError

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Ollama's blobs have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def part_names(name: str) -> list[str]:
    """Of all the parts of a split file, given any one."""
    if not (split := SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, count, suffix = split.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def find_parts(path: Path) -> list[Path]:
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise UsageError(f"There is no file {missing}, which is a part of this model.")
    return parts
