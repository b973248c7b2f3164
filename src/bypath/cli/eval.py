"""`bypath eval`"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bypath.cli import options
from bypath.errors import UsageError, check_integer, log, require_extra

if TYPE_CHECKING:
    from bypath.engine.runtime import Runtime
    from bypath.evaluate.scoring import Example


PROGRESS_SECONDS = 20


@options.with_engine_flags
def evaluate(
    model: options.Model,
    engine: options.EngineOptions,
    after: Annotated[str | None, Argument(metavar="[AFTER]", help="A second model, to show before and after.")] = None,
    data: options.Data = None,
    columns: options.Columns = None,
    held_out: Annotated[bool, Option("--held-out", help="Score only what the model's run held out.")] = False,
    all_tokens: Annotated[bool, Option("--all-tokens", help="Of conversations too, and not only answers.")] = False,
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

        def run(name: str, own: options.EngineOptions) -> dict[str, Any]:
            scorer = BypathLM(name, backend=None if own["device"] == "cpu" else "torch", **own)
            return run_tasks(scorer, tasks, include_path or [], limit, num_fewshot, chat)

        return _report(model, after, engine, run, task_lines, as_json)
    if include_path or chat or limit is not None or num_fewshot is not None:
        raise UsageError("--include-path, --limit, --num-fewshot and --chat are for --tasks. Name a task.")

    from bypath.checkpoint.source import open_source
    from bypath.data.sources import find_sources
    from bypath.data.survey import survey
    from bypath.engine.adapters import with_lent_template
    from bypath.engine.runtime import Runtime
    from bypath.evaluate.held_out import held_out_text, whole_text
    from bypath.evaluate.scoring import examples_of, score_examples

    if windows is not None:
        check_integer("--windows", windows)
    folders = {name: open_source(name) for name in (model, after or model)}
    last = with_lent_template(folders[after or model], engine["adapters"])
    if held_out or not data:
        # The run that held text out is the adapter's, if one is given. Its experts are called NAME/EXPERT.
        expert, named = engine["expert"], {name.casefold(): path for name, path in engine["adapters"].items()}
        if expert and (
            name := max(
                filter(lambda each: f"{expert}/".casefold().startswith(f"{each}/"), named), key=len, default=None
            )
        ):
            last, expert = last.under(Path(named[name]).expanduser()), expert[len(name) + 1 :]
        scored = held_out_text(last, data or [], columns or [], expert)
    else:
        scored = whole_text(survey(find_sources(data, columns or [], last)))
    scored = scored._replace(conversations=None) if all_tokens else scored

    def score(name: str, own: options.EngineOptions) -> dict[str, Any]:
        with closing(Runtime(folders[name], **own)) as runtime:
            examples = islice(examples_of(runtime, scored, context, prompt_tokens), windows)
            figures = score_examples(runtime, _with_progress(examples, scored.characters, runtime), prompt_tokens)
        return figures | {"scored": "answers" if scored.conversations else "text"}

    _report(model, after, engine, score, _lines, as_json)


def _report(
    model: str,
    after: str | None,
    engine: options.EngineOptions,
    score: Callable[[str, options.EngineOptions], dict[str, Any]],
    lines: Callable[[dict[str, Any]], list[str]],
    as_json: bool,
) -> None:
    """Of two models, only the second gets --adapter and --expert."""
    if after is None:
        return options.report(figures := score(model, engine), as_json, lines(figures))
    first, second = score(model, engine | {"adapters": {}, "expert": None}), score(after, engine)
    both, printed = (
        {"before": first, "after": second},
        [f"Before: {model}", *lines(first), "", f"After: {after}", *lines(second)],
    )
    if "bits_per_byte" not in first:
        return options.report(both, as_json, printed)
    change = second["bits_per_byte"] / first["bits_per_byte"] - 1
    said = f"From {first['bits_per_byte']:.4f} to {second['bits_per_byte']:.4f} bits per byte: {change:+.1%}."
    options.report(both | {"change": change}, as_json, [*printed, "", said])


def _with_progress(examples: Iterable["Example"], characters: float, runtime: "Runtime") -> Iterator["Example"]:
    read, shown = 0, time.monotonic()
    for example in examples:
        if time.monotonic() - shown > PROGRESS_SECONDS:
            log.info(f"Scored about {min(1, read / characters):.0%} of the text.")
            shown = time.monotonic()
        read += len(runtime.encoder.tokenizer.decode(example.prompt + example.continuation, skip_special_tokens=False))
        yield example


def _lines(figures: dict[str, Any]) -> list[str]:
    lines = [
        f"{figures['bits_per_byte']:.4f} bits per byte, perplexity {figures['perplexity']:,.2f}, "
        f"over {figures['tokens']:,} tokens{' of answers' * (figures['scored'] == 'answers')}",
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
    if use := figures["adapter_use"]:
        lines.append("Adapters: " + ", ".join(f"{name} {share:.0%}" for name, share in sorted(use.items())))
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
