"""`bypath compare`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from bypath.cli import options
from bypath.errors import require_extra
from bypath.files import atomic_file, write_json
from bypath.outputs import claimed_folder

TWIN_HELP = "control, depth, experts, both, moe, qmod or slmoe, beside dense; repeatable. Default: the first three."


def compare(
    out: Annotated[Path, Option(help="The folder for the models, comparison.json and comparison.html.")],
    data: options.Data = None,
    columns: options.Columns = None,
    minutes: Annotated[float | None, Option(help="Training time for each model. Default: 6.")] = None,
    steps: Annotated[int | None, Option(help="Or this many steps for each model.")] = None,
    tokens: Annotated[int | None, Option(help="Or this many tokens.")] = None,
    epochs: Annotated[float | None, Option(help="Or this many passes over the data.")] = None,
    flops: Annotated[float | None, Option(help="Or this many FLOPs, such as 1e15.")] = None,
    seeds: Annotated[int, Option(help="Models of each twin. A verdict needs three.")] = 1,
    twins: Annotated[list[str] | None, Option("--twin", help=TWIN_HELP)] = None,
    sweep: Annotated[str | None, Option(metavar="KEY=A,B,C", help="A twin for each value of a setting.")] = None,
    start_from: Annotated[
        str | None, Option("--from", metavar="MODEL", help="Start every twin from this model.")
    ] = None,
    size: options.Size = None,
    tokenizer: options.Tokenizer = None,
    jobs: Annotated[int, Option(help="Models that train at once, sharing the cores equally.")] = 1,
    threads: Annotated[int | None, Option(help="For each model. Default: its share of the cores.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep what --out already holds, and train the rest.")] = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Train dense and routed twins on one budget, and report who wins."""
    require_extra("train", "bypath compare")
    from bypath.report import comparison
    from bypath.train.compare import compare
    from bypath.train.settings import gather_settings
    from bypath.train.twins import swept_twins, twin_settings

    flags = {
        "data": data,
        "columns": columns,
        "size": size,
        "tokenizer": tokenizer,
        "device": device,
        "start_from": start_from,
    }
    budget = {"minutes": minutes, "steps": steps, "tokens": tokens, "epochs": epochs, "flops": flops}
    shared = gather_settings(config, assignments or [], {**flags, **budget})
    chosen = twin_settings(twins or [], shared) if sweep is None else swept_twins(twins or [], shared, sweep)
    with claimed_folder(out, shared.sources(), must_be_empty=False) as folder:
        figures = compare(chosen, seeds, jobs, folder, resume, threads)
        write_json(folder / "comparison.json", figures)
        with atomic_file(folder / "comparison.html") as temp_path:
            temp_path.write_text(comparison.page(figures), encoding="utf-8", errors="replace")
    options.report(figures, as_json, [*comparison.lines(figures), f"Plots: {out / 'comparison.html'}"])
