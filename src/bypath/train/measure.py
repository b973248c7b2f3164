"""Measuring a comparison's finished models on the engine: held-out scores for each source, and decoding speed."""

import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.data.corpus import PROMPT_TOKENS, Survey, encode
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError
from bypath.evaluate.scoring import mean_scores, summed_scores, windows_of
from bypath.evaluate.speed import time_requests

MOST_WINDOWS = 4096  # two million tokens settle a score far past what seeds do
MOST_SOURCES = 16  # past this, files are scored by the --data that they came from
SPEED_ROUNDS, SPEED_STEPS = 15, 256
ALL_DATA = "all"


def source_groups(text: Survey, data: Sequence[str]) -> dict[str, Survey]:
    """The parts of the data that get a score of their own."""
    names = [source.name for source in text.sources]
    if len(names) > MOST_SOURCES:
        roots = {entry: Path(entry).expanduser() for entry in data}
        names = [next((entry for entry in data if Path(name).is_relative_to(roots[entry])), ALL_DATA) for name in names]
    if len(set(names)) > MOST_SOURCES:
        names = [ALL_DATA] * len(names)
    return {
        name: text.only([*compress(text.sources, (each == name for each in names))]) for name in dict.fromkeys(names)
    }


def score_sources(
    folder: Path, groups: dict[str, Survey], held_out_share: float, window: int, threads: int | None
) -> dict[str, Any]:
    """What `bypath eval` reports for all the held-out text, and each source's bits per byte."""
    runtime, prompt = Runtime(folder, "f32", threads=threads), min(PROMPT_TOKENS, window // 2)
    total, sources = Counter[str](), {}
    for name, text in groups.items():
        with suppress(UsageError):  # a source whose documents are all shorter than the prompt has no score
            sums, _ = summed_scores(
                runtime,
                islice(windows_of(runtime, text.pieces(held_out_share, held_out=True), window, prompt), MOST_WINDOWS),
            )
            sources[name] = mean_scores(sums, runtime.spec)["bits_per_byte"]
            total.update(sums)
    if not sources:
        raise UsageError(f"No held-out document is longer than its {prompt} prompt tokens, so none can be scored.")
    return mean_scores(total, runtime.spec) | {"sources": sources}


def decode_rates(folders: Sequence[Path], text: Survey, held_out_share: float, threads: int | None) -> list[float]:
    """All take turns on the same text. They sample, since greedy text loops and is then routed unlike real text."""
    runtimes = [Runtime(folder, threads=threads) for folder in folders]
    context = min(runtime.context for runtime in runtimes)
    length, steps = min(PROMPT_TOKENS, context // 4), min(SPEED_STEPS, context // 2)
    prompts = [_prompts(folder, text, held_out_share, length) for folder in folders]
    rounds = [
        [time_requests(runtime, [own[turn]], steps, 1.0).decode for runtime, own in zip(runtimes, prompts)]
        for turn in range(SPEED_ROUNDS)
    ]
    return [statistics.median(rates) for rates in zip(*rounds)]


def _prompts(folder: Path, text: Survey, held_out_share: float, length: int) -> list[list[int]]:
    """In the model's own tokens, since a sweep may change the tokenizer."""
    pieces = encode(text.pieces(held_out_share, held_out=True), read_tokenizer(folder))
    ids = list(islice(chain.from_iterable(ids for ids, _ in pieces), 2**15))
    return [ids[start : start + length] for start in np.linspace(0, max(0, len(ids) - length), SPEED_ROUNDS, dtype=int)]
