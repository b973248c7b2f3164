"""Depth routing against its dense twin. The weights are random, since speed depends only on shape and on the routes."""

from functools import partial

from harness import THREADS, Table, column, interleaved, medians, new_parser, random_model, random_prompts, ratio

from bypath.engine.runtime import Runtime
from bypath.evaluate.speed import time_requests

ROUTED = {"depth_layers": list(range(1, 16, 2)), "depth_tracking": True, "depth_gate": "sigmoid"}

if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    twins = [Runtime(folder, threads=THREADS) for folder in (random_model("depth", **ROUTED), random_model("dense"))]
    headings = "Requests", "Prefill, routed / dense", "Ratio", "Decode, routed / dense", "Ratio", "KV cache, of dense"
    table = Table("depth", arguments, *headings)
    for batch in arguments.batches:
        prompts = random_prompts(batch, arguments.prompt_tokens, twins[0].spec.vocab)
        contenders = {twin: partial(time_requests, twin, prompts, arguments.new_tokens, 1.0) for twin in twins}
        routed, dense = interleaved(contenders, arguments.rounds).values()
        prefill, decode = ((column(routed, name), column(dense, name)) for name in ("prefill", "decode"))
        cells = medians(*prefill), ratio(*prefill), medians(*decode), ratio(*decode)
        table.add(batch, *cells, f"{routed[0].cache_bytes / dense[0].cache_bytes:.0%}", prefill=prefill, decode=decode)
    table.save()
