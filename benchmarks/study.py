"""Does routing beat dense? Trains and scores every model of docs/study.md, and prints its tables.

A finished run is kept, so the command can be stopped and given again, also with more parts or seeds. Only the parts
`steps`, `tiny` and `decode` time anything, and they need an idle machine.
"""

import argparse
import json
import statistics
import tempfile
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from common import interleaved, print_row, ratio

from bypath.data.corpus import HELD_OUT_SHARE, survey
from bypath.data.sources import find_sources
from bypath.evaluate.verdict import judge, router_faults, spread
from bypath.files import read_json, write_json
from bypath.train.loop import Run
from bypath.train.measure import decode_rates, score_sources, source_groups
from bypath.train.recipes import model_config
from bypath.train.settings import Settings
from bypath.train.setup import training_flops
from bypath.train.twins import twin_settings

TOKENS = 2_000_000
BUDGETS = (500_000, TOKENS, 4_000_000)
TINY_MINUTES = 6
DENSE_SIZES = {
    "dense": {},
    "dense-1-layer": {"num_hidden_layers": 1},
    "dense-hidden-96": {
        **{"hidden_size": 96, "intermediate_size": 288},
        **{"num_attention_heads": 3, "num_key_value_heads": 3},
    },
}
LONG_ROWS = {"max_position_embeddings": 1024, "num_hidden_layers": 6}
LONG_TOKENS, DENSE_PHASE = 1_000_000, 0.2


class Study:
    """Each method named in PARTS gives twins by name, the baseline first."""

    def __init__(self, data: Path, out: Path):
        self.out = out
        self.base = Settings(data=[str(data)], size="micro", compile=True, validations=1, conversations=False)

    def twin(self, routing, model=None, **changes):
        return replace(self.base, routing=routing, model=model or {}, **changes)

    def flops(self):
        return twin_settings(["experts"], replace(self.base, flops=self._flops_of(self.twin("dense"), TOKENS)))

    def others(self):
        shared = replace(self.base, flops=self.flops()["dense"].flops)
        return twin_settings(["moe", "slmoe", "depth", "qmod", "control"], shared)

    def minutes(self):
        """Every dense size gets the time that `experts` takes for its tokens, clustering included."""
        steps = read_json(self.out / "steps.json")
        seconds = TOKENS * steps["experts"] + steps["experts clustering"]
        dense = {name: self.twin("dense", shape) for name, shape in DENSE_SIZES.items()}
        timed = {f"{name}-timed": replace(twin, tokens=int(seconds / steps[name])) for name, twin in dense.items()}
        return {"experts": self.flops()["experts"], **timed}

    def controls(self):
        experts = self.flops()["experts"]
        return self.flops() | {"one-expert": replace(experts, model={"num_experts": 1}), "random-plans": experts}

    def budgets(self):
        twins = {}
        for tokens in BUDGETS:
            for name, twin in self.flops().items():
                twins |= {name: twin} if tokens == TOKENS else {f"{name}-{tokens}": self.twin(name, tokens=tokens)}
        return twins

    def books(self):
        books = [str(Path(self.base.data[0], "books.jsonl"))]
        return {f"books-{name}": self.twin(name, data=books, tokens=TOKENS) for name in ("dense", "experts")}

    def depth(self):
        twins = twin_settings(["control", "depth"], replace(self.base, model=LONG_ROWS))
        budget = {"minutes": None, "flops": self._flops_of(twins["depth"], LONG_TOKENS)}
        control, depth = (replace(twins[name], **budget) for name in ("control", "depth"))
        return {"long-control": control, "long-depth": depth, "long-depth-after-dense": depth}

    def tiny(self):
        return {f"tiny-{name}": self.twin(name, size="tiny", minutes=TINY_MINUTES) for name in ("dense", "experts")}

    def time_steps(self):
        """Seconds for a token, with the twins taking turns."""
        twins = {name: self.twin("dense", shape) for name, shape in DENSE_SIZES.items()}
        twins["experts"] = self.twin("experts")
        twins |= {f"tiny-{name}": self.twin(name, size="tiny") for name in ("dense", "experts")}
        with tempfile.TemporaryDirectory() as folder:
            runs = {name: Run(replace(twin, steps=1), Path(folder)) for name, twin in twins.items()}
        for run in runs.values():
            run.warm_up()
        times = interleaved({name: partial(_seconds_a_token, run) for name, run in runs.items()}, 7)
        figures = {name: statistics.median(seconds) for name, seconds in times.items()}
        figures |= {f"{name} clustering": run.clock.seconds for name, run in runs.items()}
        write_json(self.out / "steps.json", figures)
        print(json.dumps(figures, indent=2))

    def time_decoding(self):
        folders = {name: self.out / f"{name}-0" for name in ("dense", "experts", "tiny-dense", "tiny-experts")}
        folders = {name: folder for name, folder in folders.items() if (folder / "config.json").exists()}
        rounds = [decode_rates(list(folders.values()), _text(*self.base.data), HELD_OUT_SHARE, 1) for _ in range(5)]
        rates = dict(zip(folders, zip(*rounds)))
        for name in (name for name in rates if name.endswith("experts")):
            print_row(f"{name} / dense, decoding", ratio(rates[name], rates[name.replace("experts", "dense")]))

    def result(self, name, settings, seed):
        folder, settings = self.out / f"{name}-{seed}", replace(settings, seed=seed)
        if not (folder / "score.json").exists():
            if name.endswith("after-dense"):
                settings = self._after_dense_phase(settings, self.out / f"{name}-{seed}-start")
            run = Run(settings, folder, resume=True)
            if name == "random-plans":
                step = run.stepper.step  # each row gets the plan of another, unrelated row
                run.stepper.step = lambda batch, rate: step(replace(batch, leads=batch.leads.roll(1, 0)), rate)
            training = run.train(show_bar=False)
            groups = source_groups(_text(*settings.data), settings.data)
            score = score_sources(folder, groups, HELD_OUT_SHARE, run.settings.row_length, threads=1)
            write_json(
                folder / "score.json", score | {"training": training, "capacity": run.setup.config.depth_capacity}
            )
        return read_json(folder / "score.json")

    def _after_dense_phase(self, depth, folder):
        """The routed blocks first run every token, which costs more FLOPs for each. The rate does not fall yet."""
        every_token = depth.model | {"depth_capacity": 1.0, "depth_loss_weight": 0.0}
        plain = {"routed_rate": 1.0, "routed_period": 1, "decay_share": 0.0, "warmup_share": 0.1}
        run = Run(replace(depth, model=every_token, flops=DENSE_PHASE * depth.flops, **plain), folder, resume=True)
        run.train(show_bar=False)
        kept = {key: getattr(run.settings, key) for key in ("learning_rate", "muon_learning_rate", "optimizer")}
        kept |= {"row_length": run.settings.row_length, "batch_rows": run.settings.batch_rows}
        routed = {key: getattr(model_config(depth), key) for key in ("depth_capacity", "depth_loss_weight")}
        rest = {"flops": (1 - DENSE_PHASE) * depth.flops, "decay_share": depth.decay_share / (1 - DENSE_PHASE)}
        start = {"start_from": str(folder), "routing": None, "size": None, "seed": depth.seed + 1000}
        return replace(depth, model=routed, **kept, **rest, **start)

    def _flops_of(self, settings, tokens):
        config = model_config(settings)
        return tokens * training_flops(config, config.max_position_embeddings)


