"""Dense models against llama.cpp and transformers: a prompt, then 128 greedy tokens.

llama.cpp runs with and without flash attention, and its better median counts in each cell.
"""

import argparse
import time
from functools import partial

import llama_cpp
from common import LARGE, SMALL, THREADS, column, interleaved, median, print_row, random_prompts, ratio
from llama_peer import LlamaPeer, Rates, gguf_file

from bypath.backends.cpu.kernels.isa import ISA
from bypath.engine.runtime import Runtime
from bypath.evaluate.speed import read_bandwidth, time_requests

STEPS = 128
CASES = [
    (SMALL, "int8", "Q8_0", 512),
    (SMALL, "int4", "Q4_0", 512),
    (LARGE, "int8", "Q8_0", 512),
    (LARGE, "int4", "Q4_0", 512),
    (SMALL, "int8", "Q8_0", 2048),
    (SMALL, "int8", "transformers", 512),
]


def transformers_peer(source):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def seconds(prompt, tokens):
        started = time.perf_counter()
        model.generate(torch.tensor([prompt]), min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
        return time.perf_counter() - started

    def run(prompt, steps):
        prefill = seconds(prompt, 1)
        return Rates(len(prompt) / prefill, steps / (seconds(prompt, 1 + steps) - prefill))

    return run


def compare(source, weights, peer, length, rounds):
    runtime = Runtime(source, weights, THREADS)
    (prompt,) = random_prompts(1, length, runtime.spec.vocab)
    if peer == "transformers":
        peers = {"float32": transformers_peer(source)}
    else:
        peers = {flash: LlamaPeer(gguf_file(source, peer), length + STEPS + 1, flash).time for flash in (True, False)}
    contenders = {name: partial(run, prompt, STEPS) for name, run in peers.items()}
    runs = interleaved({"ours": partial(time_requests, runtime, [prompt], STEPS), **contenders}, rounds)
    ours, cells = runs.pop("ours"), []
    for name in ("decode", "prefill"):
        best = max(runs.values(), key=partial(median, name=name))
        cells += [f"{median(ours, name):.0f} / {median(best, name):.0f}", ratio(column(ours, name), column(best, name))]
    ceiling = ours[0].step_bytes * median(ours, "decode") / read_bandwidth(THREADS)
    print_row(source.rpartition("/")[2], f"{weights} / {peer}", length, *cells, f"{ceiling:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    arguments = parser.parse_args()
    print(f"Bypath: {ISA.name}. llama.cpp {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}")
    print(f"A plain read of memory: {read_bandwidth(THREADS) / 1e9:.1f} GB/s")
    print_row("Model", "Weights", "Prompt", "Decode", "Ratio", "Prefill", "Ratio", "Of the bandwidth")
    for case in arguments.cases:
        compare(*CASES[case], arguments.rounds)
