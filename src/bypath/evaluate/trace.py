"""What the routers did with a prompt and its continuation, as the engine ran them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bypath.engine.request import Generation, Request
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.errors import UsageError, check_integer
from bypath.spec import ModelSpec

MOST_TOKENS = 2048  # a page has a cell for each of them in every layer


def trace(runtime: Runtime, prompts: Sequence[Sequence[int]], new_tokens: int) -> dict[str, Any]:
    """The routes of the first prompt and its greedy continuation, and the plans of all."""
    check_integer("--max-new-tokens", new_tokens, least=0)
    if (tokens := len(prompts[0]) + new_tokens) > MOST_TOKENS:
        raise UsageError(
            f"A page shows at most {MOST_TOKENS:,} tokens, not {tokens:,}. Cut the prompt or --max-new-tokens."
        )
    # The last token made never runs, and so has no route.
    lengths = [new_tokens + 1, *[1] * (len(prompts) - 1)]
    requests = [runtime.generation(each, most, Sampler(), runtime.stop_ids) for each, most in zip(prompts, lengths)]
    for request in requests:
        request.wants_routes = True
        runtime.finish([request])  # one at a time, so that the first is charged for no other's loads

    first, spec = requests[0], runtime.spec
    return {
        "token_ids": first.tokens[:-1],
        "prompt_tokens": len(first.prompt),
        "layers": layer_routes(spec, first),
        "plans": [_plan(spec, request) for request in requests],
        **_parameters(spec, first),
        **runtime.usage(first),
    }


def layer_routes(spec: ModelSpec, request: Request) -> list[dict[str, Any]]:
    """For each layer, what it did with each token of a finished request that wanted its routes."""
    routes, tokens = request.routes, len(request.tokens) - 1
    assert routes is not None
    layers: list[dict[str, Any]] = []
    for index, layer in enumerate(spec.layers):
        scores, threshold = routes.depth_scores.get(index), routes.thresholds.get(index, np.inf)
        layers.append(
            {
                "ran": [not layer.dropped] * tokens if scores is None else [score > threshold for score in scores],
                "scores": scores,
                "threshold": threshold if np.isfinite(threshold) else None,
                "experts": routes.token_experts.get(index),
                "loaded": [[] for _ in range(tokens)],  # the experts that were read from disk for each token
            }
        )
    for position, index, expert in routes.loads:
        layers[index]["loaded"][position].append(expert)
    return layers


def _plan(spec: ModelSpec, request: Request) -> dict[str, Any]:
    assert request.routes is not None and request.usage is not None
    neurons = [request.routes.neurons.get(layer, []) for layer in range(len(spec.layers))]
    return {"experts": request.usage.experts, "weights": request.routes.expert_weights, "neurons": neurons}


def _parameters(spec: ModelSpec, request: Generation) -> dict[str, float]:
    """Of the matrices that a token is multiplied by: on average, with nothing skipped, and in the dense twin."""
    assert request.usage is not None
    head, tokens = spec.hidden * spec.vocab, len(request.tokens) - 1
    return {
        "parameters": head + spec.weights_used(tokens, request.usage.ran, request.usage.prompt_ran) / tokens,
        "dense_parameters": head + sum(spec.block_weights(layer, whole=True) for layer in range(len(spec.layers))),
        "twin_parameters": head + spec.twin_weights(),
    }
