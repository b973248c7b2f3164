"""What the routers did with a prompt and its continuation, as the engine ran them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from bypath.engine.request import Generation, Request
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.errors import UsageError, check_integer
from bypath.spec import ModelSpec

if TYPE_CHECKING:  # it cannot be imported on Windows, where the torch backend runs
    from bypath.backends.cpu.backend import NativeBackend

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
    requests = [runtime.generation(each, most, Sampler(), ignore_eos=False) for each, most in zip(prompts, lengths)]
    for request in requests:
        request.wants_routes = True
    # The first runs alone, so that neither its reads nor its memory include another prompt's.
    first, spec = requests[0], runtime.spec
    runtime.finish([first])
    saved = savings(runtime, first)
    for request in requests[1:]:
        runtime.finish([request])

    assert first.routes is not None
    return {
        "token_ids": first.tokens[:-1],
        "prompt_tokens": len(first.prompt),
        "layers": list(layer_routes(spec, first)),
        "plans": [_plan(spec, request) for request in requests],
        "first_loads": len({(layer, expert) for _, layer, expert in first.routes.loads}),
        **saved,
    }


def savings(runtime: Runtime, request: Generation) -> dict[str, Any]:
    """What a request that has just finished ran and read, and what the model now holds in memory."""
    adapter = {"adapter": request.expert.name, "adapter_is_planned": request.expert.is_planned}
    return {**_parameters(runtime.spec, request), **runtime.usage(request), **_memory(runtime), **adapter}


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
        "adapter": request.expert.name,
        "weights": request.routes.expert_weights,
        "neurons": neurons,
        # These are of the prompt's own tokens.
        "prompt_tokens": len(request.prompt),
        "depth": sum(sum(layer["ran"]) for layer in layers) / len(request.prompt),
        "token_experts": [sorted({*chain(*layer["experts"] or ())} - {-1}) for layer in layers],
    }


def _parameters(spec: ModelSpec, request: Generation) -> dict[str, float]:
    """Of the matrices that a token is multiplied by: on average, with nothing skipped, in the twin, and stored."""
    assert request.usage is not None
    head, tokens = spec.hidden * spec.vocab, len(request.tokens) - 1
    return {
        "parameters": head + spec.weights_used(tokens, request.usage.ran, request.usage.prompt_ran) / tokens,
        "dense_parameters": head + sum(spec.block_weights(layer, whole=True) for layer in range(len(spec.layers))),
        "twin_parameters": head + spec.twin_weights(),
        "stored_parameters": (head + _stored_in_layers(spec)) * (spec.whole_experts or 1),
    }


def _stored_in_layers(spec: ModelSpec) -> float:
    """The parameters of a token that runs every layer which is stored, and those of the experts that it leaves idle."""
    ran = [not layer.dropped for layer in spec.layers]
    idle = sum(3 * ffn.width * (ffn.experts - ffn.top_k) for layer in compress(spec.layers, ran) for ffn in layer.ffns)
    bypasses = sum(2 * layer.bypass_rank for layer in compress(spec.layers, ran))
    return spec.weights_used(1, ran) + spec.hidden * (idle + bypasses)


def _memory(runtime: Runtime) -> dict[str, int | None]:
    """In bytes. Only the native backend has a budget; the other holds every weight."""
    total = runtime.backend.weight_bytes.total
    if not hasattr(runtime.backend, "budget"):
        unbounded = dict.fromkeys(("memory_limit_bytes", "expert_budget_bytes", "all_expert_bytes"))
        return {"weight_bytes": total, "held_weight_bytes": total, **unbounded}
    backend = cast("NativeBackend", runtime.backend)
    all_experts = backend.runner.model.layout.all_expert_bytes
    return {
        "weight_bytes": total,
        "held_weight_bytes": total - max(0, all_experts - backend.runner.experts.nbytes),
        "memory_limit_bytes": backend.budget.limit,
        "expert_budget_bytes": backend.budget.most_expert_bytes,
        "all_expert_bytes": all_experts,
    }
