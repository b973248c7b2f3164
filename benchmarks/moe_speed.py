"""A token-routed MoE in memory, against ik_llama.cpp.

Both sides get the same kind of tokens, since those decide the experts. The peer runs with and without repacking and
merged matrices, and its best median counts in each cell.
"""

import argparse
import random
from functools import partial
from pathlib import Path

from common import MOE, THREADS, column, interleaved, median, print_row, random_prompts, ratio
from ik_peer import SETTINGS, IkPeer

from bypath.backends.cpu.kernels.isa import ISA
from bypath.engine.runtime import Runtime
from bypath.evaluate.speed import time_requests

FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT, STEPS = 512, 64
BATCH, BATCH_PROMPT, BATCH_STEPS = 8, 32, 32


def race(label, ours, theirs, rounds, measures):
    runs = interleaved({"ours": ours, **{setting: partial(theirs, *setting) for setting in SETTINGS}}, rounds)
    own = runs.pop("ours")
    for name in measures:
        best = max(runs.values(), key=partial(median, name=name))
        rates = f"{median(own, name):.0f} / {median(best, name):.0f}"
        print_row(label, name, rates, ratio(column(own, name), column(best, name)))


def compare(programs, model, weights, rounds):
    runtime, peer = Runtime(model, weights, THREADS), IkPeer(programs, model, FORMATS[weights])
    label, draw, vocab = f"{weights} / {FORMATS[weights]}", random.Random(0), runtime.spec.vocab
    alone = partial(
        time_requests, runtime, random_prompts(1, PROMPT, vocab), STEPS, sample=lambda _: draw.randrange(vocab)
    )
    race(label, alone, partial(peer.time_one, PROMPT, STEPS), rounds, ("decode", "prefill"))
    together = partial(time_requests, runtime, [[0] * BATCH_PROMPT] * BATCH, BATCH_STEPS, sample=lambda _: 0)
    race(f"{label}, eight", together, partial(peer.time_batch, BATCH, BATCH_PROMPT, BATCH_STEPS), rounds, ["decode"])
    varied = time_requests(runtime, random_prompts(BATCH, BATCH_PROMPT, vocab), BATCH_STEPS, temperature=1.0)
    print_row(f"{weights}, eight that differ", "decode", f"{varied.decode:.0f}", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with ik_llama.cpp's programs")
    parser.add_argument("--model", default=MOE)
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Bypath: {ISA.name}")
    print_row("Ours / peer", "Measure", "Tokens a second", "Ratio")
    for weights in arguments.weights:
        compare(arguments.programs, arguments.model, weights, arguments.rounds)
