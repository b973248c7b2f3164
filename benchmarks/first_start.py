"""From launch to the first token with an empty cache, so with compiling and packing, against an older checkout."""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

from common import interleaved, print_row, ratio
from footprint import first_token_seconds


def cold_seconds(checkout):
    with tempfile.TemporaryDirectory() as cache:
        return first_token_seconds(os.environ | {"BYPATH_CACHE": cache, "PYTHONPATH": str(checkout / "src")})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("older", type=Path, help="a checkout of another commit")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkouts = Path(__file__).parents[1], arguments.older
    ours, theirs = interleaved({each: partial(cold_seconds, each) for each in checkouts}, arguments.rounds).values()
    print_row("First start", f"{statistics.median(ours):.1f} / {statistics.median(theirs):.1f} s", ratio(ours, theirs))
