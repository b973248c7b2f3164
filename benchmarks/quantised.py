"""Each weight format, and any folders that `bypath quantize` wrote: loss and KL against f32, and decoding speed."""

import argparse
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from common import SMALL, THREADS, interleaved, mean_kl, median, print_row, random_prompts, text_windows

from bypath.data.corpus import PROMPT_TOKENS
from bypath.engine.runtime import Runtime
from bypath.evaluate.scoring import WINDOW_TOKENS
from bypath.evaluate.speed import read_bandwidth, time_requests
from bypath.evaluate.stickiness import FullScoring

PROMPT, STEPS = 128, 32


def scored(runtime, window):
    runtime.finish([request := FullScoring(window[:PROMPT_TOKENS], window[PROMPT_TOKENS:])])
    return np.stack(request.distributions), -statistics.fmean(request.logprobs)


def quality(model, runtimes, text, count):
    exact, found = Runtime(model, "f32", THREADS), {name: [] for name in runtimes}
    for window in text_windows(exact.folder, text, count, WINDOW_TOKENS).tolist():
        wanted, exact_loss = scored(exact, window)
        for name, runtime in runtimes.items():
            ours, loss = scored(runtime, window)
            found[name].append((loss - exact_loss, mean_kl(wanted, ours)))
    print_row("Weights", "MB", "Added loss", "KL")
    for name, runtime in runtimes.items():
        print_row(
            name, f"{runtime.backend.weight_bytes.total / 1e6:.0f}", *(f"{x:.3f}" for x in np.mean(found[name], 0))
        )


def speed(runtimes, rounds):
    prompts = random_prompts(1, PROMPT, next(iter(runtimes.values())).spec.vocab)
    contenders = {name: partial(time_requests, runtime, prompts, STEPS) for name, runtime in runtimes.items()}
    runs = interleaved(contenders | {"memory": partial(read_bandwidth, THREADS)}, rounds)
    print_row(
        "Weights",
        "Prefill",
        "Decode",
        f"Of the best read of memory, {statistics.median(runs['memory']) / 1e9:.0f} GB/s",
    )
    for name in runtimes:
        share = statistics.median([run.step_bytes * run.decode / rate for run, rate in zip(runs[name], runs["memory"])])
        print_row(name, f"{median(runs[name], 'prefill'):.0f}", f"{median(runs[name], 'decode'):.1f}", f"{share:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", nargs="+", help="formats, or quantised folders")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--text", type=Path, help="WikiText-2's wiki.test.raw; without it, speed is measured instead")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    runtimes = {
        each: Runtime(each, threads=THREADS) if Path(each).is_dir() else Runtime(arguments.model, each, THREADS)
        for each in arguments.weights
    }
    if arguments.text:
        quality(arguments.model, runtimes, arguments.text, arguments.windows)
    else:
        speed(runtimes, arguments.rounds)
