"""How much of the time that reading experts takes is hidden behind computing, with half of them in memory."""

import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from harness import MOE, THREADS, Table, interleaved, new_parser, ratio, short_name, text_windows

from bypath.backends.cpu.expert_cache import READERS
from bypath.backends.cpu.native import lazy_zeros
from bypath.backends.cpu.sizes import DISK_BLOCK, round_up
from bypath.engine.runtime import Runtime
from bypath.evaluate.speed import time_requests

PROMPT, STEPS, PROBED_EXPERTS = 128, 96, 400


def decode(runtime, windows):
    """The seconds and the bytes read for a token, with the text's own tokens fed one at a time."""
    window = next(windows)
    tokens = iter(window[PROMPT:])
    speed = time_requests(runtime, [window[:PROMPT]], STEPS, sample=lambda _: next(tokens))
    return 1 / speed.decode, speed.expert_bytes_read


def disk_rate(model, buffers, draw):
    """Bytes a second, when the readers do nothing but read experts at random, past the page cache."""

    def read_one(buffer):
        bank = draw.choice(model.layout.banks)
        member, done = draw.randrange(bank.experts), 0
        for read in model.expert_reads(bank):
            start = (read.offset + member * read.size) // DISK_BLOCK * DISK_BLOCK
            done += os.preadv(
                model.descriptor(read.file), [memoryview(buffer)[: round_up(read.size, DISK_BLOCK)]], start
            )
        return done

    with ThreadPoolExecutor(READERS) as pool:
        started = time.perf_counter()
        done = sum(pool.map(lambda buffer: sum(read_one(buffer) for _ in range(PROBED_EXPERTS // READERS)), buffers))
        return done / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=[MOE])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    headings = "In memory, ms", "MB read", "The reads alone, ms", "With half, ms", "Share of the sum"
    table = Table("hidden_reads", arguments, "Model", *headings)
    for source in arguments.models:
        windows = text_windows(source, arguments.text.read_text("utf-8"), arguments.rounds + 1, PROMPT + STEPS + 4)
        whole = Runtime(source, threads=THREADS)
        for window in windows:  # so that every expert which the text needs is in memory
            whole.finish([whole.scoring(window[:1], window[1:])])
        half_bytes = whole.backend.runner.model.layout.all_expert_bytes // 2
        with patch("bypath.backends.cpu.start.bypasses_page_cache", lambda *given: True):
            half = Runtime(source, threads=THREADS, expert_bytes=half_bytes)
        model = half.backend.runner.model
        buffers = lazy_zeros((READERS, round_up(model.layout.expert_bytes, 2**21)), np.uint8, huge_pages=True)
        contenders = {name: partial(decode, each, iter(windows)) for name, each in (("whole", whole), ("half", half))}
        runs = interleaved(
            contenders | {"disk": partial(disk_rate, model, buffers, random.Random(0))}, arguments.rounds
        )
        (memory, _), (cold, read) = zip(*runs["whole"]), zip(*runs["half"])
        reading = [size / rate for size, rate in zip(read, runs["disk"])]
        cells = [
            f"{statistics.median(each) * unit:.1f}"
            for each, unit in zip((memory, read, reading, cold), (1e3, 1e-6, 1e3, 1e3))
        ]
        table.add(short_name(source), *cells, ratio(cold, [*map(sum, zip(memory, reading))]), **runs)
    table.settings["models"] = [*map(short_name, arguments.models)]
    table.save()
