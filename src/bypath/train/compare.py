"""Training twins on one budget, and measuring them alike.

Each run has a process of its own, so that none inherits another's heap or compiled graphs. Nothing is timed on the
engine until all training has ended.
"""

import logging
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bypath.backends.cpu.kernels.isa import ISA
from bypath.data.corpus import PROMPT_TOKENS
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError, check_integer
from bypath.evaluate.scoring import WINDOW_TOKENS, score_text
from bypath.evaluate.speed import time_requests
from bypath.evaluate.verdict import summarise
from bypath.machine import usable_cores
from bypath.train.hardware import find_hardware
from bypath.train.loop import Run
from bypath.train.run_folder import RunFolder
from bypath.train.settings import Settings
from bypath.train.setup import Setup, set_up

log = logging.getLogger("bypath")

MOST_WINDOWS = 4096  # two million tokens settle a score far past what seeds do
SPEED_ROUNDS, SPEED_STEPS = 15, 256


def compare(twins: dict[str, Settings], seeds: int, jobs: int, out: Path, resume: bool) -> dict[str, Any]:
    check_integer("--seeds", seeds)
    check_integer("--jobs", jobs, most=usable_cores())
    if out.is_file() or (not resume and out.is_dir() and any(out.iterdir())):
        raise UsageError(f"{out} is not empty. Choose another --out, or add --resume to continue a comparison there.")
    hardware = find_hardware(twins["dense"])
    if hardware.world > 1:
        raise UsageError("compare starts its own processes. Run it without a launcher, and see --jobs.")
    setup = set_up(twins["dense"])  # here, so that the twins find the tokenizer and the tokens made
    runs = {
        (name, seed): replace(settings, seed=seed)
        for seed in range(setup.settings.seed, setup.settings.seed + seeds)
        for name, settings in twins.items()
    }
    folders = {(name, seed): out / f"{name}-{seed}" for name, seed in runs}
    threads = usable_cores() // jobs
    pool = ThreadPoolExecutor(jobs)
    try:
        log.info(f"Training {len(runs)} models, {jobs} at a time.")
        trained = list(pool.map(lambda key: _train_apart(runs[key], folders[key], threads, jobs == 1), runs))
    finally:
        pool.shutdown(cancel_futures=True)

    log.info("Scoring the held-out text, and timing the engine.")
    scores = [_score(folder, setup) for folder in folders.values()]
    rates = _decode_rates(list(folders.values()), setup.corpus.held_out)
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in twins}
    for (name, seed), training, score, rate in zip(runs, trained, scores, rates):
        results[name].append({"seed": seed, "training": training, **score, "decode_tokens_per_second": rate})
    return {
        "budget": {name: value for name in ("minutes", "steps", "tokens") if (value := getattr(setup.settings, name))},
        "seeds": seeds,
        "data": [source.name for source in setup.text.sources],
        "machine": {"training": trained[0]["hardware"], "jobs": jobs, "engine": ISA.name},
        "twins": summarise(results),
    }


def _train_apart(settings: Settings, folder: Path, threads: int, alone: bool) -> dict[str, Any]:
    log.info(f"Training {folder.name}.")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        try:
            figures = process.submit(_train, settings, folder, threads, alone).result()
        except BrokenProcessPool as error:
            raise UsageError(f"The process for {folder.name} died. If memory ran out, lower --jobs.") from error
    rows = [row for row in RunFolder(folder).read_metrics() if "bits_per_byte" in row]
    return figures | {"curve": [{key: row[key] for key in ("seconds", "flops", "bits_per_byte")} for row in rows]}


def _train(settings: Settings, folder: Path, threads: int, alone: bool) -> dict[str, Any]:
    torch.set_num_threads(threads)
    logging.basicConfig(format=f"Warning: {folder.name}: %(message)s")
    run = Run(settings, folder, resume=True)
    return run.train(show_bar=alone) | {"hardware": str(run.hardware)}


def _score(folder: Path, setup: Setup) -> dict[str, Any]:
    runtime = Runtime(folder, "f32")
    window = min(WINDOW_TOKENS, setup.batches.row_length)
    pieces = setup.text.pieces(setup.settings.held_out_share, held_out=True)
    return score_text(runtime, pieces, window, min(PROMPT_TOKENS, window // 2), MOST_WINDOWS)


def _decode_rates(folders: list[Path], held_out: np.ndarray) -> list[float]:
    """All take turns on the same prompts. They sample, since greedy text loops and is then routed unlike real text."""
    runtimes = [Runtime(folder) for folder in folders]
    length = min(PROMPT_TOKENS, runtimes[0].context // 4)
    steps = min(SPEED_STEPS, runtimes[0].context // 2)
    starts = np.linspace(0, max(0, len(held_out) - length), SPEED_ROUNDS, dtype=int)
    rounds = [
        [time_requests(runtime, [held_out[start : start + length].tolist()], steps, 1.0).decode for runtime in runtimes]
        for start in starts
    ]
    return [statistics.median(rates) for rates in zip(*rounds)]
