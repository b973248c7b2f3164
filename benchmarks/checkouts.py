"""This checkout against another, in turns and in new processes: speed, and the time and memory that starting takes."""

import os
import tempfile
from functools import partial
from pathlib import Path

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

from bypath.checkpoint.source import find_folder


def run(checkout, cache, *arguments):
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src"), "BYPATH_CACHE": cache}
    return run_bypath(*arguments, "--threads", THREADS, environment=environment)


def starts(checkout, model, caches):
    """A first start and then a later one. The cache that they filled replaces the checkout's entry in `caches`."""
    if checkout in caches:
        caches[checkout].cleanup()
    caches[checkout] = tempfile.TemporaryDirectory(dir=work_path(""))  # /tmp may be in memory
    command = "generate", model, "--prompt", "Once upon a", "--max-new-tokens", 1
    first, later = (run(checkout, caches[checkout].name, *command) for _ in range(2))
    return {
        **{"First start, seconds": first["seconds"], "First start, peak MB": first["peak_mb"]},
        **{"Later start, seconds": later["seconds"], "Later start, peak MB": later["peak_mb"]},
    }


def speeds(checkout, model, caches):
    bench = partial(run, checkout, caches[checkout].name, "bench", model, "--repeats", 1, "--new-tokens", 64)
    one, eight = bench("--prompt-tokens", 512), bench("--prompt-tokens", 32, "--batch", 8)
    return {
        "Prefill, tokens a second": one["prefill_tokens_per_second"],
        "Decode, tokens a second": one["decode_tokens_per_second"],
        "Decode of 8 requests, tokens a second": eight["decode_tokens_per_second"],
    }


def compare(table, model, arguments):
    for path in find_folder(model).glob("*.safetensors"):  # so that neither side is the first to read it from disk
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    caches, checkouts = {}, {"this": CHECKOUT, "other": arguments.other}
    for measure, rounds in ((starts, arguments.starts), (speeds, arguments.rounds)):
        contenders = {side: partial(measure, checkout, model, caches) for side, checkout in checkouts.items()}
        runs = interleaved(contenders, rounds, warm_up=False)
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
    parser.add_argument("--starts", type=int, default=1, help="rounds of starting, each from an empty cache")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of `bypath bench`")
    arguments = parser.parse_args()
    if not (arguments.other / "src" / "bypath").is_dir():  # Python would silently fall back on the installed copy
        parser.error(f"{arguments.other} has no src/bypath. Give the root of a checkout.")
    arguments.other_commit = commit_of(arguments.other)
    table = Table("checkouts", arguments, "Model", "Measure", "This checkout / the other", "Ratio")
    for model in arguments.models:
        compare(table, model, arguments)
    table.save()
