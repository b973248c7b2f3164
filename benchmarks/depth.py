"""Depth routing against dense models. The weights are random, since speed depends only on shape and on the routes."""

from functools import partial

from harness import (
    RANDOM_SHAPE,
    THREADS,
    Table,
    column,
    interleaved,
    medians,
    new_parser,
    random_model,
    random_prompts,
    ratio,
)

from bypath.engine.runtime import Runtime
from bypath.evaluate.speed import time_requests
from bypath.train.recipes import model_config, model_fields
from bypath.train.settings import Settings
from bypath.train.twins import twin_settings

ALTERNATE = {"depth_layers": list(range(1, 16, 2)), "depth_tracking": True, "depth_gate": "sigmoid"}
# So that not even the control fits a CPU's cache.
WIDE = {"hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 24}


def pairs(row_length):
    """The folders of a routed model and of a dense one, by the pair's name."""
    yield "Every second layer / same shape", [random_model("depth", **ALTERNATE), random_model("dense")]
    shape = RANDOM_SHAPE | WIDE | {"max_position_embeddings": 2 * row_length}
    twins = twin_settings(["control", "depth"], Settings(model=shape, row_length=row_length))
    for control in ("control", "other-control"):
        fields = {name: model_fields(model_config(twins[name])) for name in ("depth", control)}
        folders = [random_model(f"recipe-{name}-{row_length}", **own) for name, own in fields.items()]
        yield f"`depth` / control of {fields[control]['num_hidden_layers']} layers", folders


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    headings = "Routed / dense", "Requests", "Prefill", "Ratio", "Decode", "Ratio", "KV cache, of dense"
    table = Table("depth", arguments, *headings)
    for pair, folders in list(pairs(arguments.prompt_tokens + arguments.new_tokens)):
        twins = [Runtime(folder, threads=THREADS) for folder in folders]
        for batch in arguments.batches:
            prompts = random_prompts(batch, arguments.prompt_tokens, twins[0].spec.vocab)
            contenders = {twin: partial(time_requests, twin, prompts, arguments.new_tokens, 1.0) for twin in twins}
            routed, dense = interleaved(contenders, arguments.rounds).values()
            prefill, decode = ((column(routed, name), column(dense, name)) for name in ("prefill", "decode"))
            cells = medians(*prefill), ratio(*prefill), medians(*decode), ratio(*decode)
            cache = f"{routed[0].cache_bytes / dense[0].cache_bytes:.0%}"
            table.add(pair, batch, *cells, cache, prefill=prefill, decode=decode)
    table.save()
