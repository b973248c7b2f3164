"""`bypath eval`"""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bypath.cli import options
from bypath.errors import UsageError, log, require_extra

if TYPE_CHECKING:
    from bypath.data.sources import Piece


PROGRESS_SECONDS = 20


@options.with_engine_flags
def evaluate(
    model: options.Model,
    engine: options.EngineOptions,
    data: options.Data = None,
    columns: options.Columns = None,
    held_out: Annotated[bool, Option("--held-out", help="Score only what the model's run held out.")] = False,
    prompt_tokens: Annotated[int, Option(help="The unscored tokens that start each window.")] = 32,
    context: Annotated[int | None, Option(help="The tokens in a window. Default: 512, or the model's limit.")] = None,
    windows: Annotated[int | None, Option(help="Stop after this many windows.")] = None,
    tasks: Annotated[
        list[str] | None,
        Option(help="lm-eval's tasks instead of --data: names or YAML files, with commas or repeated."),
    ] = None,
    include_path: Annotated[list[Path] | None, Option(help="A folder of further tasks; repeatable.")] = None,
    limit: Annotated[int | None, Option(help="Only this many items of each task.")] = None,
    num_fewshot: Annotated[int | None, Option(help="Examples before each item. Default: the task's.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put each item through the chat template.")] = False,
    weights: Annotated[str, Option(help="Any format that generate takes.")] = "f32",
    as_json: options.AsJson = False,
) -> None:
    """Score a model causally, and show the compute that it used."""
    if tasks:
        if data or columns or held_out or windows is not None:
            raise UsageError("--tasks cannot go with --data, --column, --held-out or --windows. Run them separately.")
        require_extra("eval")
        from bypath.evaluate.adapter import BypathLM
        from bypath.evaluate.tasks import run_tasks, task_lines

        scorer = BypathLM(model, backend=None if engine["device"] == "cpu" else "torch", **engine)
        figures = run_tasks(scorer, tasks, include_path or [], limit, num_fewshot, chat)
        return options.report(figures, as_json, task_lines(figures))
    if include_path or chat or limit is not None or num_fewshot is not None:
        raise UsageError("--include-path, --limit, --num-fewshot and --chat are for --tasks. Name a task.")

    from bypath.checkpoint.source import open_source
    from bypath.data.sources import find_sources
    from bypath.data.survey import survey
    from bypath.engine.runtime import Runtime
    from bypath.evaluate.held_out import held_out_text
    from bypath.evaluate.scoring import WINDOW_TOKENS, score_text

    folder = open_source(model)
    if held_out or not data:
        pieces = _with_progress(*held_out_text(folder, data or [], columns or []))
    else:
        found = survey(find_sources(data, columns or [], folder))
        pieces = _with_progress(found.pieces(1.0, held_out=True), sum(found.characters))
    runtime = Runtime(folder, **engine)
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
        f"{'For each token':<16}{'used':>16}{'dense twin':>16}{'saved':>8}",
    ]
    for label, name, twin in (("FLOPs", "flops", "twin_flops"), ("KV cache bytes", "cache_bytes", "dense_cache_bytes")):
        used, dense = figures[f"{name}_per_token"], figures[f"{twin}_per_token"]
        lines.append(f"{label:<16}{used:>16,.0f}{dense:>16,.0f}{1 - used / dense:>8.0%}")
    lines.append("The twin runs every block, with an FFN as wide as the experts that a token runs here.")
    if shares := figures["realised_share"]:
        lines.append("Realised share: " + ", ".join(f"layer {layer} {share:.1%}" for layer, share in shares.items()))
    if use := figures["expert_use"]:
        lines.append(f"Experts: {round(sum(use))} of {len(use)} in each plan, {sum(map(bool, use))} used in all")
    return lines + (_stickiness_lines(figures) if "kl" in figures else [])


def _stickiness_lines(figures: dict[str, Any]) -> list[str]:
    kl = f"Stickiness: KL {figures['kl']:.4f} nats from the exact model, over {figures['kl_windows']} windows."
    sticky, exact = figures["decode_expert_bytes_per_token"], figures["exact_decode_expert_bytes_per_token"]
    if not exact:
        return [kl, "Every expert stayed in memory, so it saved no reads. Set --expert-mb to see what it would."]
    return [
        kl,
        f"Decoding read {sticky / 1e6:,.2f} MB of experts a token, against {exact / 1e6:,.2f} MB when exact: "
        f"{1 - sticky / exact:.0%} saved, over {figures['decoded_windows']} windows.",
    ]
