"""Eight streaming clients against the engine alone and llama.cpp's batches, and the stall that a long prompt causes."""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from common import SMALL, THREADS, interleaved, print_row, ratio, text_windows
from llama_peer import LlamaPeer, gguf_file
from server_process import posted, serving

from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler

CLIENTS, PROMPT, NEW, LONG_PROMPT = 8, 32, 128, 4096


def stream(port, prompt, most=NEW):
    """When each event arrived."""
    asked = {"prompt": prompt, "max_tokens": most, "temperature": 0, "ignore_eos": True, "stream": True}
    with posted(port, asked | {"stream_options": {"include_usage": True}}) as connection:
        events = [(time.perf_counter(), line) for line in connection.getresponse() if line.startswith(b"data: {")]
    assert json.loads(events[-1][1][6:])["usage"]["completion_tokens"] == most
    return [arrived for arrived, _ in events]


def rate(run, windows):
    """Tokens a second, prompts included. Every call has new prompts, so that no cache helps."""
    batches = iter(windows)

    def timed():
        started = time.perf_counter()
        run(next(batches))
        return CLIENTS * NEW / (time.perf_counter() - started)

    return timed


def longest_stall(port, pool, prompts, long_prompt):
    streams = [pool.submit(stream, port, prompt, 600) for prompt in prompts[1:]]
    time.sleep(1)
    sent, *_, answered = stream(port, long_prompt, 1)
    times = [np.array(each.result()) for each in streams]
    assert all(each[0] < sent and answered < each[-1] for each in times), "The streams must outlast the long prompt."
    return max(np.diff(each[each > sent - 0.2]).max() for each in times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    runtime = Runtime(SMALL, "int8", THREADS)
    windows = text_windows(runtime.folder, arguments.text, (arguments.rounds + 2) * CLIENTS, PROMPT)
    *windows, spare = windows.reshape(-1, CLIENTS, PROMPT).tolist()
    peers = {flash: LlamaPeer(gguf_file(SMALL, "Q8_0"), CLIENTS * 256, flash, CLIENTS) for flash in (True, False)}

    with serving(SMALL, "--threads", THREADS) as (_, port), ThreadPoolExecutor(CLIENTS) as pool:
        contenders = {
            "server": lambda prompts: list(pool.map(partial(stream, port), prompts)),
            "engine": lambda prompts: runtime.finish([runtime.generation(each, NEW, Sampler()) for each in prompts]),
            "llama.cpp, flash attention": partial(peers[True].generate, new_tokens=NEW),
            "llama.cpp": partial(peers[False].generate, new_tokens=NEW),
        }
        runs = interleaved({name: rate(run, windows) for name, run in contenders.items()}, arguments.rounds)
        for name, rates in runs.items():
            print_row(name, round(statistics.median(rates)), ratio(runs["server"], rates))
        (long_prompt,) = text_windows(runtime.folder, arguments.text, 1, LONG_PROMPT + 1)[:, 1:].tolist()
        print_row("Longest stall", f"{longest_stall(port, pool, spare, long_prompt):.2f} s")
