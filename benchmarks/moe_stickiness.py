"""What stickiness costs in KL and saves in reads, for each kind of text at half the experts, and at other budgets."""

import argparse
import statistics
from pathlib import Path

from common import MOE, THREADS, add_text_arguments, print_row, text_samples

from bypath.engine.runtime import Runtime
from bypath.evaluate.stickiness import bytes_read_decoding, summed_kl

PROMPT, ANSWER = 128, 128
BUDGETS, STICKINESSES = (0.25, 0.5, 0.75), (0, 0.1, 0.2, 0.3)


def measure(runtime, windows, stickiness):
    """The KL in nats, and the MB of experts that decoding reads, for each token."""
    runtime.stickiness = stickiness
    kl = statistics.fmean(summed_kl(runtime, window, PROMPT) / ANSWER for window in windows) if stickiness else 0
    read = statistics.fmean(bytes_read_decoding(runtime, window, PROMPT, stickiness) for window in windows)
    return kl, read / (ANSWER - 1) / 1e6


def plot(curves, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    for (share, points), marker in zip(curves.items(), "os^"):
        axes.plot(
            [read for _, read in points], [kl for kl, _ in points], marker=marker, label=f"{share:.0%} of the experts"
        )
        for stickiness, (kl, read) in zip(STICKINESSES, points):
            axes.annotate(stickiness, (read, kl), xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="MB of experts read for each decoded token", ylabel="KL from the exact model, in nats", xlim=0)
    axes.legend(title="In memory; points are stickinesses")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_arguments(parser, windows=4)
    parser.add_argument("--model", default=MOE)
    parser.add_argument("--plot", type=Path, help="also measure every budget, on one window of each text")
    arguments = parser.parse_args()
    whole = Runtime(arguments.model, threads=THREADS)
    layout, samples = whole.backend.runner.model.layout, text_samples(whole.folder, arguments, PROMPT + ANSWER)

    def bounded(share):
        return Runtime(
            arguments.model, threads=THREADS, expert_bytes=int(share * layout.expert_count) * layout.expert_bytes
        )

    half, slot = bounded(0.5), len(whole.spec.ffns("token_moe")) * layout.expert_bytes / 1e6
    print_row("Text", "KL at 0.2", "Loads for a token and layer, exact", "At 0.2", "Bytes, of exact")
    for name, windows in samples.items():
        (_, exact), (kl, sticky) = (measure(half, windows, stickiness) for stickiness in (0, 0.2))
        print_row(name, f"{kl:.3f}", f"{exact / slot:.2f}", f"{sticky / slot:.2f}", f"{sticky / exact:.0%}")
    if arguments.plot:
        firsts, curves = [windows[0] for windows in samples.values()], {}
        for share in BUDGETS:
            runtime = bounded(share)
            curves[share] = [measure(runtime, firsts, stickiness) for stickiness in STICKINESSES]
            print_row(f"{share:.0%}", *(f"{kl:.3f}, {read:.0f} MB" for kl, read in curves[share]))
        plot(curves, arguments.plot)
