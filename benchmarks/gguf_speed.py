"""The same GGUF file in Bypath and in ik_llama.cpp, with all of it in memory, at several lengths of prompt."""

import random
import statistics
from pathlib import Path

from harness import THREADS, Table, medians, new_parser, random_prompts, ratio, time_random
from ik_peer import sweep

from bypath.engine.runtime import Runtime

SHORT_SETTINGS = ["", "-rtr", "-rtr -mqkv -muge", "--defer-experts", "--defer-experts --prefetch-experts"]
LONG_SETTINGS = SHORT_SETTINGS[:2]  # the others change only how the weights are loaded or merged
WARM_UP_TOKENS = 2048


def race(table, path, arguments):
    runtime, draw = Runtime(path, threads=THREADS), random.Random(0)
    runtime.finish(
        [runtime.scoring([0], random_prompts(1, WARM_UP_TOKENS, runtime.spec.vocab)[0])]
    )  # reads the experts
    ours, theirs = {length: [] for length in arguments.lengths}, {length: {} for length in arguments.lengths}
    for number in range(max(arguments.rounds)):
        lengths = [length for length, rounds in zip(arguments.lengths, arguments.rounds) if number < rounds]
        for length in lengths:
            ours[length].append(time_random(runtime, draw, length, 4 * arguments.new_tokens))
        for setting in SHORT_SETTINGS:
            own = lengths if setting in LONG_SETTINGS else lengths[:1]
            for length, rates in sweep(arguments.programs, path, setting, own, arguments.new_tokens).items():
                theirs[length].setdefault(setting, []).append(rates)
    for length in arguments.lengths:
        cells, figures = [], {}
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
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 4096, 16384], help="multiples of 512, rising")
    parser.add_argument("--rounds", nargs="+", type=int, default=[7, 4, 1], help="for each length")
    parser.add_argument("--new-tokens", type=int, default=32, help="for the peer; Bypath decodes four times as many")
    arguments = parser.parse_args()
    headings = "File", "Prompt", "Rounds", "Prefill: Bypath / peer", "Ratio", "Decode: Bypath / peer", "Ratio"
    table = Table(f"gguf_speed.{arguments.file.stem}", arguments, *headings)
    race(table, arguments.file, arguments)
    table.save()