PARTS = ("flops", "minutes", "others", "controls", "budgets", "books", "depth", "tiny")


@cache
def _text(*data):
    return survey(find_sources(data))


def _seconds_a_token(run, steps=8):
    """Eight steps are one period of the experts' own moves."""
    started = time.perf_counter()
    for step in range(steps):
        run.stepper.step(run.setup.batches.at(step), 0.1)
    return (time.perf_counter() - started) / steps / run.step_tokens


def print_table(results):
    scores = {name: [run["bits_per_byte"] for run in runs] for name, runs in results.items()}
    first = next(iter(results))
    sources = list(results[first][0]["sources"])
    print_row("Twin", "Tokens", "Bits per byte", "Range", f"Against {first}", *(Path(name).stem for name in sources))
    for name, runs in results.items():
        verdict = judge(scores[name], scores[first], not any(map(router_faults, runs)))
        by_source = [[run["sources"][source] for run in (*runs, *results[first])] for source in sources]
        print_row(
            name,
            f"{runs[0]['training']['tokens'] / 1e6:.2f}M",
            f"{statistics.fmean(scores[name]):.4f}",
            f"{spread(scores[name]):.4f}",
            f"{verdict['gap']:+.2%} {verdict['verdict']}",
            *(f"{judge(both[: len(runs)], both[len(runs) :])['gap']:+.1%}" for both in by_source),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that mixed_corpus.py wrote")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", choices=["steps", *PARTS, "decode"], default=["steps", *PARTS, "decode"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    study = Study(arguments.data, arguments.out)
    for part in arguments.parts:
        if part == "decode":
            study.time_decoding()
        elif part != "steps":
            twins = getattr(study, part)()
            seeds = [{name: study.result(name, twins[name], seed) for name in twins} for seed in range(arguments.seeds)]
            print_table({name: [seed[name] for seed in seeds] for name in twins})
        elif not (arguments.out / "steps.json").exists():  # new times would change the budgets of the kept runs
            study.time_steps()
