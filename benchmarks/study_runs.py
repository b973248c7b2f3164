"""What the studies share: runs that are kept, their scores on two texts, step times, and the table of verdicts."""

import statistics
import tempfile
import time
from dataclasses import replace
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path

import torch
from harness import Table, interleaved, new_parser

from bypath.data.corpus import HELD_OUT_SHARE, survey
from bypath.data.sources import find_sources
from bypath.evaluate.verdict import judge, router_faults, spread
from bypath.files import read_json, write_json
from bypath.train.loop import Run
from bypath.train.measure import score_sources, source_groups
from bypath.train.settings import Settings

TURNS, TURN_STEPS = 16, 4  # in 64 steps, each of eight experts makes two moves of its own


def study_parser(description):
    parser = new_parser(description)
    parser.add_argument("--data", type=Path, required=True, help="the folder that mixed_corpus.py wrote")
    parser.add_argument("--runs", type=Path, required=True, help="the folder for the models")
    parser.add_argument("--seeds", type=int, default=3)
    return parser


class Runs:
    def __init__(self, arguments):
        self.arguments, self.out = arguments, arguments.runs
        self.base = Settings(
            data=[str(arguments.data / "corpus")], size="micro", compile=True, validations=1, conversations=False
        )
        self.out.mkdir(parents=True, exist_ok=True)
        torch.set_num_threads(1)

    @cached_property
    def corpus(self):
        return survey(find_sources(self.base.data))

    def twin(self, routing, model=None, **changes):
        return replace(self.base, routing=routing, model=model or {}, **changes)

    def before_training(self, name, run):
        """For a twin that no setting describes."""

    def result(self, name, settings, seed):
        """Its scores on the corpus's held-out text, by which recipes are chosen."""
        folder, settings = self.out / f"{name}-{seed}", replace(settings, seed=seed)
        if not (folder / "score.json").exists():
            self.before_training(name, run := Run(settings, folder, resume=True))
            own = {"training": run.train(show_bar=False), "capacity": run.setup.config.depth_capacity}
            write_json(folder / "score.json", _scores(folder, settings.data, HELD_OUT_SHARE) | own)
        return read_json(folder / "score.json")

    def report(self, name, settings, seed):
        """The same, on the text that chooses nothing."""
        result, folder = self.result(name, settings, seed), self.out / f"{name}-{seed}"
        if not (folder / "report.json").exists():
            write_json(folder / "report.json", _scores(folder, [str(self.arguments.data / "report")], 1.0))
        return result | read_json(folder / "report.json")

    def table(self, title, twins, seeds, texts=("Held out", "Report")):
        """The first twin is the baseline."""
        table = Table(title, self.arguments, "Text", "Twin", "Tokens", "Bits per byte", "Range", "Against the first")
        for text in texts:
            score = self.report if text == "Report" else self.result
            results = {name: [score(name, twin, seed) for seed in range(seeds)] for name, twin in twins.items()}
            baseline = [run["bits_per_byte"] for run in next(iter(results.values()))]
            for number, (name, runs) in enumerate(results.items()):
                scores, tokens = [run["bits_per_byte"] for run in runs], f"{runs[0]['training']['tokens'] / 1e6:.1f}M"
                verdict = judge(scores, baseline, not any(map(router_faults, runs)))
                against = f"{verdict['gap']:+.1%}" + f", {verdict['verdict']}" * (seeds > 1)
                cells = (
                    f"{statistics.fmean(scores):.4f}",
                    f"{spread(scores):.4f}" * (seeds > 1),
                    against * (number > 0),
                )
                sources = {
                    Path(each).stem: statistics.fmean(run["sources"][each] for run in runs)
                    for each in runs[0]["sources"]
                }
                table.add(
                    text,
                    name,
                    tokens,
                    *cells,
                    scores=scores,
                    sources=sources,
                    shares=[run["realised_share"] for run in runs],
                )
        table.save()

    def step_seconds(self, part, twins):
        """For a token. The twins take short turns, since the machine drifts. New times would change kept budgets."""
        if not (path := self.out / f"steps-{part}.json").exists():
            with tempfile.TemporaryDirectory() as folder:
                runs = {name: Run(replace(twin, steps=1), Path(folder, name)) for name, twin in twins.items()}
            for run in runs.values():
                run.warm_up()
                run.clock.branched_at = 0
            times = interleaved({name: partial(_seconds_a_token, run, count()) for name, run in runs.items()}, TURNS)
            figures = {name: statistics.fmean(seconds) for name, seconds in times.items()}
            write_json(path, figures | {f"{name} clustering": run.clock.seconds for name, run in runs.items()})
        return read_json(path)


def _scores(folder, data, share):
    window = read_json(folder / "training" / "run.json")["row_length"]
    return score_sources(folder, source_groups(survey(find_sources(data)), data), share, window, threads=1)


def _seconds_a_token(run, steps):
    started = time.perf_counter()
    for step in islice(steps, TURN_STEPS):
        run.stepper.step(run.batch(step), 0.1)
    return (time.perf_counter() - started) / TURN_STEPS / run.step_tokens
