"""What test_arm.py runs on both processors. It needs no torch, so the models must have been packed already."""

import json
import sys

import bypath
from bypath.backends.cpu.kernels.isa import ISA

PROMPTS = [[1, 2, 3], list(range(5, 45)), [7, 8] * 6]


def tokens_and_logprobs(engine, prompts):
    return [(done.token_ids, done.logprobs) for done in engine.generate(prompts, 12, 1.0, 0, logprobs=0)]


def run(folder, weights, options):
    engine = bypath.Engine(folder, weights, 2, **options)
    lone = bypath.Engine(folder, weights, 1, prefix_cache=False, draft=None, **options)
    alone = [tokens_and_logprobs(lone, [prompt])[0] for prompt in PROMPTS]
    # The second batch starts from the prefix cache.
    is_invariant = all(tokens_and_logprobs(engine, PROMPTS) == alone for _ in range(2))
    return {"logprobs": engine.score([1, 2, 3], range(4, 44)), "is_invariant": is_invariant}


if __name__ == "__main__":
    print(json.dumps({"isa": ISA.name, "results": [run(*case) for case in json.loads(sys.argv[1])]}))
