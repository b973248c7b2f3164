"""`bypath quantize`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from bypath.cli import options
from bypath.errors import require_extra


def quantize(
    model: options.Model,
    weights: Annotated[str, Option(help="int4, int5 or int6.")],
    out: Annotated[Path, Option(help="The folder for the quantised model.")],
    data: options.CalibrationData = None,
    columns: options.Columns = None,
    calibration_tokens: Annotated[int, Option(help="How much of the text to fit the weights to.")] = 16384,
    seed: Annotated[int, Option(help="For the sample of the text.")] = 0,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Store a model in fewer bits, calibrated on text, and show what that cost."""
    require_extra("train", "bypath quantize")
    from bypath.quantize import run

    options.set_torch_threads(threads)
    figures = run.quantize(model, weights, out, data or (), columns or (), calibration_tokens, seed)
    text = "your data" if data else "the model's own text"
    lines = [
        f"Size        {figures['bytes'] / 1e6:,.1f} MB, {figures['bits_per_weight']:.2f} bits a weight",
        f"KL          {figures['kl']:.4f} nats from the original",
        f"Perplexity  {figures['perplexity']:,.2f}, against the original's {figures['original_perplexity']:,.2f}",
        f"On {figures['held_out_tokens']:,} tokens of {text} that it was not calibrated on.",
    ]
    options.report(figures, as_json, lines)
