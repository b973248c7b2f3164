"""`bypath export`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from bypath.cli import options
from bypath.errors import require_extra

FORMAT_HELP = (
    "hf for a stock transformers model; gguf for llama.cpp; standalone for a routed model with its own code; "
    "qmod or slmoe for the reference formats."
)


def export(
    model: options.Model,
    kind: Annotated[str, Option("--format", help=FORMAT_HELP)],
    out: Annotated[Path, Option(help="The folder, or the GGUF file.")],
    prompt: Annotated[str | None, Option(help="The text that chooses the plan. Default: an empty one.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt through the chat template.")] = False,
    precision: Annotated[
        str | None, Option(help="f32 or f16; for gguf also q8_0 or q4_0. Default: f16 for gguf, else f32.")
    ] = None,
    adapter: Annotated[Path | None, Option(metavar="DIR", help="Merge this adapter into the model.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a model in a form that runs without Bypath."""
    require_extra("train", "bypath export")
    from bypath.export import run

    figures = run.export(model, kind.lower(), out, prompt, chat, precision, adapter)
    what = ("dense " if figures["dense"] else "") + figures["model_type"]
    options.report(
        figures,
        as_json,
        [f"Saved {out}: a {what} model of {figures['parameters']:,} parameters, in {figures['precision']}."],
    )
