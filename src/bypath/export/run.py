"""An export from start to end. Whatever the config alone rules out is refused before the weights are read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig

from bypath.checkpoint.adapters.folder import first_adapter
from bypath.checkpoint.origin import own_code, read_origin
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.save import copy_generation_config
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.source import open_source, start_id
from bypath.checkpoint.tokenizer import copy_tokenizer
from bypath.checkpoint.translate import (
    REFERENCE_CLASSES,
    for_older_readers,
    placed_tensors,
    stored_tensors,
    to_own_architecture,
    to_reference,
    without_router_state,
)
from bypath.config import BypathConfig
from bypath.engine.encoder import Encoder
from bypath.errors import UsageError, check_choice, check_integer, log
from bypath.export import standalone, token_moe
from bypath.export.fold import check_foldable, fold
from bypath.export.gguf_file import FILE_TYPES, check_gguf, write_gguf
from bypath.export.gguf_vocabulary import Vocabulary
from bypath.files import write_json
from bypath.outputs import claimed_file, claimed_folder, new_model_in
from bypath.rope import RopeSpec

FORMATS = ("hf", "gguf", "standalone", *REFERENCE_CLASSES)
FIRST_FAMILY_VERSION = 7  # of the formats that hold more than Llama's block
PRECISIONS = {"f16": torch.float16, "f32": torch.float32}


@dataclass
class Exported:
    settings: dict[str, Any]  # its config.json
    tensors: dict[str, Tensor]
    plan: list[int] = field(default_factory=list)  # the experts that were folded in
    code: dict[str, bytes] = field(default_factory=dict)  # source files, by name


def export(
    source: str,
    kind: str,
    out: Path,
    prompt: str | None,
    chat: bool,
    precision: str | None,
    adapter: Path | None = None,
) -> dict[str, Any]:
    """`adapter` is merged into `source`, which may be another copy of its base."""
    check_choice("--format", kind, FORMATS)
    precision = precision.lower() if precision else ("f16" if kind == "gguf" else "f32")
    check_choice("--precision", precision, FILE_TYPES if kind == "gguf" else PRECISIONS)
    with (claimed_file if kind == "gguf" else claimed_folder)(out, [source, adapter]) as target:
        return _export(source, kind, target, prompt, chat, precision, adapter)


def _export(
    source: str, kind: str, out: Path, prompt: str | None, chat: bool, precision: str, adapter: Path | None
) -> dict[str, Any]:
    folder, dtype = open_source(source), PRECISIONS.get(precision, torch.float16)
    if adapter and (folder.adapter or not first_adapter(adapter)):
        raise UsageError("With --adapter, give a base as the model, and an adapter's folder as that option.")
    folder = folder.under(adapter, is_named=True) if adapter else folder
    checkpoint, origin = Checkpoint(folder), read_origin(source, folder.path)
    config = checkpoint.config
    is_of_a_family = hasattr(config, "stock_config") and config.format_version >= FIRST_FAMILY_VERSION
    # Granite's weights go back to what they were before its multipliers, so that its adapters fit the export.
    is_granite = getattr(config, "stock_config", {}).get("model_type", "").startswith("granite") and prompt is None
    is_granite = is_granite and kind in ("hf", "gguf") and not to_own_architecture(config).obstacles
    is_stock = is_granite or (kind == "hf" and is_of_a_family)
    if (lacked := _beyond_llama(config, kind)) and kind != "standalone" and not is_stock:
        other = "hf" if is_of_a_family else "standalone"
        raise UsageError(f"This model has {lacked}, which --format {kind} cannot write. Try --format {other}.")
    folds = kind in ("hf", "gguf") and not config.num_token_experts and not is_stock
    if not folds and (prompt is not None or chat):
        raise UsageError(
            "--prompt and --chat choose a plan to fold, and this export keeps the routing. Leave them out."
        )
    if kind == "gguf":
        check_gguf(config)
        vocabulary = Vocabulary(folder)
    if checkpoint.source.is_quantised:
        log.warning(
            f"{source} is quantised, and an export starts from floats. As {precision} it will be no more accurate, "
            "and may be several times the size. For the best quality, export the model that it was made from."
        )

    if (folds or kind == "gguf") and (context := config.windowless_context()) < config.max_position_embeddings:
        log.warning(f"The export has no sliding window, so its context is cut to the window's {context:,} tokens.")

    if folds:
        check_foldable(config)
        exported = _folded(checkpoint, _prompt_ids(folder, config, prompt, chat), dtype)
    elif kind == "standalone":
        settings = config.to_dict() | {"architectures": ["BypathForCausalLM"], "auto_map": standalone.AUTO_MAP}
        exported = Exported(
            settings,
            _read(checkpoint, dtype),
            code={name: text.encode() for name, text in standalone.model_code().items()},
        )
    else:
        exported = _as_stock(checkpoint, kind, dtype) if is_stock else _translated(checkpoint, kind, dtype)
        if kind in REFERENCE_CLASSES and kind == (stored := checkpoint.architecture.settings)["model_type"]:
            exported.code = own_code(source, folder.path, stored.get("auto_map"))
            exported.settings |= {"auto_map": stored["auto_map"]} if stored.get("auto_map") else {}
    figures = {
        "model_type": exported.settings["model_type"],
        "parameters": sum(tensor.numel() for tensor in exported.tensors.values()),
        "intermediate_size": exported.settings.get("intermediate_size", 0),
        "experts": exported.plan,
        "dense": folds,
        "precision": precision,
    }
    if kind == "gguf":
        write_gguf(AutoConfig.for_model(**exported.settings), config, exported.tensors, vocabulary, precision, out)
    else:
        exported.settings["dtype"] = str(dtype).removeprefix("torch.")
        _write_folder(exported, folder, origin.notices, out)
    return figures


def _beyond_llama(config: BypathConfig, kind: str) -> str | None:
    """The first thing that only the model's own architecture has a place for."""
    if config.layer_mixers:
        return "recurrent layers"
    rope = RopeSpec.from_parameters(config.rope_parameters or {})
    if rope.share < 1 or rope.kind == "proportional" or (rope.kind == "yarn" and kind == "gguf"):
        return "a partial_rotary_factor" if rope.share < 1 else f"a rope of type {rope.kind}"
    return next(iter(config.family_fields()), None)


