"""The architectures that load, a file each, named as config.json's `model_type` is.

A file's `ARCHITECTURE` is its class. It also reads the type with `_text` added, which is a wrapper's text model alone.
"""

from typing import Any

from bypath.checkpoint.arch.base import Architecture
from bypath.checkpoint.snapshot import Folder
from bypath.files import read_json
from bypath.plugins import load_plugin, plugin_names


def architecture_class(model_type: Any) -> type[Architecture]:
    name = model_type.removesuffix("_text") if isinstance(model_type, str) else model_type
    return load_plugin(__name__, name, "The model_type in config.json").ARCHITECTURE


def gguf_families() -> dict[str, type[Architecture]]:
    """By llama.cpp's names, those that read their own GGUF files."""
    kinds = map(architecture_class, plugin_names(__name__))
    return {name: kind for kind in kinds if (name := vars(kind).get("gguf_architecture"))}


def read_architecture(settings: dict[str, Any]) -> Architecture:
    """`settings` is the content of a config.json."""
    return architecture_class(settings.get("model_type"))(settings)


def folder_architecture(folder: Folder) -> Architecture:
    return read_architecture(read_json(folder / "config.json"))
