"""Do experts beat dense? Trains and scores those models of docs/study.md, and prints their tables.

A finished run is kept, so the command can be stopped and given again, also with more parts or seeds. The parts
`minutes` and `tiny` begin by timing steps, and `decode` needs an idle machine.
"""

from dataclasses import replace
from pathlib import Path

from harness import print_row, ratio
from study_runs import Runs, study_parser

from bypath.data.corpus import HELD_OUT_SHARE
from bypath.train.measure import decode_rates
from bypath.train.recipes import WHOLE_TRAINING, model_config
from bypath.train.setup import training_flops
from bypath.train.twins import twin_settings

TOKENS = 7_500_000
BUDGETS = (400_000, 1_500_000, 6_000_000)  # of `micro`, which the side tables use, at the middle budget
TINY_MINUTES = 6
DENSE_SIZES = {
    f"dense-{32 * heads}": {
        **{"hidden_size": 32 * heads, "intermediate_size": 96 * heads},
        **{"num_attention_heads": heads, "num_key_value_heads": heads},
    }
    for heads in (3, 4, 5)
}
LARGE_TOKENS, LARGE = 10_000_000, {"size": "3", "batch_rows": 32, "model": {"max_position_embeddings": 128}}


class Study(Runs):
    """Each method named in PARTS gives twins by name, the baseline first."""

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
        steps = self.step_seconds("minutes", dense | {"experts": self.twin("experts", size="mini")})
        seconds = TOKENS * steps["experts"] + steps["experts clustering"]
        timed = {name: replace(twin, tokens=int(seconds / steps[name])) for name, twin in dense.items()}
        scores = {name: self.result(name, twin, 0)["bits_per_byte"] for name, twin in timed.items()}
        for size, score in scores.items():
            print_row(size, f"{timed[size].tokens / 1e6:.2f}M", f"{score:.4f}")
        best = min(scores, key=scores.get)
        return {best: timed[best], name: experts}

    def tiny(self):
        twins = {f"tiny-{name}": self.twin(name, size="tiny") for name in ("dense", "experts")}
        steps, seconds = self.step_seconds("tiny", twins), 60 * TINY_MINUTES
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

    def large(self):
        dense = self.twin("dense", **LARGE)
        dense = replace(dense, flops=self._flops_of(dense, LARGE_TOKENS))
        return {"large-dense": dense, "large-experts": replace(dense, routing="experts")}

    def before_training(self, name, run):
        if name == "random-plans":
            run.by_plan.plans = lambda starts: starts // run.settings.row_length % run.setup.config.num_experts

    def time_decoding(self):
        names = [*self.flops(), "tiny-dense", "tiny-experts", *self.large()]
        folders = {name: folder for name in names if ((folder := self.out / f"{name}-0") / "config.json").exists()}
        rounds = [decode_rates(list(folders.values()), self.corpus, HELD_OUT_SHARE, 1) for _ in range(5)]
        rates = dict(zip(folders, zip(*rounds)))
        for name in (name for name in rates if "experts" in name):
            print_row(f"{name} / dense, decoding", ratio(rates[name], rates[name.replace("experts", "dense")]))

    def _flops_of(self, settings, tokens):
        config = model_config(settings)
        return tokens * training_flops(config, config.max_position_embeddings)


PARTS = ("flops", "minutes", "tiny", "budgets", "others", "controls", "books", "large")


if __name__ == "__main__":
    parser = study_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "decode"], default=[*PARTS, "decode"])
    study = Study(arguments := parser.parse_args())
    for part in arguments.parts:
        if part == "decode":
            study.time_decoding()
        else:
            study.table(f"study.{part}", getattr(study, part)(), arguments.seeds)
