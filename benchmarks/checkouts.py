"""This checkout against another, in turns and in new processes: speed, and the time and memory that starting takes."""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen

from harness import (
    CHECKOUT,
    MOE,
    SMALL,
    THREADS,
    Table,
    commit_of,
    interleaved,
    medians,
    new_parser,
    ratio,
    run_bypath,
    short_name,
    work_path,
)

from bypath.checkpoint.source import open_source

# Each side stays loaded, and runs a round for each line that it reads. Short turns keep drift out of the ratios.
WORKER = """
import json, random, sys
from bypath.engine.runtime import Runtime
from bypath.evaluate.speed import time_requests

runtime, draw = Runtime(sys.argv[1], None, int(sys.argv[2])), random.Random(0)
ids = [draw.randrange(runtime.spec.vocab) for _ in range(256)]
for _ in sys.stdin:
    one = time_requests(runtime, [ids], 32)
    eight = time_requests(runtime, [ids[start : start + 8] for start in range(0, 64, 8)], 16)
    print(json.dumps([one.prefill, one.decode, eight.decode]), flush=True)
"""
RATES = ("Prefill, tokens a second", "Decode, tokens a second", "Decode of 8 requests, tokens a second")


def environment_of(checkout, caches):
    return os.environ | {"PYTHONPATH": str(checkout.resolve() / "src"), "BYPATH_CACHE": caches[checkout].name}


def starts(checkout, model, caches):
    """A first start and then a later one. The cache that they filled replaces the checkout's entry in `caches`."""
    if checkout in caches:
        caches[checkout].cleanup()
    caches[checkout] = tempfile.TemporaryDirectory(dir=work_path(""))  # /tmp may be in memory
    command = "generate", model, "--prompt", "Once upon a", "--max-new-tokens", 1, "--threads", THREADS
    first, later = (run_bypath(*command, environment=environment_of(checkout, caches)) for _ in range(2))
    return {
        **{"First start, seconds": first["seconds"], "First start, peak MB": first["peak_mb"]},
        **{"Later start, seconds": later["seconds"], "Later start, peak MB": later["peak_mb"]},
    }


def start_worker(checkout, model, caches):
    command = [sys.executable, "-c", WORKER, model, str(THREADS)]
    return Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=environment_of(checkout, caches))


def speeds(worker):
    print(file=worker.stdin, flush=True)
    return dict(zip(RATES, json.loads(worker.stdout.readline())))


def compare(table, model, arguments):
    for path in open_source(model).path.glob("*.safetensors"):  # so that neither side is the first to read it from disk
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    caches, checkouts = {}, {"this": CHECKOUT, "other": arguments.other}
    starting = {side: partial(starts, checkout, model, caches) for side, checkout in checkouts.items()}
    started = interleaved(starting, arguments.starts, warm_up=False)
    with start_worker(CHECKOUT, model, caches) as this, start_worker(arguments.other, model, caches) as other:
        timed = interleaved({"this": partial(speeds, this), "other": partial(speeds, other)}, arguments.rounds)
    for runs in (started, timed):
        for name in runs["this"][0]:
            this, other = ([figures[name] for figures in runs[side]] for side in checkouts)
            cells = medians(this, other, digits=1 if name.endswith("seconds") else 0), ratio(this, other)
            table.add(short_name(model), name, *cells, this=this, other=other)
    for cache in caches.values():
        cache.cleanup()


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("other", type=Path, help="a checkout of another commit")
    parser.add_argument("--models", nargs="+", default=[SMALL, MOE])
    parser.add_argument("--starts", type=int, default=3, help="rounds of starting, each from an empty cache")
    parser.add_argument("--rounds", type=int, default=21, help="rounds of the speeds")
    arguments = parser.parse_args()
    if not (arguments.other / "src" / "bypath").is_dir():  # Python would silently fall back on the installed copy
        parser.error(f"{arguments.other} has no src/bypath. Give the root of a checkout.")
    arguments.other_commit = commit_of(arguments.other)
    table = Table("checkouts", arguments, "Model", "Measure", "This checkout / the other", "Ratio")
    for model in arguments.models:
        compare(table, model, arguments)
    table.save()
