"""The same GGUF file in Bypath, ik_llama.cpp and llama.cpp, with all of it in memory, at several lengths of prompt."""

import random
import statistics
import sys
import time
from functools import partial
from operator import truediv
from pathlib import Path

from harness import THREADS, Table, column, interleaved, medians, new_parser, random_prompts, ratio
from ik_peer import TURN_SECONDS, Rates, sweep, upstream_rates

from bypath.engine.runtime import Runtime

IK_SETTINGS = ["", "-rtr", "-rtr -mqkv -muge"]
UPSTREAM_SETTINGS = ["-fa 1", "-fa 0"]
WARM_UP_TOKENS, LEAST_TURNS = 2048, 4


def race_once(runtime, draw, peer, length, steps):
    """Bypath's rates and the peer's. The tokens are random, since they decide the experts, and a model's could loop."""
    vocab = runtime.spec.vocab
    request = runtime.generation(
        [draw.randrange(vocab) for _ in range(length)], 20 * steps, lambda _: draw.randrange(vocab)
    )

    def run_for(seconds):
        """The tokens made, at least one, and the time taken."""
        start, before = time.perf_counter(), request.predicted
        runtime.wait(request, lambda: request.predicted > before and time.perf_counter() > start + seconds)
        return request.predicted - before, time.perf_counter() - start

    with runtime.submitted([request]):
        _, prefill_seconds = run_for(0)
        theirs, turns = peer(length, steps, partial(run_for, TURN_SECONDS))
    if len(turns) < LEAST_TURNS:
        raise SystemExit("The peer had finished before the engines could take turns. Raise --new-tokens.")
    tokens, seconds = map(sum, zip(*turns))
    return Rates(length / prefill_seconds, tokens / seconds), theirs


def race(table, path, arguments):
    """Every peer and setting has a trial at the first length. The best for each measure then run the rounds."""
    runtime, draw = Runtime(path, threads=THREADS), random.Random(0)
    warm_up = random_prompts(1, WARM_UP_TOKENS, runtime.spec.vocab)[0]
    runtime.finish([runtime.scoring([0], warm_up)])  # which reads the experts
    peers = {f"ik_llama.cpp {each}".strip(): partial(sweep, arguments.programs, path, each) for each in IK_SETTINGS}
    for each in UPSTREAM_SETTINGS if arguments.upstream else ():
        peers[f"llama.cpp {each}"] = partial(upstream_rates, arguments.upstream, path, each)

    def rounds_against(names, length, rounds):
        """By measure and then by peer, Bypath's rates and the peer's."""
        contenders = {
            name: partial(race_once, runtime, draw, peers[name], length, arguments.new_tokens) for name in names
        }
        results = interleaved(contenders, rounds, warm_up=False)
        return {
            measure: {name: [column(side, measure) for side in zip(*pairs)] for name, pairs in results.items()}
            for measure in Rates._fields
        }

    trials = rounds_against(peers, arguments.lengths[0], 1)
    print(trials, file=sys.stderr)
    best = sorted({closest(by_peer) for by_peer in trials.values()})
    for length, rounds in zip(arguments.lengths, arguments.rounds, strict=True):
        found, cells = rounds_against(best, length, rounds), []
        for measure, by_peer in found.items():
            ours, theirs = by_peer[closest(by_peer)]
            cells += [medians(ours, theirs, measure == "decode"), ratio(ours, theirs)]
        table.add(path.stem, f"{length:,}", rounds, *cells, trials=trials, **found)


def closest(by_peer):
    """The peer against which Bypath does worst."""
    return min(by_peer, key=lambda name: statistics.median(map(truediv, *by_peer[name])))


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("programs", type=Path, help="the folder with ik_llama.cpp's programs")
    parser.add_argument("file", type=Path)
    parser.add_argument("--upstream", type=Path, help="the folder with llama.cpp's programs")
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 4096, 16384], help="multiples of 512")
    parser.add_argument("--rounds", nargs="+", type=int, default=[7, 4, 1], help="for each length")
    parser.add_argument("--new-tokens", type=int, default=96, help="for the peer; Bypath decodes for as long")
    arguments = parser.parse_args()
    headings = "File", "Prompt", "Rounds", "Prefill: Bypath / peer", "Ratio", "Decode: Bypath / peer", "Ratio"
    table = Table(f"gguf_speed.{arguments.file.stem}", arguments, *headings)
    race(table, arguments.file, arguments)
    table.save()
