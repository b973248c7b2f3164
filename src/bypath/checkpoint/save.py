"""A model and its tokenizer as one folder, written whole or not at all."""

import shutil
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from bypath.checkpoint.reader import HEAD
from bypath.checkpoint.tokenizer import TOKENIZER_FILES
from bypath.files import atomic_model
from bypath.model.causal_lm import BypathForCausalLM


def save_model(model: BypathForCausalLM, weights: dict[str, Tensor], tokenizer: Path, folder: Path) -> None:
    """`weights` is the model's whole state, which a sharded model does not hold itself."""
    stored = {name: tensor for name, tensor in weights.items() if name != HEAD or not model.config.tie_word_embeddings}
    model.config.architectures = [BypathForCausalLM.__name__]
    with atomic_model(folder) as draft:
        save_file(stored, draft / "model.safetensors", {"format": "pt"})
        model.config.to_json_file(draft / "config.json")
        model.generation_config.to_json_file(draft / "generation_config.json")
        for name in TOKENIZER_FILES:
            if (tokenizer / name).is_file():
                shutil.copyfile(tokenizer / name, draft / name)
