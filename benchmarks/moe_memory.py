"""A token-routed MoE in a fraction of its memory: what a budget saves, and what reading from a cold disk costs."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from common import MOE, THREADS, add_text_arguments, column, interleaved, median, print_row, ratio, text_samples

from bypath.backends.cpu.native import lazy_zeros
from bypath.engine.runtime import Runtime

PROMPT, ANSWER = 128, 96
DISK_READS = 200
# VmHWM, unlike getrusage, does not inherit the parent's peak.
PEAK_SCRIPT = """
import json, re, sys, bypath
model, weights, expert_bytes, prompts, tokens = json.loads(sys.argv[1])
engine = bypath.Engine(model, weights, 2, expert_bytes=expert_bytes)
found = [engine.generate([prompt], tokens, ignore_eos=True)[0].token_ids for prompt in prompts]
print(json.dumps([found, 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])]))
"""


class Decoding(NamedTuple):
    seconds: float  # for each token
    bytes_read: float


def tokens_and_peak(*arguments):
    """From a new process."""
    return json.loads(subprocess.check_output([sys.executable, "-c", PEAK_SCRIPT, json.dumps(arguments)]))


def budgets(model, whole, windows):
    layout = whole.backend.runner.model.layout
    total, prompts = layout.expert_count * layout.expert_bytes, [window[:PROMPT] for window in windows]
    runs = {share: tokens_and_peak(model, "int8", int(share * total), prompts, 16) for share in (1, 0.5, 0.25, 0.05)}
    print_row("Budget", "Peak MB", "Fall, of the bytes withheld", "Same tokens")
    for share, (tokens, peak) in runs.items():
        fall = f"{(runs[1][1] - peak) / ((1 - share) * total):.0%}" if share < 1 else ""
        print_row(f"{share:.0%}", f"{peak / 1e6:,.0f}", fall, tokens == runs[1][0])


def decode(runtime, window, stickiness):
    """Feed the window's own text, so that every contender routes the same tokens."""
    following = iter(window[PROMPT:])
    request = runtime.generation(window[:PROMPT], len(window) - PROMPT, lambda logits: next(following))
    request.stickiness = stickiness
    with runtime.submitted([request]):
        runtime.wait(request, lambda: request.predicted)
        before = runtime.backend.stats(request.state).expert_bytes_read
        runtime.wait(request)
    steps = request.predicted - 1
    return Decoding(
        (request.finished_at - request.first_at) / steps, (request.usage.expert_bytes_read - before) / steps
    )


def disk_rate(model):
    """Bytes a second for random experts and no other work, at the best of several depths of queue."""
    size, rates = model.layout.expert_bytes, []
    for readers in (1, 2, 4, 8):
        experts, targets = (
            random.sample(range(model.layout.expert_count), DISK_READS),
            lazy_zeros((readers, size), "u1", True),
        )
        started = time.perf_counter()
        with ThreadPoolExecutor(readers) as pool:
            list(pool.map(model.read_expert, experts, list(targets) * DISK_READS))
        rates.append(DISK_READS * size / (time.perf_counter() - started))
    return max(rates)


def cold(model, whole, windows):
    layout, layers = whole.backend.runner.model.layout, len(whole.spec.ffns("token_moe"))
    half = Runtime(model, threads=THREADS, expert_bytes=layout.expert_count * layout.expert_bytes // 2)
    half.backend.runner.experts.bypass_page_cache()
    cases = {"memory": (whole, 0), "exact": (half, 0), "sticky": (half, 0.2)}
    rotations = {name: iter([windows[0], *windows]) for name in cases}  # the first round only warms up
    contenders = {
        name: partial(lambda name, runtime, stickiness: decode(runtime, next(rotations[name]), stickiness), name, *case)
        for name, case in cases.items()
    }
    runs = interleaved(contenders | {"disk": partial(disk_rate, half.backend.runner.model)}, len(windows))
    print(f"The disk reads {statistics.median(runs['disk']) / 1e9:.2f} GB/s.")
    print_row("Case", "ms a token", "MB read", "Loads for a token and layer")
    for name in cases:
        read = statistics.fmean(column(runs[name], "bytes_read"))
        loads = read / layout.expert_bytes / layers
        print_row(name, f"{1000 * median(runs[name], 'seconds'):.1f}", f"{read / 1e6:.1f}", f"{loads:.2f}")
    exact = column(runs["exact"], "seconds")
    serial = [
        own.seconds + cold.bytes_read / rate for own, cold, rate in zip(runs["memory"], runs["exact"], runs["disk"])
    ]
    print_row("Exact, of the in-memory time plus its bytes at the disk's rate", ratio(exact, serial))
    print_row("Sticky against exact, in speed", ratio(exact, column(runs["sticky"], "seconds")))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (budgets, cold)}
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_arguments(parser, windows=2)
    parser.add_argument("--model", default=MOE)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    arguments = parser.parse_args()
    runtime = Runtime(arguments.model, threads=THREADS)
    samples = text_samples(runtime.folder, arguments, PROMPT + ANSWER)
    for case in arguments.cases:
        cases[case](arguments.model, runtime, [window for windows in samples.values() for window in windows])
