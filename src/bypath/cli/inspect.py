"""`bypath inspect`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from bypath.cli import options
from bypath.errors import UsageError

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
    prompt: Annotated[list[str], Option(help="The text to show. Repeat it to compare its routes with other prompts'.")],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")],
    chat: Annotated[bool, Option("--chat", help="Put each prompt through the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(help="Show this much of the greedy continuation too.")] = 32,
    as_json: options.AsJson = False,
) -> None:
    """Draw what the routers do with a prompt, as one HTML page."""
    from bypath.checkpoint.source import model_name
    from bypath.checkpoint.tokenizer import token_spellings
    from bypath.engine.runtime import Runtime
    from bypath.evaluate.trace import trace
    from bypath.outputs import claimed_file
    from bypath.report.pages import is_our_page
    from bypath.report.routing import page, summary, twin_costs

    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UsageError(f"--out must name a file that ends in .html, not {out}.")
    with claimed_file(out, [model], may_replace=is_our_page) as temp_path:
        runtime = Runtime(model, **engine)
        encoder = runtime.encoder

        def ids(text: str) -> list[int]:
            return encoder.chat([{"role": "user", "content": text}]) if chat else list(encoder.encode(text))

        has_plan = runtime.spec.planned_experts or runtime.spec.ffns("neuron_pool")
        samples = SAMPLE_PROMPTS if len(prompt) == 1 and has_plan else []
        samples = [text for text in samples if len(text.encode()) < runtime.context]
        added = [ids(text)[: runtime.context - 1] for text in samples]  # a chat template lengthens them
        figures = trace(runtime, [*map(ids, prompt), *added], max_new_tokens)
        text = page(figures, runtime.spec, token_spellings(encoder.tokenizer), model_name(model), prompt + samples)
        temp_path.write_text(text, encoding="utf-8", errors="backslashreplace")
    lines = [f"{label}: {used / twin:.0%} of the dense twin's" for label, (used, twin) in twin_costs(figures).items()]
    options.report(figures, as_json, [summary(figures, runtime.spec), *lines, f"Wrote {out}."])
