"""What a corpus uses of a model, by file: as tables for a page, and as lines for the terminal."""

from typing import Any, NamedTuple

from bypath.report.pages import render
from bypath.spec import ModelSpec

SHOWN = 3  # of a file's most used, at the terminal


class Table(NamedTuple):
    title: str
    meaning: str
    columns: list[str]
    shares: dict[str, list[float]]  # by file


def tables(figures: dict[str, Any], spec: ModelSpec) -> list[Table]:
    files = figures["files"]
    adapters = sorted({name for use in files.values() for name in use["adapters"]})
    by_plan, by_token = "The share of a file's windows that ran each.", "The share of a file's tokens that ran each."
    skippable = [at for at, layer in enumerate(spec.layers) if layer.routed or layer.dropped]

    def table(title: str, meaning: str, columns: Any, shares: Any) -> Table:
        return Table(title, meaning, [*map(str, columns)], {name: shares(use) for name, use in files.items()})

    found = [
        table("Adapters", by_plan, adapters, lambda use: [use["adapters"].get(name, 0) for name in adapters]),
        table("The plan's experts", by_plan, range(spec.planned_experts), lambda use: use["experts"]),
        table("Layers that can be skipped", by_token, skippable, lambda use: [use["blocks"][at] for at in skippable]),
        *(
            table(
                f"Experts of layer {at}", by_token, range(ffn.experts), lambda use, at=at: use["token_experts"][str(at)]
            )
            for at, ffn in spec.ffns("token_moe").items()
        ),
    ]
    return [each for each in found if each.columns]


def page(figures: dict[str, Any], spec: ModelSpec, name: str) -> str:
    return render("corpus.html", name=name, files=figures["files"], tables=tables(figures, spec))


def lines(figures: dict[str, Any], spec: ModelSpec) -> list[str]:
    """Of a model with experts in every layer, only the first tables. The page has them all."""
    printed = []
    for name, use in figures["files"].items():
        printed.append(
            f"{name}: {use['tokens']:,} tokens ran {sum(use['blocks']):.1f} of {len(spec.layers)} layers each"
        )
        for table in tables(figures, spec)[:SHOWN]:
            most = sorted(zip(table.columns, table.shares[name]), key=lambda pair: -pair[1])[:SHOWN]
            printed.append(f"  {table.title}: " + ", ".join(f"{column} {share:.0%}" for column, share in most if share))
    return printed
