"""`bypath convert`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from bypath.cli import options


def convert(
    model: options.Model,
    out: Annotated[Path, Option(help="The folder for the converted model.")],
    ffn: Annotated[
        float | None, Option(metavar="SHARE", help="The share of the FFN weights that a step reads.")
    ] = None,
    depth: Annotated[float | None, Option(metavar="SHARE", help="The share of the blocks that a token runs.")] = None,
    data: options.CalibrationData = None,
    columns: options.Columns = None,
    heal_minutes: Annotated[float, Option(help="Distil from the dense model for this long.")] = 0,
    even: Annotated[
        bool, Option("--even", help="Give every layer the same FFN share, as export needs to save.")
    ] = False,
    routers: Annotated[bool, Option("--routers", help="Let each token choose, instead of dropping layers.")] = False,
    rank: Annotated[int | None, Option(help="Of corrections and bypasses; 0 for none. Default: by the width.")] = None,
    calibration_tokens: Annotated[int, Option(help="How much of the text to measure neurons and layers on.")] = 8192,
    seed: Annotated[int, Option(help="For the sample of the text, and for healing.")] = 0,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Make a pretrained dense model routed, and show what that cost."""
    from bypath.convert import run
    from bypath.convert.recipe import Recipe

    recipe = Recipe(
        ffn, depth, data or (), columns or (), heal_minutes, even, routers, rank, calibration_tokens, seed, device
    )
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
    depth, ffn, prompt, answer = (
        figures[key] for key in ("depth_share", "ffn_share", "prompt_tokens", "answer_tokens")
    )
    return [
        f"A decoding step runs {depth:.0%} of the blocks, and reads {ffn:.0%} of their FFNs.",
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
