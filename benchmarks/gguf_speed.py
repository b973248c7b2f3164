"""The same GGUF file in Bypath, ik_llama.cpp and llama.cpp, with all of it in memory, at several lengths of prompt."""

import random
import statistics
import sys
from functools import partial
from pathlib import Path

from harness import THREADS, Table, medians, new_parser, random_prompts, ratio, time_random
from ik_peer import sweep, upstream_rates

from bypath.engine.runtime import Runtime

IK_SETTINGS = ["", "-rtr", "-rtr -mqkv -muge"]
UPSTREAM_SETTINGS = ["-fa 1", "-fa 0"]
WARM_UP_TOKENS = 2048


def race(table, path, arguments):
    """Every peer and setting has a trial at the first length. The best for each measure then run the rounds."""
    runtime, draw = Runtime(path, threads=THREADS), random.Random(0)
    warm_up = random_prompts(1, WARM_UP_TOKENS, runtime.spec.vocab)[0]
    runtime.finish([runtime.scoring([0], warm_up)])  # which reads the experts
    peers = {f"ik_llama.cpp {each}".strip(): partial(sweep, arguments.programs, path, each) for each in IK_SETTINGS}
    for each in UPSTREAM_SETTINGS if arguments.upstream else ():
        peers[f"llama.cpp {each}"] = partial(upstream_rates, arguments.upstream, path, each)
    first = arguments.lengths[0]
    trials = {name: peer([first], arguments.new_tokens)[first] for name, peer in peers.items()}
    best = sorted({max(trials, key=lambda name: trials[name][measure]) for measure in range(2)})
    print(trials, file=sys.stderr)

    ours, theirs = {length: [] for length in arguments.lengths}, {length: {} for length in arguments.lengths}
    for number in range(max(arguments.rounds)):
        lengths = [length for length, rounds in zip(arguments.lengths, arguments.rounds) if number < rounds]
        for length in lengths:
            ours[length].append(time_random(runtime, draw, length, 2 * arguments.new_tokens))
        for name in best:
            for length, rates in peers[name](lengths, arguments.new_tokens).items():
                theirs[length].setdefault(name, []).append(rates)
    for length in arguments.lengths:
        cells, figures = [], {"trials": trials}
        for measure in ("prefill", "decode"):
            rates = [getattr(run, measure) for run in ours[length]]
            by_setting = {name: [getattr(run, measure) for run in runs] for name, runs in theirs[length].items()}
            best = max(by_setting.values(), key=statistics.median)
            cells += [medians(rates, best, measure == "decode"), ratio(rates, best)]
            figures[measure] = {"bypath": rates, "peer": by_setting}
        table.add(path.stem, f"{length:,}", len(ours[length]), *cells, **figures)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("programs", type=Path, help="the folder with ik_llama.cpp's programs")
    parser.add_argument("file", type=Path)
    parser.add_argument("--upstream", type=Path, help="the folder with llama.cpp's programs")
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 4096, 16384], help="multiples of 512, rising")
    parser.add_argument("--rounds", nargs="+", type=int, default=[7, 4, 1], help="for each length")
    parser.add_argument("--new-tokens", type=int, default=32, help="for the peer; Bypath decodes twice as many")
    arguments = parser.parse_args()
    headings = "File", "Prompt", "Rounds", "Prefill: Bypath / peer", "Ratio", "Decode: Bypath / peer", "Ratio"
    table = Table(f"gguf_speed.{arguments.file.stem}", arguments, *headings)
    race(table, arguments.file, arguments)
    table.save()
