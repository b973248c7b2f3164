"""Causal scores. Each window runs on the engine as a request would, so nothing can read a token that it then scores.

A window's first tokens are its prompt. They make the plan, and are scored for no model, so all score the same text.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from bypath.checkpoint.tokenizer import read_tokenizer, start_ids, token_bytes
from bypath.data.corpus import PROMPT_TOKENS, encode
from bypath.data.sources import Piece
from bypath.engine.request import Scoring
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError, check_integer
from bypath.evaluate.stickiness import stickiness_figures
from bypath.spec import ModelSpec

WINDOW_TOKENS = 512
WINDOWS_AT_ONCE = 4
KL_WINDOWS = 32  # each is run twice more


def cut_windows(pieces: Iterable[Piece], tokenizer: Tokenizer, size: int) -> Iterator[list[int]]:
    """Each document in runs of `size` tokens, the last one shorter. Each starts with the tokenizer's BOS, if any."""
    start, held, is_new = start_ids(tokenizer), list[int](), True
    room = size - len(start)
    for ids, ends_document in encode(pieces, tokenizer):
        held += ids[len(start) :] if is_new and ids[: len(start)] == start else ids
        ready = len(held) if ends_document else len(held) - len(held) % room
        yield from (start + held[first : first + room] for first in range(0, ready, room))
        held, is_new = held[ready:], ends_document


def score_text(
    runtime: Runtime,
    pieces: Iterable[Piece],
    window: int,
    prompt_tokens: int = PROMPT_TOKENS,
    most_windows: int | None = None,
) -> dict[str, Any]:
    sums, first_windows = summed_scores(runtime, pieces, window, prompt_tokens, most_windows)
    figures = mean_scores(sums, runtime.spec)
    return figures | (stickiness_figures(runtime, first_windows, prompt_tokens) if runtime.stickiness else {})


def summed_scores(
    runtime: Runtime, pieces: Iterable[Piece], window: int, prompt_tokens: int, most_windows: int | None
) -> tuple[Counter[str], list[list[int]]]:
    """Totals, which may be added to those of other text, and the first windows."""
    check_integer("--prompt-tokens", prompt_tokens, most=window - 1)
    if most_windows is not None:
        check_integer("--windows", most_windows)
    tokenizer = read_tokenizer(runtime.folder)
    sizes = token_bytes(tokenizer)
    windows = islice((ids for ids in cut_windows(pieces, tokenizer, window) if len(ids) > prompt_tokens), most_windows)
    sums, first_windows = Counter[str](), list[list[int]]()
    for request in _finished(runtime, windows, prompt_tokens):
        assert request.usage is not None
        if len(first_windows) < KL_WINDOWS:
            first_windows.append(request.prompt + request.continuation)
        sums.update(runtime.usage(request), windows=1, run=len(request.tokens), tokens=request.predicted)
        sums.update({"bytes": int(sizes[request.continuation].sum()), "nats": -math.fsum(request.logprobs)})
        sums.update({f"layer {layer}": count for layer, count in enumerate(request.usage.ran)})
        sums.update(f"expert {expert}" for expert in request.usage.experts)
    if not sums["bytes"]:
        raise UsageError(f"No document is longer than its {prompt_tokens} prompt tokens. Lower --prompt-tokens.")

    return sums, first_windows


def mean_scores(sums: Counter[str], spec: ModelSpec) -> dict[str, Any]:
    loss = sums["nats"] / sums["tokens"]
    costs = ("flops", "dense_flops", "twin_flops", "cache_bytes", "dense_cache_bytes")
    return {
        "bits_per_byte": sums["nats"] / math.log(2) / sums["bytes"],
        "perplexity": math.exp(min(loss, 700)),
        "loss": loss,
        **{name: sums[name] for name in ("tokens", "bytes", "windows")},
        **{f"{name}_per_token": sums[name] / sums["run"] for name in costs},
        "realised_share": {str(layer): sums[f"layer {layer}"] / sums["run"] for layer in spec.routed_layers},
        "expert_use": [sums[f"expert {expert}"] / sums["windows"] for expert in range(spec.planned_experts)],
    }


def _finished(runtime: Runtime, windows: Iterator[list[int]], prompt_tokens: int) -> Iterator[Scoring]:
    while requests := [runtime.scoring(w[:prompt_tokens], w[prompt_tokens:]) for w in islice(windows, WINDOWS_AT_ONCE)]:
        runtime.finish(requests)
        yield from requests
