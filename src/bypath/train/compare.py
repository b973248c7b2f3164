"""Training twins, and measuring them alike. Nothing is timed on the engine until all training has ended."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from bypath.backends.cpu.kernels.isa import ISA
from bypath.errors import UsageError, check_integer, log
from bypath.evaluate.scoring import WINDOW_TOKENS
from bypath.evaluate.verdict import summarise
from bypath.files import is_temp
from bypath.machine import usable_cores
from bypath.outputs import refuse_to_replace
from bypath.train.hardware import find_hardware
from bypath.train.loop import Run
from bypath.train.measure import decode_rates, score_sources, source_groups
from bypath.train.recipes import model_config, resolve
from bypath.train.run_folder import RunFolder
from bypath.train.settings import BUDGETS, Settings
from bypath.train.setup import set_up

REPORTS = ("comparison.json", "comparison.html")


def compare(
    twins: dict[str, Settings], seeds: int, jobs: int, out: Path, resume: bool, threads: int | None = None
) -> dict[str, Any]:
    """`threads` is for each model that trains, and for the engine."""
    check_integer("--seeds", seeds)
    check_integer("--jobs", jobs, most=usable_cores())
    if threads is not None:
        check_integer("--threads", threads, most=usable_cores() // jobs)
    _check_folder(out, resume)
    if find_hardware(twins["dense"]).world > 1:
        raise UsageError("compare starts its own processes. Run it without a launcher, and see --jobs.")
    setup = set_up(twins["dense"])  # here, so that the twins find the tokenizer and the tokens made
    shared = setup.settings
    runs = {
        (name, seed): replace(settings, seed=seed)
        for seed in range(shared.seed, shared.seed + seeds)
        for name, settings in twins.items()
    }
    folders = [out / f"{quote(name.replace(' ', '-'), safe='=')}-{seed}" for name, seed in runs]
    trained = _train_all(dict(zip(folders, runs.values())), jobs, threads or usable_cores() // jobs, setup.hashes)

    log.info("Scoring the held-out text, and timing the engine.")
    window = min(WINDOW_TOKENS, *(resolve(twin, model_config(twin)).row_length or 0 for twin in twins.values()))
    groups = source_groups(setup.text, shared.data)
    scores = [score_sources(folder, groups, shared.held_out_share, window, threads) for folder in folders]
    rates = decode_rates(folders, setup.text, shared.held_out_share, threads)
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in twins}
    for (name, seed), training, score, rate in zip(runs, trained, scores, rates):
        own = {"seed": seed, "capacity": model_config(twins[name]).depth_capacity, "training": training}
        results[name].append(own | score | {"decode_tokens_per_second": rate})
    return {
        "budget": {name: value for name in BUDGETS if (value := getattr(shared, name))},
        "seeds": seeds,
        "data": [source.name for source in setup.text.sources],
        "machine": {"training": trained[0]["hardware"], "jobs": jobs, "engine": ISA.name},
        "twins": summarise(results),
    }


def _check_folder(out: Path, resume: bool) -> None:
    if not resume and not all(map(is_temp, out.iterdir())):
        raise UsageError(f"{out} is not empty. Choose another --out, or add --resume to continue a comparison there.")
    # Every comparison trains a dense twin before it reports, so a report without one is somebody else's file.
    if not any(out.glob("dense-*/training/run.json")):
        refuse_to_replace(out, REPORTS)


def _train_all(runs: dict[Path, Settings], jobs: int, threads: int, hashes: dict[str, Any]) -> list[dict[str, Any]]:
    """On a budget of time each run has a new process, so that none inherits another's heap. Others share graphs."""
    log.info(f"Training {len(runs)} models, {jobs} at a time.")
    timed = any(settings.minutes for settings in runs.values())
    processes = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=timed or None)
    waiters = ThreadPoolExecutor(jobs)  # so that no run is queued, and Ctrl-C therefore starts no further one

    def train(folder: Path) -> dict[str, Any]:
        log.info(f"Training {folder.name}.")
        try:
            figures = processes.submit(_train, runs[folder], folder, threads, jobs == 1, hashes["files"]).result()
        except BrokenProcessPool as error:
            raise UsageError(f"The process for {folder.name} died. If memory ran out, lower --jobs.") from error
        rows = [row for row in RunFolder(folder).read_metrics() if "bits_per_byte" in row and row["step"]]
        return figures | {"curve": [{key: row[key] for key in ("seconds", "flops", "bits_per_byte")} for row in rows]}

    with processes:
        try:
            return list(waiters.map(train, runs))
        finally:
            waiters.shutdown(cancel_futures=True)


def _train(settings: Settings, folder: Path, threads: int, alone: bool, file_hashes: list[str]) -> dict[str, Any]:
    torch.set_num_threads(threads)
    logging.basicConfig(format=f"Warning: {folder.name.replace('%', '%%')}: %(message)s", force=True)
    run = Run(settings, folder, resume=True)
    if run.setup.hashes["files"] != file_hashes:
        raise UsageError("The data has changed since this comparison began. Restore it, and add --resume.")
    return run.train(show_bar=alone) | {"hardware": str(run.hardware)}
