"""`--lora --routing experts`: an adapter for each kind of example, each from a run of its own, and their planner."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer

from bypath.checkpoint.adapters.adapter import AdapterLoader
from bypath.checkpoint.adapters.folder import EXPERTS, UNFINISHED, expert_folder, expert_folders
from bypath.checkpoint.adapters.planner import COUNTS, FIELD, Counts, choose, read_features
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.source import open_source
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.data.corpus import vocab_of
from bypath.data.documents import Conversation
from bypath.data.examples import held_out_numbers, trains_on_answers
from bypath.data.experts import MOST_EXPERTS, RECORD, Labels, all_documents, column_labels, opening, split
from bypath.data.sources import HUB_CHARACTERS, find_sources
from bypath.data.survey import Survey, survey
from bypath.data.tally import counted, some
from bypath.errors import UsageError, check_integer, log
from bypath.files import is_temp, read_json, temp_folder, write_json
from bypath.outputs import claimed_folder, resolved
from bypath.train.base import base_name
from bypath.train.clusters import balanced_clusters
from bypath.train.conversations import longest_example
from bypath.train.loop import Run
from bypath.train.settings import Settings
from bypath.train.setup import set_up

CLUSTERS, CLUSTERED_TOKENS = 4, 64
LEAST_DOCUMENTS = 2  # one to train on, and one to hold out

Prompts = dict[str, list[np.ndarray]]  # by expert, the features of each


class Work(NamedTuple):
    base: Snapshot
    runs: dict[str, Settings]  # by expert
    kept: dict[str, Path]  # the experts that are only copied
    record: dict[str, Any]  # by which the data can be split in the same way again


def train_experts(settings: Settings, out: Path, resume: bool, accept_data: bool) -> dict[str, Any]:
    """Of several processes, the first keeps the folder, and only it has the plan's figures."""
    if os.environ.get("RANK", "0") != "0":
        return _train(_prepare(settings), resolved(out), resume, accept_data)[0]
    with claimed_folder(out, settings.sources(), must_be_empty=False) as folder:
        _check_free(folder, resume)
        _begin(folder, work := _prepare(settings), accept_data)
        figures, held_out = _train(work, folder, resume, accept_data)
        (folder / UNFINISHED).unlink()
        return figures | _plan_figures(folder, held_out)


def _prepare(settings: Settings) -> Work:
    """A mistake in any expert's data shows here, before the first is trained."""
    assert settings.start_from
    base, source = open_source(settings.start_from), settings.start_from
    if kept := _kept_experts(base, settings):
        source = base_name(source, next(iter(kept.values())))
        base = open_source(source, AdapterLoader(base).base.revision)
    reading: dict[str, Any] = {"columns": [*settings.columns], "expert_column": settings.expert_column}
    reading |= {
        "hub_characters": settings.hub_characters or HUB_CHARACTERS,
        "prefer_chats": bool(settings.conversations),
    }
    found = survey(find_sources(settings.data, template_folder=base, **reading))
    labels = _labels(settings, found, read_tokenizer(base), kept)
    shared = replace(
        settings,
        start_from=source,
        conversations=trains_on_answers(found) if settings.conversations is None else settings.conversations,
        model={name: value for name, value in settings.model.items() if name != "num_experts"},
        routing=None,
        expert_column=None,
        columns=(),
    )
    files, runs = split(found, labels), {}
    for name, file in files.items():
        share = file.stat().st_size / sum(each.stat().st_size for each in files.values())
        runs[name] = replace(_with_share(shared, share), data=[str(file)])
        with _blamed_on(name), _quietly():
            set_up(runs[name], None, base)
    return Work(base, runs, kept, {"reading": reading, "file_sha256": [*found.file_hashes], "labels": [*labels]})


def _train(work: Work, folder: Path, resume: bool, accept_data: bool) -> tuple[dict[str, Any], Prompts]:
    """Return the figures, and the prompts that were held out."""
    figures, held_out, tokenizer = dict[str, Any](), Prompts(), read_tokenizer(work.base)
    for number, (name, settings) in enumerate(work.runs.items(), 1):
        log.info(f"Expert {number} of {len(work.runs)}: {name}.")
        with _blamed_on(name):
            run = Run(settings, expert_folder(folder, name), resume, accept_data, work.base)
        prompts, held_out[name] = _openings(run, tokenizer)
        run.folder.further_files[COUNTS] = Counts.of(prompts).to_bytes()
        figures[name] = run.train()
        if run.was_signalled and number < len(work.runs):
            log.warning(f"Stopped after the expert {name}. Add --resume to continue.")
            raise KeyboardInterrupt
        del run  # before the next one loads the base
    return {"experts": figures, "kept": [*work.kept]}, held_out


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"For the expert {name}: {error}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """For what each expert's own run will say again."""
    was, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was


