"""`bypath export`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from bypath.cli import options


def export(
    model: options.Model,
    kind: Annotated[str, Option("--format", help="hf for a transformers folder, or gguf for llama.cpp.")],
    out: Annotated[Path, Option(help="The folder, or the GGUF file.")],
    prompt: Annotated[str | None, Option(help="The text that chooses the plan. Default: an empty one.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt through the chat template.")] = False,
    precision: Annotated[str | None, Option(help="f32 or f16. Default: f32 for hf, and f16 for gguf.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Fold one plan into a stock dense model."""
    from bypath.export import run

    figures = run.export(model, kind.lower(), out, prompt, chat, precision)
    options.report(
        figures, as_json, [f"Saved {out}: a dense {figures['model_type']} of {figures['parameters']:,} parameters."]
    )
