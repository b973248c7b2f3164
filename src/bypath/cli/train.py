"""`bypath train`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from bypath.cli import options
from bypath.errors import require_extra


def train(
    out: Annotated[Path, Option(help="The folder for the model.")],
    data: options.Data = None,
    columns: options.Columns = None,
    routing: Annotated[str | None, Option(help="dense, depth, experts, both (default), moe, qmod or slmoe.")] = None,
    size: options.Size = None,
    start_from: Annotated[str | None, Option("--from", metavar="MODEL", help="Continue this model.")] = None,
    tokenizer: options.Tokenizer = None,
    steps: Annotated[int | None, Option(help="Train for this many steps.")] = None,
    tokens: Annotated[int | None, Option(help="Train on this many tokens. Default: 20 for each parameter.")] = None,
    minutes: Annotated[float | None, Option(help="Train for this long, counting steps only.")] = None,
    epochs: Annotated[float | None, Option(help="Train for this many passes over the data.")] = None,
    flops: Annotated[float | None, Option(help="Train for this many FLOPs, such as 1e15.")] = None,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints. Default: five minutes' worth.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out. A larger budget extends it.")] = False,
    accept_data: Annotated[
        bool, Option("--accept-data", help="With --resume, go on although the data's hash differs.")
    ] = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a model on text."""
    require_extra("train", "bypath train")
    from bypath.train.loop import Run
    from bypath.train.settings import gather_settings

    flags = {"data": data, "columns": columns, "routing": routing, "size": size, "start_from": start_from}
    budget = {"steps": steps, "tokens": tokens, "minutes": minutes, "epochs": epochs, "flops": flops}
    others = {"tokenizer": tokenizer, "save_every": save_every, "seed": seed, "device": device}
    run = Run(gather_settings(config, assignments or [], {**flags, **budget, **others}), out, resume, accept_data)
    figures = run.train()
    if run.hardware.rank == 0:
        score = f"{figures['bits_per_byte']:.3f} held-out bits per byte"
        options.report(figures, as_json, [f"Saved {out} after {figures['steps']:,} steps: {score}."])
