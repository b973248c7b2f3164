"""What routing and batching save on the int8 engine: a 512-token prompt, then 128 sampled tokens.

The models have random weights, since speed depends only on shape and on the realised share.
"""

import argparse
from functools import partial

import psutil
from common import (
    SMALL,
    THREADS,
    column,
    expert_model,
    interleaved,
    median,
    print_row,
    random_model,
    random_prompts,
    ratio,
)

from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.evaluate.speed import time_requests

PROMPT, STEPS = 512, 128


def race(runtimes, batch, rounds):
    prompts = random_prompts(batch, PROMPT, runtimes[0].spec.vocab)
    contenders = {runtime: partial(time_requests, runtime, prompts, STEPS, 1.0) for runtime in runtimes}
    return interleaved(contenders, rounds).values()


def resident_cache(runtime, batch):
    """The memory that the system gets back when the requests end."""
    prompts = random_prompts(batch, PROMPT, runtime.spec.vocab)
    requests = [runtime.generation(prompt, 1024, Sampler(1.0, seed=0)) for prompt in prompts]
    with runtime.submitted(requests):
        runtime.run_until(lambda: requests[-1].predicted)
        held = psutil.Process().memory_info().rss
    return held - psutil.Process().memory_info().rss


def depth(rounds):
    routed = random_model("depth", depth_layers=list(range(1, 16, 2)), depth_tracking=True, depth_gate="sigmoid")
    runtimes = [Runtime(folder, threads=THREADS) for folder in (routed, random_model("dense"))]
    print_row("Batch", "Decode", "Ratio", "Dense bytes / routed", "Prefill ratio", "Cache slots", "Cache resident")
    for batch, repeats in ((1, rounds), (32, 1)):
        ours, dense = race(runtimes, batch, repeats)
        resident = [resident_cache(runtime, batch) / 1e6 for runtime in runtimes]
        print_row(
            batch,
            f"{median(ours, 'decode'):.0f} / {median(dense, 'decode'):.0f}",
            ratio(column(ours, "decode"), column(dense, "decode")),
            f"{dense[0].step_bytes / ours[0].step_bytes:.2f}" if batch == 1 else "",
            ratio(column(ours, "prefill"), column(dense, "prefill")),
            f"{ours[0].cache_bytes / dense[0].cache_bytes:.0%}",
            f"{resident[0]:.1f} / {resident[1]:.1f} MB, {resident[0] / resident[1]:.0%}",
        )


def experts(rounds):
    ours, dense = race([Runtime(each, threads=THREADS) for each in (expert_model(4), random_model("dense"))], 1, rounds)
    for name in ("decode", "prefill"):
        print_row(f"Experts / dense of the active size, {name}", ratio(column(ours, name), column(dense, name)))


def batching(rounds):
    runtime = Runtime(SMALL, threads=THREADS)
    for length in (64, PROMPT):
        prompts = random_prompts(8, length, runtime.spec.vocab)
        contenders = {count: partial(time_requests, runtime, prompts[:count], STEPS) for count in (8, 1)}
        eight, one = interleaved(contenders, rounds).values()
        rates = f"{median(eight, 'decode'):.0f} / {median(one, 'decode'):.0f}"
        print_row(f"Eight / one, prompts of {length}", rates, ratio(column(eight, "decode"), column(one, "decode")))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (depth, experts, batching)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    arguments = parser.parse_args()
    for case in arguments.cases:
        cases[case](arguments.rounds)
