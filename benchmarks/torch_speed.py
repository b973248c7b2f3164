"""The torch backend against transformers' generate, on one device and in one float type: prefill and decoding."""

import argparse
import statistics
import time
from functools import partial

import torch
from common import SMALL, interleaved, print_row, random_prompts, ratio
from transformers import AutoModelForCausalLM

import bypath
from bypath.backends.torch.backend import DTYPES

PROMPT = 32


def rate(generate, prompts, tokens):
    started = time.perf_counter()
    generate(prompts, tokens)
    return len(prompts) * tokens / (time.perf_counter() - started)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--weights", choices=DTYPES, default="bf16")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    engine = bypath.Engine(
        arguments.model, arguments.weights, device=arguments.device, backend="torch", prefix_cache=False
    )
    stock = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=DTYPES[arguments.weights]).to(arguments.device)

    def theirs(prompts, tokens):
        ids = torch.tensor(prompts, device=arguments.device)
        return stock.generate(
            ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0
        ).tolist()

    print_row("Requests", "Ours / transformers", "Ratio")
    for requests in (1, 32):
        prompts, sides = (
            random_prompts(requests, PROMPT, stock.config.vocab_size),
            (partial(engine.generate, ignore_eos=True), theirs),
        )
        ours, peer = interleaved(
            {side: partial(rate, side, prompts, arguments.tokens) for side in sides}, arguments.rounds
        ).values()
        print_row(requests, f"{statistics.median(ours):.0f} / {statistics.median(peer):.0f}", ratio(ours, peer))
