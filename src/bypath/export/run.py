"""An export from start to end. Whatever can be refused is refused before the weights are read."""

from pathlib import Path
from typing import Any

import torch

from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.save import check_free, save_folder
from bypath.checkpoint.source import find_folder, start_id
from bypath.config import BypathConfig
from bypath.engine.encoder import Encoder
from bypath.errors import UsageError, check_choice, check_integer, require_extra
from bypath.export.fold import check_foldable, fold
from bypath.files import make_writable


def export(source: str, kind: str, out: Path, prompt: str | None, chat: bool, precision: str | None) -> dict[str, Any]:
    check_choice("--format", kind, ("hf", "gguf"))
    precision = precision or ("f32" if kind == "hf" else "f16")
    check_choice("--precision", precision, ("f16", "f32"))
    folder = find_folder(source)
    checkpoint = Checkpoint(folder)
    check_foldable(checkpoint.config)
    ids = _prompt_ids(folder, checkpoint.config, prompt, chat)
    if kind == "gguf":
        require_extra("gguf", "gguf")
        from bypath.export.gguf_file import Vocabulary, check_gguf, write_gguf

        check_gguf(checkpoint.config)
        vocabulary = Vocabulary(folder)
        if out.exists() or not make_writable(out.parent):
            raise UsageError(f"{out} exists, or cannot be written. Choose another --out.")
    else:
        check_free(out)

    model = checkpoint.model().requires_grad_(False).eval()
    plan = model.make_plan(torch.tensor([ids]))
    config, tensors = fold(model, plan)
    if kind == "gguf":
        write_gguf(config, tensors, vocabulary, precision, out)
    else:
        config.dtype = torch.float16 if precision == "f16" else torch.float32
        save_folder(
            config,
            model.generation_config,
            {name: each.to(config.dtype, copy=True) for name, each in tensors.items()},
            folder,
            out,
        )
    return {
        "model_type": config.model_type,
        "parameters": sum(tensor.numel() for tensor in tensors.values()),
        "intermediate_size": config.intermediate_size,
        "experts": plan.experts[0].tolist() if plan is not None and model.config.num_experts else [],
    }


def _prompt_ids(folder: Path, config: BypathConfig, prompt: str | None, chat: bool) -> list[int]:
    """With no prompt, the plan is that of a text which has only just begun."""
    if chat and prompt is None:
        raise UsageError("--chat needs a --prompt.")
    if prompt is None or not config.has_plan():
        return [start_id(folder, config.bos_token_id)]
    encoder = Encoder(folder, config.max_position_embeddings)
    ids = encoder.chat([{"role": "user", "content": prompt}]) if chat else list(encoder.encode(prompt))
    if not 0 < len(ids) <= config.max_position_embeddings:
        raise UsageError(f"The prompt has {len(ids):,} tokens. Give from 1 to {config.max_position_embeddings:,}.")
    check_integer("Each of the prompt's ids", max(ids), least=0, most=config.vocab_size - 1)
    return ids
