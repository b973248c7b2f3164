"""`bypath inspect`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from bypath.cli import options
from bypath.errors import UsageError

if TYPE_CHECKING:
    from bypath.engine.runtime import Runtime

Shown = tuple[dict[str, Any], str, list[str]]  # the figures, the page, and the lines for the terminal
SAMPLE_PROMPTS = [
    "The ferry left at dawn, and nobody on the quay waved.",
    "def median(values):\n    ordered = sorted(values)",
    "A crate holds 24 jars. How many jars are in 7 crates?",
    "Basalt is a dark rock that forms when lava cools quickly.",
    "Le marché ouvre le samedi, près de la vieille église.",
]


@options.with_engine_flags
def inspect(
    model: options.Model,
    engine: options.EngineOptions,
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
    prompt: Annotated[
        list[str] | None, Option(help="The text to show. Repeat it to compare its routes with other prompts'.")
    ] = None,
    data: Annotated[
        list[str] | None, Option(metavar="PATH", help="Or a corpus, to show what each file uses; repeatable.")
    ] = None,
    columns: options.Columns = None,
    windows: Annotated[int, Option(help="With --data, the most windows or conversations of each file.")] = 64,
    chat: Annotated[bool, Option("--chat", help="Put each prompt through the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(help="Show this much of the greedy continuation too.")] = 32,
    as_json: options.AsJson = False,
) -> None:
    """Draw what the routers do with a prompt or a corpus, as one HTML page."""
    from bypath.checkpoint.source import model_name
    from bypath.engine.runtime import Runtime
    from bypath.outputs import claimed_file
    from bypath.report.pages import is_our_page

    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UsageError(f"--out must name a file that ends in .html, not {out}.")
    if bool(prompt) == bool(data) or (data and chat) or (prompt and columns):
        raise UsageError("Give either --prompt, which may have --chat, or --data, which may have --column.")
    with claimed_file(out, [model, *(data or ())], may_replace=is_our_page) as temp_path:
        runtime, name = Runtime(model, **engine), model_name(model)
        if prompt:
            figures, text, lines = _of_prompts(runtime, name, prompt, chat, max_new_tokens)
        else:
            figures, text, lines = _of_corpus(runtime, name, data or [], columns or [], windows)
        temp_path.write_text(text, encoding="utf-8", errors="backslashreplace")
    options.report(figures, as_json, [*lines, f"Wrote {out}."])


def _of_prompts(runtime: "Runtime", name: str, prompts: list[str], chat: bool, max_new_tokens: int) -> Shown:
    from bypath.checkpoint.tokenizer import token_spellings
    from bypath.evaluate.trace import trace
    from bypath.report.routing import page, summary, twin_costs

    encoder = runtime.encoder

    def ids(text: str) -> list[int]:
        return encoder.chat([{"role": "user", "content": text}]) if chat else list(encoder.encode(text))

    has_plan = runtime.spec.planned_experts or runtime.spec.ffns("neuron_pool")
    samples = SAMPLE_PROMPTS if len(prompts) == 1 and has_plan else []
    samples = [text for text in samples if len(text.encode()) < runtime.context]
    added = [ids(text)[: runtime.context - 1] for text in samples]  # a chat template lengthens them
    figures = trace(runtime, [*map(ids, prompts), *added], max_new_tokens)
    text = page(figures, runtime.spec, token_spellings(encoder.tokenizer), name, prompts + samples)
    lines = [f"{label}: {used / twin:.0%} of the dense twin's" for label, (used, twin) in twin_costs(figures).items()]
    return figures, text, [summary(figures, runtime.spec), *lines]


def _of_corpus(runtime: "Runtime", name: str, data: list[str], columns: list[str], windows: int) -> Shown:
    from bypath.data.sources import find_sources
    from bypath.data.survey import survey
    from bypath.evaluate.corpus_use import corpus_use
    from bypath.report.corpus import lines, page

    figures = corpus_use(runtime, survey(find_sources(data, columns, runtime.folder)), windows)
    return figures, page(figures, runtime.spec, name), lines(figures, runtime.spec)