def _check_free(folder: Path, resume: bool) -> None:
    if (folder / RECORD).is_file() and not resume:
        raise UsageError(f"{folder} already holds a run. Add --resume to continue it, or choose another --out.")
    if not (folder / RECORD).is_file() and not all(map(is_temp, folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder. Choose another --out.")


def _kept_experts(base: Snapshot, settings: Settings) -> dict[str, Path]:
    """Those of the folder that the run starts from."""
    if not base.adapter:
        return {}
    if not (kept := expert_folders(base.adapter)):
        raise UsageError(f"{base.adapter} is one adapter. Start experts from its base, or from a folder of experts.")
    if not settings.expert_column:
        raise UsageError(f"To add to the experts of {base.adapter}, name the new ones with --expert-column.")
    loader = AdapterLoader(base)
    for path in kept.values():
        loader.open(path, is_named=False)
    return kept


def _labels(settings: Settings, found: Survey, tokenizer: Tokenizer, kept: Collection[str]) -> Labels:
    if found.has_ids:
        raise UsageError("The plan reads text, so --routing experts with --lora cannot train on token ids.")
    labels = (
        column_labels(found, settings.expert_column)
        if settings.expert_column
        else _clusters(settings, found, tokenizer)
    )
    if known := {*labels} & {*kept}:
        if {*labels} <= {None, *known}:
            raise UsageError(
                f"{settings.start_from} has an expert for each value already. To replace one, first move its folder "
                f"out of {EXPERTS}/."
            )
        log.warning(f"These experts stay as they are, so their examples are not used: {some(sorted(map(str, known)))}.")
    labels = [None if label in known else label for label in labels]
    if few := [name for name, count in Counter(filter(None, labels)).items() if count < LEAST_DOCUMENTS]:
        remedy = "Check its spelling, or add examples" if settings.expert_column else "Lower num_experts with --set"
        raise UsageError(f"The expert {few[0]} has only one example, and needs another to hold out. {remedy}.")
    return labels


def _clusters(settings: Settings, found: Survey, tokenizer: Tokenizer) -> Labels:
    """Of what the plan will read."""
    check_integer("num_experts", count := settings.model.get("num_experts", CLUSTERS), least=2, most=MOST_EXPERTS)
    prompts = [read_features(tokenizer, opening(document)) for document, _ in all_documents(found)]
    prompts = [each[each < FIELD] for each in prompts]  # their tokens alone
    if len(prompts) < LEAST_DOCUMENTS * count:
        raise UsageError(
            f"{counted(len(prompts), 'example')} cannot make {count} clusters. Lower num_experts with --set."
        )
    random = np.random.default_rng(settings.seed)
    order = random.permutation(len(prompts))  # the first become the first centres
    spans = np.stack([np.resize(random.permutation(prompts[at]), CLUSTERED_TOKENS) for at in order])
    labels = balanced_clusters(torch.from_numpy(spans), vocab_of(tokenizer), count).numpy()[order.argsort()]
    return [f"cluster-{label}" for label in labels]


def _begin(folder: Path, work: Work, accept_data: bool) -> None:
    if (folder / RECORD).is_file() and read_json(folder / RECORD) != work.record and not accept_data:
        raise UsageError(
            "The data or its experts have changed since this run began. Restore them, or add --accept-data."
        )
    if stale := expert_folders(folder).keys() - {*work.runs, *work.kept}:
        raise UsageError(
            f"The data no longer has the expert {min(stale)}. Move {expert_folder(folder, min(stale))} away."
        )
    (folder / RECORD).parent.mkdir(exist_ok=True)
    write_json(folder / RECORD, work.record)
    (folder / UNFINISHED).touch()
    if not os.path.lexists(ignored := folder / ".gitignore"):  # the hub's uploads obey it too
        ignored.write_text("training/\n.draft-*\n", encoding="utf-8")
    (folder / EXPERTS).mkdir(exist_ok=True)
    for path in work.kept.values():
        if not (target := folder / EXPERTS / path.name).exists():
            with temp_folder(folder, target) as temp:
                Path(shutil.copytree(path, temp / path.name, ignore=shutil.ignore_patterns("training"))).rename(target)


def _with_share(settings: Settings, share: float) -> Settings:
    """The budget is for all the experts together."""
    counts = {name: math.ceil(share * value) for name in ("steps", "tokens") if (value := getattr(settings, name))}
    amounts = {name: share * value for name in ("minutes", "flops") if (value := getattr(settings, name))}
    return replace(settings, **counts, **amounts)


def _openings(run: Run, tokenizer: Tokenizer) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """What the plan reads of the documents that the run trains on, and of those that it holds out."""
    setup, share = run.setup, run.settings.held_out_share
    documents = [document for document, _ in all_documents(setup.text)]
    if run.settings.conversations:
        documents = [each for each in documents if isinstance(each, Conversation)]
        longest = longest_example(run.settings, setup.config)
        held = {*held_out_numbers(setup.text, setup.corpus.tokenizer_folder, share, longest)[0]}
    else:
        ends = np.cumsum([len(str(document)) for document in documents])
        held = {*np.flatnonzero(ends > (1 - share) * ends[-1]).tolist()}
    prompts = [read_features(tokenizer, opening(document)) for document in documents]
    return [each for at, each in enumerate(prompts) if at not in held], [prompts[at] for at in sorted(held)]


def _plan_figures(folder: Path, held_out: dict[str, list[np.ndarray]]) -> dict[str, int]:
    experts = expert_folders(folder)
    names, counts = [*experts], [*map(Counts.read, experts.values())]
    right = [names[choose(counts, ids)] == name for name, prompts in held_out.items() for ids in prompts]
    return {"held_out_prompts": len(right), "planned_right": sum(right)}
