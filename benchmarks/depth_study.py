"""Does depth routing beat the dense model of its cost? Every twin here has the same FLOPs a token, and in all.

One seed chooses among the candidates, on the corpus's held-out text. Then the `depth` recipe meets the better control
over several seeds, and on the report text too. A finished run is kept. The part `time` needs an idle machine.
"""

from dataclasses import replace

from harness import Table, ratio
from study_runs import Runs, study_parser

from bypath.data.corpus import HELD_OUT_SHARE
from bypath.model.block import Block
from bypath.model.context import Choices
from bypath.train.measure import decode_rates
from bypath.train.recipes import model_config
from bypath.train.setup import training_flops
from bypath.train.twins import twin_settings

FLOPS, ROW_LENGTH = 3e13, 128
PARTS = ("choose", "seeds", "time")


class FfnBlock(Block):
    """A routed block with no attention. Saved with an `o_proj` of zeros, it scores the same on the engine."""

    def _run(self, hidden, context):
        return hidden + self.mlp(self.post_attention_layernorm(hidden), context).output, Choices()


def cost(settings, has_attention=True):
    config = model_config(settings)
    mixer, share = config.spec().layers[1].mixer, config.depth_capacity
    attention = 2 * config.hidden_size * mixer.rows() * share + mixer.flops(ROW_LENGTH * share) / ROW_LENGTH
    return training_flops(config, ROW_LENGTH) - 3 * len(config.depth_layers) * attention * (not has_attention)


class DepthStudy(Runs):
    def candidates(self):
        twins = twin_settings(["control", "depth"], replace(self.base, model={"num_hidden_layers": 8}, flops=FLOPS))
        depth, controls = twins["depth"], (twins[name] for name in ("control", "other-control"))

        def like_depth(has_attention=True, **changes):
            """The full layers' FFNs take up the difference in cost."""
            shapes = (depth.model | changes | {"intermediate_size": width} for width in range(8, 400, 8))
            twins = (replace(depth, model=shape) for shape in shapes)
            return min(twins, key=lambda twin: abs(cost(twin, has_attention) - cost(depth)))

        ffn = like_depth(has_attention=False, depth_intermediate_size=256)
        return {
            **{f"control-{twin.model['num_hidden_layers']}": twin for twin in controls},
            "depth": depth,
            "capacity-25": like_depth(depth_capacity=0.25, depth_intermediate_size=96),
            "ffn-alone": replace(ffn, flops=None, tokens=int(FLOPS / cost(ffn, has_attention=False))),
        }

    def pair(self):
        """The better control, and the recipe."""
        twins = self.candidates()
        controls = (name for name in twins if name.startswith("control"))
        best = min(controls, key=lambda name: self.result(name, twins[name], 0)["bits_per_byte"])
        return {best: twins[best], "depth": twins["depth"]}

    def before_training(self, name, run):
        for block in run.stepper.model.model.layers if name == "ffn-alone" else ():
            if block.router is not None:
                block.__class__ = FfnBlock
                block.self_attn.o_proj.weight.data.zero_()
        for optimizer in run.stepper.optimizers if name == "ffn-alone" else ():
            blocks = (block for block in run.stepper.model.model.layers if isinstance(block, FfnBlock))
            idle = {parameter for block in blocks for parameter in block.self_attn.parameters()}
            for group in optimizer.param_groups:
                group["params"] = [each for each in group["params"] if each not in idle]

    def choose(self):
        self.table("depth_study.choose", self.pair() | self.candidates(), 1, ["Held out"])

    def seeds(self):
        self.table("depth_study.seeds", self.pair(), self.arguments.seeds)

    def time(self):
        """For equal time, `depth` gets the tokens that it can take in its control's time, with one seed."""
        (name, control), (_, depth) = (pair := self.pair()).items()
        steps = self.step_seconds("depth", {key: replace(twin, flops=None) for key, twin in pair.items()})
        tokens = self.result(name, control, 0)["training"]["tokens"] * steps[name] / steps["depth"]
        self.table(
            "depth_study.time", {name: control, "depth-in-its-time": replace(depth, flops=None, tokens=int(tokens))}, 1
        )

        table = Table("depth_study.decoding", self.arguments, "Seed", "`depth` against its control")
        for seed in range(self.arguments.seeds):
            folders = [self.out / f"{each}-{seed}" for each in ("depth", name)]
            table.add(seed, ratio(*zip(*(decode_rates(folders, self.corpus, HELD_OUT_SHARE, 1) for _ in range(5)))))
        table.save()


if __name__ == "__main__":
    parser = study_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    study = DepthStudy(arguments := parser.parse_args())
    for part in arguments.parts:
        getattr(study, part)()