def _as_stock(checkpoint: Checkpoint, kind: str, dtype: torch.dtype) -> Exported:
    translation = to_own_architecture(checkpoint.config)
    translation.require(f"a {translation.settings['model_type']} again")
    # Our transforms are undone before the weights are rounded.
    theirs = (
        (name, translation.architecture.to_theirs(name, checkpoint.read(name).float())) for name in checkpoint.tensors
    )
    tensors, settings = {name: _cast(name, each, dtype) for name, each in theirs}, translation.settings
    if kind == "gguf":
        return Exported(settings | {"head_dim": checkpoint.config.head_dim}, tensors)
    return Exported(settings, placed_tensors(translation.architecture, tensors))


def _folded(checkpoint: Checkpoint, prompt: list[int], dtype: torch.dtype) -> Exported:
    model = checkpoint.model().requires_grad_(False).eval()
    plan = model.make_plan(torch.tensor([prompt]))
    experts = plan.experts[0].tolist() if plan is not None and model.config.num_experts else []
    if model.config.has_whole_experts():
        model, plan = checkpoint.dense_parts()[experts[0]].model(), None
    stock, tensors = fold(model, plan)
    return Exported(stock.to_diff_dict(), {name: _cast(name, each, dtype) for name, each in tensors.items()}, experts)


def _translated(checkpoint: Checkpoint, kind: str, dtype: torch.dtype) -> Exported:
    config = checkpoint.config
    translation = to_reference(config, kind) if kind in REFERENCE_CLASSES else token_moe.to_stock(config)
    tensors = without_router_state(_read(checkpoint, dtype))
    if token_moe.merges_shared_expert(config):
        token_moe.merge_shared_expert(config, tensors)
    if kind != "gguf":  # which keeps each bank of experts as one tensor, as we do
        tensors = stored_tensors(translation.architecture, tensors)
    return Exported(translation.settings, tensors)


def _read(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: _cast(name, checkpoint.read(name), dtype) for name in checkpoint.tensors}


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Only weight matrices are narrowed. Vectors are small, and a router's rounding would change its choices."""
    is_exact = tensor.ndim < 2 or any(part in name for part in (".router.", ".planner.", "prior", "_bias"))
    cast = tensor.to(torch.float32 if is_exact else dtype, copy=True, memory_format=torch.contiguous_format)
    if not is_exact and cast.numel() and not torch.stack(cast.aminmax()).isfinite().all():
        raise UsageError(f"The tensor {name} holds a value too large for f16. Export with --precision f32.")
    return cast


def _write_folder(exported: Exported, source: Snapshot, notices: dict[str, bytes], out: Path) -> None:
    with new_model_in(out) as temp:
        save_file(exported.tensors, temp / "model.safetensors", {"format": "pt"})
        write_json(temp / "config.json", for_older_readers(exported.settings))
        copy_generation_config(source, temp)
        copy_tokenizer(source, temp)
        for name, content in (notices | exported.code).items():
            (temp / name).write_bytes(content)


def _prompt_ids(folder: Snapshot, config: BypathConfig, prompt: str | None, chat: bool) -> list[int]:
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
