"""Dropping the best fixed layers against three kinds of router, at equal compute and equal healing."""

import argparse
from pathlib import Path

import torch
from common import SMALL, THREADS, print_row, text_windows

from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.source import find_folder
from bypath.convert.heal import heal
from bypath.convert.recipe import Recipe
from bypath.convert.skip import set_thresholds, skip_layers, skipped_count
from bypath.convert.windows import gather_windows
from bypath.train.hardware import find_hardware
from bypath.train.settings import Settings

PROMPT = 32


@torch.no_grad()
def score(model, windows):
    """The causal loss, and the share of the blocks that really ran."""
    out = model(windows, labels=windows.index_fill(1, torch.arange(PROMPT), -100), return_logits=False)
    idle = sum(1 - route.selected.float().mean() for route in out.routes.values())
    skipped = idle + len(model.config.dropped_layers or ())
    return f"{out.cross_entropy:.3f}", f"{1 - skipped / model.config.num_hidden_layers:.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--share", type=float, default=0.9)
    parser.add_argument("--minutes", type=float, default=1.5)
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    folder, hardware = find_folder(SMALL), find_hardware(Settings(device="cpu"))
    checkpoint, test = Checkpoint(folder), torch.tensor(text_windows(folder, arguments.text, 12, 192))
    recipe = Recipe(
        depth=arguments.share, data=[arguments.data], heal_minutes=arguments.minutes, calibration_tokens=4096
    )
    windows = gather_windows(recipe, folder, checkpoint.config)
    skipped = skipped_count(checkpoint.config.num_hidden_layers, arguments.share)
    tries = {
        "Fixed drop": (0, False),
        "Fitted routers, twice the layers": (2 * skipped, False),
        "Random routers, twice the layers": (2 * skipped, True),
        "Fitted routers, one layer more": (skipped + 1, False),
    }
    print_row("", "Loss", "Blocks run", "Healed loss", "Blocks run")
    print_row("Dense", *score(checkpoint.model().eval(), test))
    for name, (routed, random) in tries.items():
        torch.manual_seed(0)
        dense = checkpoint.model().requires_grad_(False).eval()
        model = skip_layers(dense, windows.calibration, arguments.share, routed=routed)
        if random:
            for router in model.model.depth_routers().values():
                router.weight.normal_(std=router.weight.std())
            set_thresholds(model, windows.calibration)
        before = score(model, test)
        heal(model, dense, windows, arguments.minutes, hardware)
        print_row(name, *before, *score(model, test))
