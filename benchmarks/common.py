"""What the benchmarks share: interleaved runs, ratios with their spread, and random models of a given shape."""

import statistics
from pathlib import Path

import numpy as np

from bypath.files import cache_folder

THREADS = 2
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"


def interleaved(contenders, rounds):
    """Run each in turn, again and again, so that all meet the same noise. The first round only warms up."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(1 + rounds)][1:]
    return {name: [result[name] for result in results] for name in contenders}


def ratio(ours, theirs):
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def median(runs, name):
    return statistics.median(column(runs, name))


def column(runs, name):
    return [getattr(run, name) for run in runs]


def random_prompts(count, length, vocab):
    return np.random.default_rng(0).integers(vocab, size=(count, length)).tolist()


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def work_folder() -> Path:
    folder = cache_folder("benchmarks")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
