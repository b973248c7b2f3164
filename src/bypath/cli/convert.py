"""`bypath convert`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from bypath.cli import options
from bypath.errors import require_extra


def convert(
    model: options.Model,
    out: Annotated[Path, Option(help="The folder for the converted model.")],
    depth: Annotated[float, Option(metavar="SHARE", help="The share of the blocks that a token runs.")],
    data: options.CalibrationData = None,
    columns: options.Columns = None,
    heal_minutes: Annotated[float, Option(help="Distil from the dense model for this long.")] = 0,
    routers: Annotated[bool, Option("--routers", help="Let each token choose, instead of dropping layers.")] = False,
    rank: Annotated[int | None, Option(help="Of the bypasses; 0 for none. Default: by the width.")] = None,
    calibration_tokens: Annotated[int, Option(help="How much of the text to measure the layers on.")] = 8192,
    seed: Annotated[int, Option(help="For the sample of the text, and for healing.")] = 0,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Have a pretrained dense model skip layers, and show what that cost."""
    require_extra("train", "bypath convert")
    from bypath.convert import run
    from bypath.convert.recipe import Recipe

    recipe = Recipe(depth, data or (), columns or (), heal_minutes, routers, rank, calibration_tokens, seed, device)
    figures = run.convert(model, recipe, out)
    options.report(figures, as_json, _lines(figures, "your data" if data else "the dense model's own text"))


def _lines(figures: dict[str, Any], text: str) -> list[str]:
    rows = [
        ("Held-out loss", "loss", 1, ".3f"),
        (f"  in the last {figures['prompt_tokens']} tokens", "late_loss", 1, ".3f"),
        ("Decoding, tokens/s", "decode_tokens_per_second", 1, ",.1f"),
        ("First token, ms", "first_token_seconds", 1e3, ",.0f"),
        ("Read in a step, MB", "step_bytes", 1e-6, ",.1f"),
        ("Memory, MB", "resident_bytes", 1e-6, ",.1f"),
    ]
    depth, prompt, answer = (figures[key] for key in ("depth_share", "prompt_tokens", "answer_tokens"))
    return [
        f"A decoding step runs {depth:.0%} of the blocks.",
        "",
        f"{'':<26}{'dense, int8':>14}{'converted':>14}{'dense, int4':>14}",
        *(
            f"{label:<26}" + "".join(f"{figures[name][key] * unit:>14{form}}" for name in ("before", "after", "int4"))
            for label, key, unit, form in rows
        ),
        f"On {text}: {figures['windows']} x ({prompt} of prompt + {answer}) tokens.",
        "",
        *figures["verdicts"],
    ]
