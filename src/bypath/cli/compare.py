"""`bypath compare`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from bypath.cli import options
from bypath.files import atomic_file, write_json

TWIN_HELP = "control, depth, experts, both, qmod or slmoe, beside dense; repeatable. Default: the first three."


def compare(
    out: Annotated[Path, Option(help="The folder for the models, comparison.json and comparison.html.")],
    data: options.Data = None,
    columns: options.Columns = None,
    minutes: Annotated[float | None, Option(help="Training time for each model. Default: 6.")] = None,
    seeds: Annotated[int, Option(help="Models of each twin. Several show the spread.")] = 1,
    twins: Annotated[list[str] | None, Option("--twin", help=TWIN_HELP)] = None,
    size: options.Size = None,
    tokenizer: options.Tokenizer = None,
    jobs: Annotated[int, Option(help="Models that train at once, sharing the cores equally.")] = 1,
    resume: Annotated[bool, Option("--resume", help="Keep what --out already holds, and train the rest.")] = False,
    config: options.Config = None,
    assignments: options.Assignments = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Train dense and routed twins on one budget, and report who wins."""
    from bypath.report import comparison
    from bypath.train.compare import compare
    from bypath.train.settings import gather_settings
    from bypath.train.twins import twin_settings

    flags = {"data": data, "columns": columns, "minutes": minutes, "size": size, "tokenizer": tokenizer}
    shared = gather_settings(config, assignments or [], {**flags, "device": device})
    figures = compare(twin_settings(twins or [], shared), seeds, jobs, out, resume)
    write_json(out / "comparison.json", figures)
    with atomic_file(out / "comparison.html") as draft:
        draft.write_text(comparison.page(figures), encoding="utf-8", errors="replace")

    rows = comparison.table(figures)
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    options.report(figures, as_json, [*lines, "", *comparison.notes(figures), f"Plots: {out / 'comparison.html'}"])
