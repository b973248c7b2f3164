"""A conversion from start to end. Options and data are checked before the weights are read."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bypath.checkpoint.origin import read_origin
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.save import write_model
from bypath.checkpoint.snapshot import Folder
from bypath.checkpoint.source import open_source
from bypath.config import BypathConfig
from bypath.convert.heal import heal
from bypath.convert.recipe import Recipe
from bypath.convert.skip import skip_layers, skipped_count
from bypath.convert.windows import Windows, gather_windows
from bypath.errors import UsageError, log
from bypath.evaluate.receipt import receipt
from bypath.model.card import write_card
from bypath.model.causal_lm import BypathForCausalLM
from bypath.outputs import claimed_folder, new_model_in
from bypath.train.hardware import Hardware, find_hardware
from bypath.train.settings import Settings


def convert(source: str, recipe: Recipe, out: Path) -> dict[str, Any]:
    with claimed_folder(out, [source, *recipe.data]) as target:
        return _convert(source, recipe, target)


def _convert(source: str, recipe: Recipe, out: Path) -> dict[str, Any]:
    hardware = find_hardware(Settings(device=recipe.device))
    folder = open_source(source)
    checkpoint, origin = Checkpoint(folder), read_origin(source, folder.path)
    if checkpoint.config.num_token_experts:
        raise UsageError(f"{source} already has token-routed experts. convert takes a dense model.")
    recipe.check_model(checkpoint.config)
    windows = gather_windows(recipe, folder, checkpoint.config)

    model, healing = converted_model(checkpoint, recipe, windows, hardware)
    budget = model.parameter_budget()
    save_converted(model, folder, out)
    write_card(out, model.config, budget, origin)
    log.info(f"Saved {out}. Measuring it beside the dense model.")
    figures = receipt(folder, out, windows.receipt.tolist())
    write_card(out, model.config, budget, origin, _scores(figures))
    return shares(model.config) | {"healing": healing} | figures


def converted_model(
    checkpoint: Checkpoint, recipe: Recipe, windows: Windows, hardware: Hardware
) -> tuple[BypathForCausalLM, dict[str, Any] | None]:
    """The model, and the figures of its healing."""
    torch.manual_seed(recipe.seed)
    model = dense = checkpoint.model(device=hardware.device).requires_grad_(False).eval()
    if recipe.depth < 1:
        log.info(f"Choosing the layers to skip, on {windows.calibration.numel():,} tokens.")
        model = skip_layers(model, windows.calibration, recipe.depth, recipe.rank, _routed_count(recipe, dense.config))
    if not recipe.heal_minutes or model is dense:
        return model, None
    log.info(f"Healing for {recipe.heal_minutes:g} minutes on {hardware}.")
    return model, heal(model, dense, windows, recipe.heal_minutes, hardware)


def save_converted(model: BypathForCausalLM, source: Folder, out: Path) -> None:
    """Empties `model` on the way, so that memory never holds it twice."""
    state = model.state_dict()
    model.to("meta")
    with new_model_in(out) as temp:
        write_model(model, {name: _compact(state.pop(name)) for name in list(state)}, source, temp)


def shares(config: BypathConfig) -> dict[str, Any]:
    """The share of the blocks that a token runs."""
    spec = config.spec()
    present = [index for index, layer in enumerate(spec.layers) if not layer.dropped]
    return {
        "depth_share": (len(present) - len(spec.routed_layers) * (1 - config.depth_capacity)) / len(spec.layers),
        "dropped_layers": config.dropped_layers or [],
        "routed_layers": config.depth_layers,
    }


def _scores(figures: dict[str, Any]) -> list[str]:
    names = {"before": "Dense, int8", "after": "This model, int8", "int4": "Dense, int4"}
    return [
        "| Model | Held-out loss | Tokens decoded a second |\n|---|---|---|",
        *(
            f"| {name} | {figures[key]['loss']:.3f} | {figures[key]['decode_tokens_per_second']:,.0f} |"
            for key, name in names.items()
        ),
        "",
        *figures["verdicts"],
    ]


def _routed_count(recipe: Recipe, config: BypathConfig) -> int:
    """Twice as many as a fixed drop would take, so that each runs half the tokens."""
    if not recipe.routers:
        return 0
    return min(2 * skipped_count(config.num_hidden_layers, recipe.depth), config.num_hidden_layers)


def _compact(tensor: Tensor) -> Tensor:
    """In 16 bits wherever that loses nothing, as it does for weights that came so and were not trained."""
    exact = (dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(tensor.to(dtype).float(), tensor))
    return tensor.to("cpu", next(exact, torch.float32), copy=True, memory_format=torch.contiguous_format)
