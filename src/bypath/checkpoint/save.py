"""A model and its tokenizer as one folder, written whole or not at all."""

import json
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from bypath.checkpoint.reader import HEAD
from bypath.checkpoint.source import generation_settings, stop_ids
from bypath.checkpoint.tokenizer import TOKENIZER_FILES
from bypath.errors import UsageError
from bypath.files import atomic_model, is_draft, make_writable, write_json
from bypath.model.card import write_card
from bypath.model.causal_lm import BypathForCausalLM

# All that a save replaces or deletes, as glob patterns.
MODEL_FILES = [
    *("config.json", "generation_config.json", *TOKENIZER_FILES),
    *("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"),
]


def save_model(
    model: BypathForCausalLM, weights: dict[str, Tensor], tokenizer: Path, folder: Path, scores: Sequence[str] = ()
) -> None:
    """`weights` is the model's whole state, which a sharded model does not hold itself."""
    stored = {name: tensor for name, tensor in weights.items() if name != HEAD or not model.config.tie_word_embeddings}
    model.config.architectures = [BypathForCausalLM.__name__]
    save_folder(model.config, model.generation_config, stored, tokenizer, folder)
    write_card(folder, model.config, model.parameter_budget(), model.origin, scores)


def save_folder(
    config: PreTrainedConfig, generation: GenerationConfig, tensors: dict[str, Tensor], tokenizer: Path, folder: Path
) -> None:
    with atomic_model(folder) as draft:
        save_file(tensors, draft / "model.safetensors", {"format": "pt"})
        config.to_json_file(draft / "config.json")
        generation.to_json_file(draft / "generation_config.json")
        copy_tokenizer(tokenizer, draft)


def save_quantised(
    config: PreTrainedConfig,
    weights: str,
    version: int,
    shards: Iterable[dict[str, Tensor]],
    source: Path,
    folder: Path,
) -> None:
    """A shard for each layer, and one for the rest. Its matrices need `version`; `source` has the tokenizer."""
    with atomic_model(folder) as draft:
        write_shards(shards, config.num_hidden_layers + 1, draft)
        settings = json.loads(config.to_json_string()) | {"architectures": [BypathForCausalLM.__name__]}
        version = max(version, config.format_version)
        write_json(draft / "config.json", settings | {"format_version": version, "quantised": weights})
        copy_generation_config(source, draft)
        copy_tokenizer(source, draft)


def write_shards(shards: Iterable[dict[str, Tensor]], count: int, folder: Path) -> None:
    """Write `count` shards as they are made, and their index."""
    files: dict[str, str] = {}
    for number, tensors in enumerate(shards, 1):
        name = f"model-{number:05}-of-{count:05}.safetensors"
        save_file({key: each.contiguous() for key, each in tensors.items()}, folder / name, {"format": "pt"})
        files |= dict.fromkeys(tensors, name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def copy_generation_config(source: Path, target: Path) -> None:
    """With every id at which Bypath stops, so that other runtimes stop there too."""
    settings = generation_settings(source) | {"eos_token_id": stop_ids(source) or None}
    write_json(target / "generation_config.json", settings)


def copy_tokenizer(source: Path, target: Path) -> None:
    for name in TOKENIZER_FILES:
        if (source / name).is_file():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)


def check_free(folder: Path) -> None:
    """Refuse a folder in which saving would fail or overwrite something."""
    if folder.is_file() or (folder.is_dir() and not all(map(is_draft, folder.iterdir()))):
        raise UsageError(f"{folder} is not an empty folder. Choose another --out.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not make_writable(nearest):
        raise UsageError(f"Cannot write to {folder}. Choose another --out.")
