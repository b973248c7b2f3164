"""A comparison as a table for the terminal, and as a page with plots."""

from pathlib import Path
from typing import Any

from bypath.evaluate.verdict import BASELINES, CONTROLS, LEAST_SEEDS
from bypath.report.pages import render
from bypath.report.plots import Plot, brief

SCORE = "held-out bits per byte"
HEADINGS = [
    *("Twin", "Bits/byte", "Spread", "vs dense", "vs control"),
    *("Active", "Stored", "Trained on", "FLOPs/token", "Cache B/token", "Decode tok/s"),
]


def finding(figures: dict[str, Any]) -> str:
    """The comparison in one sentence, about the best twin that is not the baseline."""
    others = {name: twin for name, twin in figures["twins"].items() if name != "dense"}
    if not others:
        return f"dense scores {figures['twins']['dense']['bits_per_byte']:.3f} bits per byte, with no twin beside it."
    winners = [name for name, twin in others.items() if twin["against"]["dense"]["verdict"] == "win"]
    name = min(winners or others, key=lambda name: others[name]["bits_per_byte"])
    gap, verdict = (others[name]["against"]["dense"][key] for key in ("gap", "verdict"))
    result = f"{name} needs {abs(gap):.1%} {'fewer' if gap < 0 else 'more'} bits per byte than dense"
    if figures["seeds"] < LEAST_SEEDS:
        return f"At best, {result}, but a verdict needs {LEAST_SEEDS} seeds."
    return {
        "win": f"Dense is beaten: {result}, over {figures['seeds']} seeds.",
        "tie": f"Nothing beats dense: at best, {result}, which is within the spread between seeds.",
        "loss": f"Dense wins: at best, {result}.",
        "unproven": f"Nothing is shown to beat dense: {result}, but its router does not work as it should.",
    }[verdict]


def table(figures: dict[str, Any]) -> list[list[str]]:
    """The headings, then a row for each twin."""
    rows = [HEADINGS]
    for name, twin in figures["twins"].items():
        verdicts = [twin["against"].get(baseline) for baseline in BASELINES]
        sizes = [twin["training"][key] for key in ("active_parameters", "parameters", "tokens")]
        costs = [twin[key] for key in ("flops_per_token", "cache_bytes_per_token", "decode_tokens_per_second")]
        spread = "-" if twin["spread"] is None else f"{twin['spread']:.4f}"
        gaps = [f"{each['gap']:+.1%} {each['verdict']}" if each else "-" for each in verdicts]
        rows.append([name, f"{twin['bits_per_byte']:.4f}", spread, *gaps, *map(brief, sizes + costs)])
    return rows


def source_table(figures: dict[str, Any]) -> list[list[str]]:
    """Dense's bits per byte on each source, and every other twin's gap to it. Empty if there is one source."""
    dense = figures["twins"]["dense"]["sources"]
    if len(dense) < 2:
        return []
    stems = [Path(source).stem for source in dense]
    rows = [["Twin", *(stems if len(set(stems)) == len(stems) else dense)]]
    rows.append(["dense", *(f"{score:.4f}" for score in dense.values())])
    for name, twin in figures["twins"].items():
        if name != "dense":
            own = twin["sources"]
            rows.append([name, *(f"{own[each] / dense[each] - 1:+.1%}" if each in own else "-" for each in dense)])
    return rows


def lines(figures: dict[str, Any]) -> list[str]:
    """For the terminal."""
    printed = []
    for rows in filter(None, (table(figures), source_table(figures))):
        widths = [max(map(len, column)) for column in zip(*rows)]
        printed += ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows] + [""]
    return [*printed, finding(figures), *notes(figures)]


def notes(figures: dict[str, Any]) -> list[str]:
    ((unit, amount),) = figures["budget"].items()
    budget = f"{brief(amount)} {'FLOPs' if unit == 'flops' else unit}"
    lines = [f"The budget was {budget} a model, on {figures['machine']['training']}. Fewer bits are better."]
    if figures["seeds"] >= LEAST_SEEDS:
        lines.append(f"The spread is the range over {figures['seeds']} seeds, and a gap inside it is a tie.")
    else:
        shown = "One seed shows no spread" if figures["seeds"] == 1 else "Two seeds show little of the spread"
        lines.append(f"{shown}, so a small gap may be luck. Add --seeds {LEAST_SEEDS} --resume to find out.")
    if "control" in figures["twins"]:
        lines.append("The control is a dense model with the FLOPs of depth. Routing pays only if it beats that too.")
    if CONTROLS[1] in figures["twins"]:
        lines.append(
            f"{CONTROLS[1]} has the other nearest number of layers, and the column is against the better of the two."
        )
    return lines + [line for name, twin in figures["twins"].items() if (line := _routing_note(name, twin))]


def page(figures: dict[str, Any]) -> str:
    runs = {name: twin["runs"] for name, twin in figures["twins"].items()}

    def curves(key: str) -> dict[str, Any]:
        return {
            name: [[(row[key], row["bits_per_byte"]) for row in run["training"]["curve"]] for run in seeds]
            for name, seeds in runs.items()
        }

    def against(key: str) -> dict[str, Any]:
        return {name: [[(run[key], run["bits_per_byte"])] for run in seeds] for name, seeds in runs.items()}

    speeds, caches = against("decode_tokens_per_second"), against("cache_bytes_per_token")
    plots = [
        Plot.of("Loss against time", "seconds of training steps", SCORE, curves("seconds")),
        Plot.of("Loss against FLOPs", "FLOPs of training", SCORE, curves("flops")),
        Plot.of("Quality against decode speed", "tokens decoded a second, int8", SCORE, speeds),
        Plot.of("Quality against cache size", "KV cache bytes a token, float32", SCORE, caches),
    ]
    words = {"finding": finding(figures), "notes": notes(figures), "data": figures["data"]}
    return render("comparison.html", table=table(figures), sources=source_table(figures), plots=plots, **words)


def _routing_note(name: str, twin: dict[str, Any]) -> str:
    if faults := twin["router_faults"]:
        return f"{name} cannot win, since its routing is broken ({faults[0]})."
    facts, runs = [], twin["runs"]
    if shares := [share for run in runs for share in run["realised_share"].values()]:
        facts.append(f"its routers ran {min(shares):.1%} to {max(shares):.1%} of tokens")
    if experts := len(runs[0]["expert_use"]):
        least = min(sum(map(bool, run["expert_use"])) for run in runs)
        facts.append(f"every run used at least {least} of {experts} experts")
    return f"{name}: {'; '.join(facts)}." if facts else ""
