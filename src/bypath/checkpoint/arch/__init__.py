"""The architectures that load, a file each, named as config.json's `model_type` is.

A file's `ARCHITECTURE` is its class.
"""

from typing import Any

from bypath.checkpoint.arch.base import Architecture
from bypath.checkpoint.snapshot import Folder
from bypath.files import read_json
from bypath.plugins import load_plugin


def architecture_class(model_type: Any) -> type[Architecture]:
    return load_plugin(__name__, model_type, "The model_type in config.json").ARCHITECTURE


def read_architecture(settings: dict[str, Any]) -> Architecture:
    """`settings` is the content of a config.json."""
    return architecture_class(settings.get("model_type"))(settings)


def folder_architecture(folder: Folder) -> Architecture:
    return read_architecture(read_json(folder / "config.json"))
