"""What an engine takes from the machine: time to start, memory for idle experts, and cores when they are contested."""

import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

from common import SMALL, THREADS, expert_model, interleaved, print_row, ratio
from moe_memory import tokens_and_peak

import bypath
from bypath.engine.runtime import Runtime

ROUNDS, TOKENS = 3, 128


def first_token_seconds(environment=None):
    command = [sys.executable, "-m", "bypath", "generate", SMALL, "--prompt", "Once upon a"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        if not process.stdout.read(1):
            raise RuntimeError("bypath generate printed nothing.")
        process.kill()
        return time.perf_counter() - started


def idle_experts():
    folders = [expert_model(count) for count in (4, 64)]
    layouts = [Runtime(folder).backend.runner.model.layout for folder in folders]  # the first start, which packs
    idle = (layouts[1].expert_count - layouts[0].expert_count) * layouts[0].expert_bytes
    few, many = (tokens_and_peak(str(each), "int8", None, [list(range(64))], 64)[1] for each in folders)
    growth = f"{(many - few) / idle:.1%} of {idle / 1e6:,.0f} MB"
    print_row("Peak resident memory, 64 / 4 experts", f"{many / 1e6:.0f} / {few / 1e6:.0f} MB", growth)


def rate(*engines):
    """Tokens a second over all the engines, each driven by a thread of its own."""
    started = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda engine: engine.generate([[1, 2, 3]], TOKENS, ignore_eos=True), engines))
    return len(engines) * TOKENS / (time.perf_counter() - started)


def forked_rate():
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        return child.submit(inherited_rate).result()


def inherited_rate():
    return rate(usual)


if __name__ == "__main__":
    starts = interleaved({"start": first_token_seconds}, ROUNDS)["start"]
    print_row("Warm start to the first token", f"{statistics.median(starts):.2f} s")
    idle_experts()

    usual, second = (bypath.Engine(SMALL, threads=THREADS, prefix_cache=False) for _ in range(2))
    contenders = {
        "Alone": partial(rate, usual),
        "Two engines at once, together": partial(rate, usual, second),
        "After a fork": forked_rate,
    }
    rates = interleaved(contenders, ROUNDS)
    for name in list(rates)[1:]:
        print_row(name, ratio(rates[name], rates["Alone"]))
    spent = time.process_time()
    time.sleep(1)
    print_row("Processor time in an idle second", f"{1000 * (time.process_time() - spent):.1f} ms")
