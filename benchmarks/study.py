"""Does routing beat dense? Trains and scores every model of docs/study.md, and prints its tables.

A finished run is kept, so the command can be stopped and given again, also with more parts or seeds. The parts
`minutes` and `tiny` begin by timing steps, and `decode` needs an idle machine.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from functools import cache, partial
from itertools import count, islice
from pathlib import Path

import torch
from harness import interleaved, print_row, ratio

from bypath.data.corpus import HELD_OUT_SHARE, survey
from bypath.data.sources import find_sources
from bypath.evaluate.verdict import judge, router_faults, spread
from bypath.files import read_json, write_json
from bypath.train.loop import Run
from bypath.train.measure import decode_rates, score_sources, source_groups
from bypath.train.recipes import WHOLE_TRAINING, model_config
from bypath.train.settings import Settings
from bypath.train.setup import training_flops
from bypath.train.twins import twin_settings

TOKENS = 7_500_000
BUDGETS = (400_000, 1_500_000, 6_000_000)  # of `micro`, which the side tables use, at the middle budget
TINY_MINUTES = 6
TURNS, TURN_STEPS = 16, 4  # in 64 steps, each of eight experts makes two moves of its own
DENSE_SIZES = {
    f"dense-{32 * heads}": {
        **{"hidden_size": 32 * heads, "intermediate_size": 96 * heads},
        **{"num_attention_heads": heads, "num_key_value_heads": heads},
    }
    for heads in (3, 4, 5)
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

    def twins(self, size, tokens, routings=("experts",)):
        """Each has the FLOPs that `dense` takes for `tokens`."""
        flops = self._flops_of(self.twin("dense", size=size), tokens)
        twins = twin_settings(routings, replace(self.base, size=size, flops=flops))
        return {f"{size}-{name}-{tokens}": twin for name, twin in twins.items()}

    def flops(self):
        return self.twins("mini", TOKENS)

    def minutes(self):
        """Every dense size gets the time that `experts` takes, clustering included. The first seed picks the best."""
        *_, (name, experts) = self.flops().items()
        dense = {name: self.twin("dense", shape, size="mini") for name, shape in DENSE_SIZES.items()}
        steps = self._step_seconds("minutes", dense | {"experts": self.twin("experts", size="mini")})
        seconds = TOKENS * steps["experts"] + steps["experts clustering"]
        timed = {name: replace(twin, tokens=int(seconds / steps[name])) for name, twin in dense.items()}
        scores = {name: self.result(name, twin, 0)["bits_per_byte"] for name, twin in timed.items()}
        for size, score in scores.items():
            print_row(size, f"{timed[size].tokens / 1e6:.2f}M", f"{score:.4f}")
        best = min(scores, key=scores.get)
        return {best: timed[best], name: experts}

    def tiny(self):
        twins = {f"tiny-{name}": self.twin(name, size="tiny") for name in ("dense", "experts")}
        steps, seconds = self._step_seconds("tiny", twins), 60 * TINY_MINUTES
        return {
            name: replace(twin, tokens=int((seconds - steps[f"{name} clustering"]) / steps[name]))
            for name, twin in twins.items()
        }

    def budgets(self):
        return {name: twin for tokens in BUDGETS for name, twin in self.twins("micro", tokens).items()}

    def others(self):
        """The reference recipes have no `copying_start`, so no twin here has it."""
        twins = self.twins("micro", BUDGETS[1], ("experts", "moe", "slmoe", "qmod"))
        return {f"plain-{name}": twin for name, twin in twins.items()}

    def controls(self):
        _, experts = (twins := self.twins("micro", BUDGETS[1])).values()
        # One cluster tells nothing about its text, which would set the expert's own rate to almost 0.
        alone = replace(experts, model={"num_experts": 1}, own_rate=WHOLE_TRAINING["own_rate"])
        ffn = replace(experts, model={"whole_experts": False})
        return twins | {"ffn-experts": ffn, "one-expert": alone, "random-plans": experts}

    def books(self):
        books = [str(Path(self.base.data[0], "books.jsonl"))]
        return {f"books-{name}": self.twin(name, data=books, tokens=BUDGETS[1]) for name in ("dense", "experts")}

    def depth(self):
        twins = twin_settings(["control", "depth"], replace(self.base, model=LONG_ROWS))
        budget = {"minutes": None, "flops": self._flops_of(twins["depth"], LONG_TOKENS)}
        control, depth = (replace(twins[name], **budget) for name in ("control", "depth"))
        return {"long-control": control, "long-depth": depth, "long-depth-after-dense": depth}

    def time_decoding(self):
        names = [*self.flops(), "tiny-dense", "tiny-experts"]
        folders = {name: folder for name in names if ((folder := self.out / f"{name}-0") / "config.json").exists()}
        rounds = [decode_rates(list(folders.values()), _text(*self.base.data), HELD_OUT_SHARE, 1) for _ in range(5)]
        rates = dict(zip(folders, zip(*rounds)))
        for name in (name for name in rates if "experts" in name):
            print_row(f"{name} / dense, decoding", ratio(rates[name], rates[name.replace("experts", "dense")]))

    def result(self, name, settings, seed):
        folder, settings = self.out / f"{name}-{seed}", replace(settings, seed=seed)
        if not (folder / "score.json").exists():
            if name.endswith("after-dense"):
                settings = self._after_dense_phase(settings, self.out / f"{name}-{seed}-start")
            run = Run(settings, folder, resume=True)
            if name == "random-plans":
                run.by_plan.plans = lambda starts: starts // run.settings.row_length % run.setup.config.num_experts
            training = run.train(show_bar=False)
            groups = source_groups(_text(*settings.data), settings.data)
            score = score_sources(folder, groups, HELD_OUT_SHARE, run.settings.row_length, threads=1)
            write_json(
                folder / "score.json", score | {"training": training, "capacity": run.setup.config.depth_capacity}
            )
        return read_json(folder / "score.json")

    def _step_seconds(self, part, twins):
        """For a token. The twins take short turns, since the machine drifts. New times would change kept budgets."""
        if not (path := self.out / f"steps-{part}.json").exists():
            with tempfile.TemporaryDirectory() as folder:
                runs = {name: Run(replace(twin, steps=1), Path(folder)) for name, twin in twins.items()}
            for run in runs.values():
                run.warm_up()
                run.clock.branched_at = 0
            times = interleaved({name: partial(_seconds_a_token, run, count()) for name, run in runs.items()}, TURNS)
            figures = {name: statistics.fmean(seconds) for name, seconds in times.items()}
            write_json(path, figures | {f"{name} clustering": run.clock.seconds for name, run in runs.items()})
        return read_json(path)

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
        start = {
            "start_from": str(folder),
            "routing": None,
            "size": None,
            "copying_start": None,
            "seed": depth.seed + 1000,
        }
        return replace(depth, model=routed, **kept, **rest, **start)

    def _flops_of(self, settings, tokens):
        config = model_config(settings)
        return tokens * training_flops(config, config.max_position_embeddings)


PARTS = ("flops", "minutes", "tiny", "budgets", "others", "controls", "books", "depth")


@cache
def _text(*data):
    return survey(find_sources(data))


def _seconds_a_token(run, steps):
    started = time.perf_counter()
    for step in islice(steps, TURN_STEPS):
        run.stepper.step(run.batch(step), 0.1)
    return (time.perf_counter() - started) / TURN_STEPS / run.step_tokens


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
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "decode"], default=[*PARTS, "decode"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    study = Study(arguments.data, arguments.out)
    for part in arguments.parts:
        if part == "decode":
            study.time_decoding()
        else:
            twins = getattr(study, part)()
            seeds = [{name: study.result(name, twins[name], seed) for name in twins} for seed in range(arguments.seeds)]
            print_table({name: [seed[name] for seed in seeds] for name in twins})
