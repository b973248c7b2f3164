"""`bypath train`"""

from pathlib import Path
from typing import Annotated, Any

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
    lora: Annotated[int | None, Option(metavar="RANK", help="Freeze the --from model, and train an adapter.")] = None,
    expert_column: Annotated[
        str | None, Option(metavar="NAME", help="With --lora and --routing experts: an adapter for each value of this.")
    ] = None,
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
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Train a model on text."""
    require_extra("train", "bypath train")
    from bypath.train.loop import Run
    from bypath.train.routed_adapters import train_experts
    from bypath.train.settings import gather_settings

    flags = {"data": data, "columns": columns, "routing": routing, "size": size, "start_from": start_from}
    budget = {"steps": steps, "tokens": tokens, "minutes": minutes, "epochs": epochs, "flops": flops}
    others = {"tokenizer": tokenizer, "save_every": save_every, "seed": seed, "device": device}
    adapters = {"lora": lora, "expert_column": expert_column}
    settings = gather_settings(config, assignments or [], {**flags, **budget, **others, **adapters})
    options.set_torch_threads(threads)
    if settings.has_routed_adapters:
        figures = train_experts(settings, out, resume, accept_data)
        if "planned_right" in figures:  # which only the first process has
            options.report(figures, as_json, _expert_lines(figures, out))
        return
    run = Run(settings, out, resume, accept_data)
    figures = run.train()
    if run.hardware.rank == 0:
        score = f"{figures['bits_per_byte']:.3f} held-out bits per byte"
        options.report(figures, as_json, [f"Saved {out} after {figures['steps']:,} steps: {score}."])


def _expert_lines(figures: dict[str, Any], out: Path) -> list[str]:
    trained, right, prompts = figures["experts"], figures["planned_right"], figures["held_out_prompts"]
    return [
        f"Saved {out}, with these experts:",
        *(
            f"  {name}: {own['steps']:,} steps, {own['bits_per_byte']:.3f} held-out bits per byte"
            for name, own in trained.items()
        ),
        *(f"  {name}: as it was" for name in figures["kept"]),
        f"The plan names the right one for {right:,} of {prompts:,} held-out prompts.",
    ]
