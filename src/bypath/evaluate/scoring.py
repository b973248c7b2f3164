"""Causal scores. Each window runs on the engine as a request would, so nothing can read a token that it then scores.

A window's first tokens are its prompt. They make the plan, and are scored for no model, so all score the same text.
Of a conversation, the answers are scored.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bypath.checkpoint.messages import opening_of
from bypath.checkpoint.tokenizer import start_ids, token_bytes
from bypath.data.chat_format import ChatFormat
from bypath.data.corpus import PROMPT_TOKENS, encode
from bypath.data.documents import Conversation
from bypath.data.sources import Piece
from bypath.data.tally import counted
from bypath.data.turns import TurnEncoder
from bypath.engine.encoder import ChatIds
from bypath.engine.request import Scoring
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError, check_integer, log
from bypath.evaluate.held_out import EvalData
from bypath.evaluate.stickiness import stickiness_figures
from bypath.spec import ModelSpec

WINDOW_TOKENS = 512
WINDOWS_AT_ONCE = 4
KL_WINDOWS = 32  # each is run twice more


class Example(NamedTuple):
    prompt: list[int]
    continuation: list[int]
    scored: np.ndarray | slice = slice(None)  # an index into the continuation


def cut_windows(pieces: Iterable[Piece], tokenizer: Tokenizer, size: int) -> Iterator[list[int]]:
    """Each document in runs of `size` tokens, the last one shorter. Each starts with the tokenizer's BOS, if any."""
    start, held, is_new = start_ids(tokenizer), list[int](), True
    room = size - len(start)
    for ids, ends_document in encode(pieces, tokenizer):
        held += ids[len(start) :] if is_new and ids[: len(start)] == start else ids
        ready = len(held) if ends_document else len(held) - len(held) % room
        yield from (start + held[first : first + room] for first in range(0, ready, room))
        held, is_new = held[ready:], ends_document


def examples_of(
    runtime: Runtime, data: EvalData, window: int | None = None, prompt_tokens: int = PROMPT_TOKENS
) -> Iterator[Example]:
    if data.conversations:
        return answers_of(runtime, data.conversations())
    return windows_of(runtime, data.pieces(), window or min(WINDOW_TOKENS, runtime.context), prompt_tokens)


def windows_of(runtime: Runtime, pieces: Iterable[Piece], window: int, prompt_tokens: int) -> Iterator[Example]:
    check_integer("--prompt-tokens", prompt_tokens, most=window - 1)
    windows = cut_windows(pieces, runtime.encoder.tokenizer, window)
    return (Example(ids[:prompt_tokens], ids[prompt_tokens:]) for ids in windows if len(ids) > prompt_tokens)


def answers_of(runtime: Runtime, conversations: Iterable[Conversation]) -> Iterator[Example]:
    """As training makes them: the prompt as it would be served, and then only the assistant's tokens count."""
    encoder, cut = TurnEncoder(ChatFormat(runtime.folder), runtime.encoder.tokenizer, runtime.longest_request), 0
    for conversation in conversations:
        turns = encoder.encode(conversation)
        cut += turns.is_cut
        for tokens in turns.examples:
            first = max(1, int(tokens["trained"].argmax()))
            prompt = ChatIds(tokens["id"][:first].tolist())
            prompt.opening = opening_of(conversation.messages)
            yield Example(prompt, tokens["id"][first:].tolist(), tokens["trained"][first:])
    if cut:
        log.warning(f"In {counted(cut, 'conversation')}, answers that end past the context are not scored.")


def score_examples(runtime: Runtime, examples: Iterable[Example], prompt_tokens: int = PROMPT_TOKENS) -> dict[str, Any]:
    sums, first_windows = summed_scores(runtime, examples)
    figures, first_windows = mean_scores(sums, runtime.spec), [ids for ids in first_windows if len(ids) > prompt_tokens]
    return figures | (
        stickiness_figures(runtime, first_windows, prompt_tokens) if runtime.stickiness and first_windows else {}
    )


def summed_scores(runtime: Runtime, examples: Iterable[Example]) -> tuple[Counter[str], list[list[int]]]:
    """Totals, which may be added to those of other text, and the first windows."""
    sizes = token_bytes(runtime.encoder.tokenizer)
    sums, first_windows = Counter[str](), list[list[int]]()
    for (_, _, scored), request in finished(runtime, iter(examples)):
        assert request.usage is not None
        if len(first_windows) < KL_WINDOWS:
            first_windows.append(request.prompt + request.continuation)
        logprobs = np.array(request.logprobs)[scored]
        sums.update(runtime.usage(request), windows=1, run=len(request.tokens), tokens=len(logprobs))
        sums.update({"bytes": int(sizes[request.continuation][scored].sum()), "nats": -math.fsum(logprobs)})
        sums.update({f"layer {layer}": count for layer, count in enumerate(request.usage.ran)})
        sums.update(f"expert {expert}" for expert in request.usage.experts)
        sums.update(f"adapter {name}" for name in filter(None, [request.expert.name]))
    if not sums["bytes"]:
        raise UsageError(
            "No document is longer than its prompt tokens, and no answer fits the context. Lower --prompt-tokens."
        )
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
        "adapter_use": {
            name.removeprefix("adapter "): count / sums["windows"]
            for name, count in sums.items()
            if name.startswith("adapter ")
        },
    }


def finished(
    runtime: Runtime, examples: Iterator[Example], wants_routes: bool = False
) -> Iterator[tuple[Example, Scoring]]:
    while some := list(islice(examples, WINDOWS_AT_ONCE)):
        requests = [runtime.scoring(each.prompt, each.continuation) for each in some]
        for request in requests:
            request.wants_routes = wants_routes
        runtime.finish(requests)
        yield from zip(some, requests)
