"""What the routers did with a prompt and its continuation, as the engine ran them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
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
        "layers": list(layer_routes(spec, first)),
        "plans": [_plan(spec, request) for request in requests],
        **_parameters(spec, first),
        **runtime.usage(first),
    }


def layer_routes(spec: ModelSpec, request: Request, span: slice = slice(None)) -> Iterator[dict[str, Any]]:
    """For each layer, what it did with the tokens in `span` of a finished request that wanted its routes."""
    routes, positions = request.routes, range(len(request.tokens) - 1)[span]
    assert routes is not None
    loads = defaultdict(list)
    for position, index, expert in routes.loads:
        loads[position, index].append(expert)
    for index, layer in enumerate(spec.layers):
        scores = routes.depth_scores[index][span] if index in routes.depth_scores else None
        threshold = routes.thresholds.get(index, np.inf)
        yield {
            "ran": [not layer.dropped] * len(positions) if scores is None else [each > threshold for each in scores],
            "scores": scores,
            "threshold": threshold if np.isfinite(threshold) else None,
            "experts": routes.token_experts[index][span].tolist() if index in routes.token_experts else None,
            "loaded": [loads.get((at, index), []) for at in positions],  # the experts that were read from disk
        }


def _plan(spec: ModelSpec, request: Request) -> dict[str, Any]:
    assert request.routes is not None and request.usage is not None
    neurons = [request.routes.neurons.get(layer, []) for layer in range(len(spec.layers))]
    layers = list(layer_routes(spec, request, slice(len(request.prompt))))
    return {
        "experts": request.usage.experts,
        "weights": request.routes.expert_weights,
        "neurons": neurons,
        # These are of the prompt's own tokens.
        "prompt_tokens": len(request.prompt),
        "depth": sum(sum(layer["ran"]) for layer in layers) / len(request.prompt),
        "token_experts": [sorted({*chain(*layer["experts"] or ())} - {-1}) for layer in layers],
    }


def _parameters(spec: ModelSpec, request: Generation) -> dict[str, float]:
    """Of the matrices that a token is multiplied by: on average, with nothing skipped, and in the dense twin."""
    assert request.usage is not None
    head, tokens = spec.hidden * spec.vocab, len(request.tokens) - 1
    return {
        "parameters": head + spec.weights_used(tokens, request.usage.ran, request.usage.prompt_ran) / tokens,
        "dense_parameters": head + sum(spec.block_weights(layer, whole=True) for layer in range(len(spec.layers))),
        "twin_parameters": head + spec.twin_weights(),
    }
