"""A GGUF file that is larger than the free memory, in Bypath and in ik_llama.cpp. Another process holds the rest."""

import json
import mmap
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from harness import THREADS, Table, medians, new_parser, ratio, time_random, watch_memory
from ik_peer import from_disk

from bypath.engine.runtime import Runtime

# -rtr is missing, since it needs all the weights in memory.
SETTINGS = ["--defer-experts", "--defer-experts --prefetch-experts", ""]
PROMPT_TOKENS, SYSTEM_BYTES = 512, 10**8  # the second is left free beside the budget, for both engines


def hold():
    """For each number of bytes on standard input, take memory until only that many are free."""
    held = []
    for line in sys.stdin:
        while (more := psutil.virtual_memory().available - int(line)) > 10**7:
            held.append(mmap.mmap(-1, min(more, 10**9), flags=mmap.MAP_PRIVATE))
            held[-1].madvise(mmap.MADV_HUGEPAGE)
            np.frombuffer(held[-1], np.uint8)[:: mmap.PAGESIZE] = 1
        print(flush=True)


def time_bypath(path, budget, steps, context):
    """As the peer is timed: after one prompt that warms it up."""
    runtime = Runtime(path, threads=THREADS, memory_bytes=int(budget), context=int(context) or None)
    draw = random.Random(0)
    time_random(runtime, draw, PROMPT_TOKENS, 1)
    speed = time_random(runtime, draw, PROMPT_TOKENS, int(steps))
    print(json.dumps({"prefill": speed.prefill, "decode": speed.decode, "read": speed.expert_bytes_read}))


def first_token(path, budget):
    runtime = Runtime(path, threads=THREADS, memory_bytes=int(budget))
    runtime.finish([runtime.generation(range(16), 1, np.argmax)])
    print("{}")


def run_own(*arguments, **environment):
    """One of the functions above, in a new process."""
    command = [sys.executable, __file__, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        peak = watch_memory(process)
        return json.load(process.stdout) | {"peak": peak}


@contextmanager
def holder():
    with subprocess.Popen(
        [sys.executable, __file__, "hold"], 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        yield lambda free: (process.stdin.write(b"%d\n" % free), process.stdout.readline())


def first_start(path, budget):
    """From an empty cache folder, to the first token of a prompt of 16."""
    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        peak = run_own("first_token", path, budget, BYPATH_CACHE=cache)["peak"]
        seconds, size = time.perf_counter() - started, sum(each.stat().st_size for each in Path(cache).rglob("*"))
    return {"seconds": seconds, "disk_bytes": size, "peak": peak}


def race(table, arguments, gigabytes, rounds):
    """After the first round the peer keeps only its best settings. A lone round skips its default and our start."""
    path, budget, settings = arguments.file, int(gigabytes * 1e9), SETTINGS[: 2 if rounds == 1 else 3]
    ours, theirs, failures = [], {}, {}
    start = first_start(path, budget) if rounds > 1 else {"peak": 0}
    for _ in range(rounds):
        ours.append(run_own("time_bypath", path, budget, 2 * arguments.new_tokens, arguments.context))
        for setting in settings:
            try:
                found = from_disk(arguments.programs, path, setting, arguments.new_tokens)
            except SystemExit as error:  # it may need more memory than there is
                failures[setting] = str(error)
                print(error, file=sys.stderr)
            else:
                theirs.setdefault(setting, []).append(found)
        best = {each: max(theirs, key=lambda name: theirs[name][0][each]) for each in ("prefill", "decode")}
        settings = sorted(set(best.values()))
    cells = [f"{max(run['peak'] for run in [start, *ours]) / 1e9:.2f}"]
    for measure, digits in (("prefill", 0), ("decode", 2)):
        rates = [[run[measure] for run in runs] for runs in (ours, theirs[best[measure]])]
        cells += [medians(*rates, digits), ratio(*rates)]
    cells.append(medians(*([run["read"] / 1e6 for run in runs] for runs in (ours, theirs[best["decode"]]))))
    table.add(gigabytes, rounds, *cells, bypath=ours, peer=theirs, failed=[*failures], first_start=start)


if __name__ == "__main__":
    if own := {each.__name__: each for each in (hold, time_bypath, first_token)}.get("".join(sys.argv[1:2])):
        sys.exit(own(*sys.argv[2:]))
    parser = new_parser(__doc__)
    parser.add_argument("programs", type=Path, help="the folder with ik_llama.cpp's programs")
    parser.add_argument("file", type=Path)
    parser.add_argument("--gigabytes", nargs="+", type=int, default=[16, 8, 4, 2], help="falling")
    parser.add_argument("--rounds", nargs="+", type=int, default=[1, 1, 2, 1], help="for each budget")
    parser.add_argument("--new-tokens", type=int, default=8, help="for the peer; Bypath decodes twice as many")
    parser.add_argument("--context", type=int, default=0, help="for Bypath; the peer has only what it uses")
    arguments = parser.parse_args()
    speeds = "Prefill: Bypath / peer", "Ratio", "Decode: Bypath / peer", "Ratio", "MB read a token: Bypath / peer"
    table = Table(
        f"short_memory.{arguments.file.stem}", arguments, "Memory, GB", "Rounds", "Bypath's peak, GB", *speeds
    )
    with holder() as leave_free:
        for gigabytes, rounds in zip(arguments.gigabytes, arguments.rounds, strict=True):
            leave_free(gigabytes * 10**9 + SYSTEM_BYTES)
            race(table, arguments, gigabytes, rounds)
            table.save()
