"""What each weight format costs: its size, and its added loss and KL from the f32 model."""

from pathlib import Path

import numpy as np
from harness import SMALL, WINDOW, Table, logprobs, mean_kl, mean_loss, new_parser, open_runtime, text_windows

FORMATS = ["int8r", "int8", "int6", "int5", "int4", "int4-calibrated"]


def score(runtimes, window):
    """For each runtime, its loss and its KL from the first."""
    found = [logprobs(runtime, window) for runtime in runtimes]
    return [(mean_loss(each, window), mean_kl(found[0], each)) for each in found]


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--text", type=Path, required=True, help="to score")
    parser.add_argument("--calibration", type=Path, required=True, help="text for `bypath quantize`")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--weights", nargs="+", default=FORMATS)
    parser.add_argument("--windows", type=int, default=16)
    arguments = parser.parse_args()
    runtimes = {
        each: open_runtime(arguments.model, each, arguments.calibration) for each in ["f32", *arguments.weights]
    }
    windows = text_windows(arguments.model, arguments.text.read_text("utf-8"), arguments.windows, WINDOW)
    means = np.mean([score(runtimes.values(), window) for window in windows], 0)
    table = Table("formats", arguments, "Weights", "MB", "Perplexity", "Added loss", "KL")
    for (name, runtime), (loss, kl) in zip(runtimes.items(), means):
        size, added = runtime.backend.weight_bytes.total, loss - means[0, 0]
        cells = name, f"{size / 1e6:,.0f}", f"{np.exp(loss):.2f}", f"{added:.3f}", f"{kl:.3f}"
        table.add(*cells, bytes=size, loss=loss, kl=kl)
    table.save()
