"""`bypath eval`"""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bypath.cli import options

if TYPE_CHECKING:
    from bypath.data.sources import Piece

log = logging.getLogger("bypath")

PROGRESS_SECONDS = 20


def evaluate(
    model: options.Model,
    data: options.Data = None,
    columns: options.Columns = None,
    held_out: Annotated[bool, Option("--held-out", help="Score only what train holds out by default.")] = False,
    prompt_tokens: Annotated[int, Option(help="The unscored tokens that start each window.")] = 32,
    context: Annotated[int | None, Option(help="The tokens in a window. Default: 512, or the model's limit.")] = None,
    windows: Annotated[int | None, Option(help="Stop after this many windows.")] = None,
    weights: options.Weights = "f32",
    threads: options.Threads = None,
    share: options.Share = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a model causally, and show the compute that it used."""
    from bypath.checkpoint.source import find_folder
    from bypath.data.corpus import HELD_OUT_SHARE, survey
    from bypath.data.sources import find_sources
    from bypath.engine.runtime import Runtime
    from bypath.evaluate.scoring import WINDOW_TOKENS, score_text

    folder = find_folder(model)
    found = survey(find_sources(data or [], columns or [], folder))
    runtime = Runtime(folder, weights, threads, context, share=share)
    portion = HELD_OUT_SHARE if held_out or not data else 1.0
    pieces = _with_progress(found.pieces(portion, held_out=True), portion * sum(found.characters))
    figures = score_text(runtime, pieces, context or min(WINDOW_TOKENS, runtime.context), prompt_tokens, windows)
    options.report(figures, as_json, _lines(figures))


def _with_progress(pieces: Iterable["Piece"], characters: float) -> Iterator["Piece"]:
    read, shown = 0, time.monotonic()
    for piece in pieces:
        if time.monotonic() - shown > PROGRESS_SECONDS:
            log.info(f"Scored {read / characters:.0%} of the text.")
            shown = time.monotonic()
        read += len(piece.text)
        yield piece


def _lines(figures: dict[str, Any]) -> list[str]:
    lines = [
        f"{figures['bits_per_byte']:.4f} bits per byte, perplexity {figures['perplexity']:,.2f}, "
        f"over {figures['tokens']:,} tokens",
        "",
        f"{'For each token':<16}{'used':>16}{'dense':>16}{'saved':>8}",
    ]
    for label, name in (("FLOPs", "flops"), ("Cache bytes", "cache_bytes")):
        used, dense = figures[f"{name}_per_token"], figures[f"dense_{name}_per_token"]
        lines.append(f"{label:<16}{used:>16,.0f}{dense:>16,.0f}{1 - used / dense:>8.0%}")
    lines.append("Dense is this model with every block and every expert running.")
    if shares := figures["realised_share"]:
        lines.append("Realised share: " + ", ".join(f"layer {layer} {share:.1%}" for layer, share in shares.items()))
    if use := figures["expert_use"]:
        lines.append(f"Experts: {round(sum(use))} of {len(use)} in each plan, {sum(map(bool, use))} used in all")
    return lines
