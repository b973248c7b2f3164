"""A comparison as a table for the terminal, and as a page with plots."""

from typing import Any

from bypath.evaluate.verdict import BASELINES
from bypath.report.pages import render
from bypath.report.plots import Plot, brief

SCORE = "held-out bits per byte"
HEADINGS = [
    *("Twin", "Bits/byte", "Spread", "vs dense", "vs control"),
    *("Active", "Stored", "Trained on", "FLOPs/token", "Cache B/token", "Decode tok/s"),
]


def table(figures: dict[str, Any]) -> list[list[str]]:
    """The headings, then a row for each twin."""
    rows = [HEADINGS]
    for name, twin in figures["twins"].items():
        verdicts = [twin["against"].get(baseline) for baseline in BASELINES]
        sizes = [twin["training"][key] for key in ("active_parameters", "parameters", "tokens")]
        costs = [twin[key] for key in ("flops_per_token", "cache_bytes_per_token", "decode_tokens_per_second")]
        rows.append(
            [
                name,
                f"{twin['bits_per_byte']:.4f}",
                "-" if twin["spread"] is None else f"{twin['spread']:.4f}",
                *(f"{each['gap']:+.1%} {each['verdict']}" if each else "-" for each in verdicts),
                *map(brief, sizes + costs),
            ]
        )
    return rows


def notes(figures: dict[str, Any]) -> list[str]:
    ((unit, amount),) = figures["budget"].items()
    lines = [f"Each model trained for {amount:,g} {unit} on {figures['machine']['training']}. Fewer bits are better."]
    if figures["seeds"] > 1:
        lines.append(f"The spread is the range over {figures['seeds']} seeds, and a gap inside it is a tie.")
    else:
        lines.append("One seed shows no spread, so a small gap may be luck. Add --seeds 3 --resume to find out.")
    if "control" in figures["twins"]:
        lines.append("The control is a dense model with the FLOPs of depth. Routing pays only if it beats that too.")
    return lines + [line for name, twin in figures["twins"].items() if (line := _routing_note(name, twin["runs"]))]


def page(figures: dict[str, Any]) -> str:
    runs = {name: twin["runs"] for name, twin in figures["twins"].items()}

    def curves(key: str) -> dict[str, Any]:
        return {
            name: [[(row[key], row["bits_per_byte"]) for row in run["training"]["curve"]] for run in seeds]
            for name, seeds in runs.items()
        }

    def against(key: str) -> dict[str, Any]:
        return {name: [[(run[key], run["bits_per_byte"])] for run in seeds] for name, seeds in runs.items()}

    plots = [
        Plot.of("Loss against time", "seconds of training", SCORE, curves("seconds")),
        Plot.of("Loss against FLOPs", "FLOPs of training", SCORE, curves("flops")),
        Plot.of("Quality against decode speed", "tokens a second, int8", SCORE, against("decode_tokens_per_second")),
        Plot.of("Quality against cache size", "bytes a token, float32", SCORE, against("cache_bytes_per_token")),
    ]
    return render("comparison.html", table=table(figures), notes=notes(figures), plots=plots, data=figures["data"])


def _routing_note(name: str, runs: list[dict[str, Any]]) -> str:
    facts = []
    if shares := [share for run in runs for share in run["realised_share"].values()]:
        facts.append(f"its routers ran {min(shares):.1%} to {max(shares):.1%} of tokens")
    if experts := len(runs[0]["expert_use"]):
        facts.append(
            f"every run used at least {min(sum(map(bool, run['expert_use'])) for run in runs)} of {experts} experts"
        )
    return f"{name}: {'; '.join(facts)}." if facts else ""
