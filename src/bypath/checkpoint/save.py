"""The files of a model and its tokenizer. Callers write them into the temporary folder of `atomic_model`."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from bypath.checkpoint.snapshot import TEMPLATE_FILES, TOKENIZER_FILES, Folder
from bypath.checkpoint.source import generation_settings, stop_ids
from bypath.checkpoint.tokenizer import copy_tokenizer
from bypath.checkpoint.translate import for_older_readers, stored_tensors, to_own_architecture
from bypath.files import write_json
from bypath.model.causal_lm import BypathForCausalLM
from bypath.tensors import HEAD

# All that a save replaces or deletes, as glob patterns.
MODEL_FILES = [
    *("config.json", "generation_config.json", *TOKENIZER_FILES),
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"),
]


def write_model(model: BypathForCausalLM, weights: dict[str, Tensor], tokenizer: Folder, folder: Path) -> str | None:
    """`weights` is the model's whole state, which a sharded model does not hold itself.

    A model that came from a stock architecture, and still fits it, is written as that. Return its class's name if so.
    """
    stored = {name: tensor for name, tensor in weights.items() if name != HEAD or not model.config.tie_word_embeddings}
    stock_class = None
    if hasattr(model.config, "stock_config") and not (stock := to_own_architecture(model.config)).obstacles:
        stock_class = stock.settings["architectures"][0]
        stored = stored_tensors(stock.architecture, stored)
        write_json(folder / "config.json", for_older_readers(stock.settings | {"dtype": "float32"}))
    else:
        model.config.architectures = [BypathForCausalLM.__name__]
        model.config.to_json_file(folder / "config.json")
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    model.generation_config.to_json_file(folder / "generation_config.json")
    copy_tokenizer(tokenizer, folder)
    return stock_class


def write_chat_settings(model: BypathForCausalLM, tokenizer: Folder, folder: Path) -> None:
    """What an adapter's base may lack: the ids that end a turn, and the template that it was trained with."""
    model.generation_config.to_json_file(folder / "generation_config.json")
    if (template := tokenizer / TEMPLATE_FILES["default"]).is_file():
        (folder / TEMPLATE_FILES["default"]).write_bytes(template.read_bytes())


def write_quantised(
    config: PreTrainedConfig,
    weights: str,
    version: int,
    shards: Iterable[dict[str, Tensor]],
    source: Folder,
    folder: Path,
) -> None:
    """A shard for each layer, and one for the rest. Its matrices need `version`; `source` has the tokenizer."""
    write_shards(shards, config.num_hidden_layers + 1, folder)
    settings = json.loads(config.to_json_string()) | {"architectures": [BypathForCausalLM.__name__]}
    version = max(version, config.format_version)
    write_json(folder / "config.json", settings | {"format_version": version, "quantised": weights})
    copy_generation_config(source, folder)
    copy_tokenizer(source, folder)


def write_shards(shards: Iterable[dict[str, Tensor]], count: int, folder: Path) -> None:
    """Write `count` shards as they are made, and their index."""
    files: dict[str, str] = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{count:05}.safetensors"
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / name, {"format": "pt"})
        files |= dict.fromkeys(tensors, name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def copy_generation_config(source: Folder, target: Path) -> None:
    """With every id at which Bypath stops, so that other runtimes stop there too."""
    settings = generation_settings(source) | {"eos_token_id": stop_ids(source) or None}
    write_json(target / "generation_config.json", settings)
