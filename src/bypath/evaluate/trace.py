"""What the routers did with a prompt and its continuation, as the engine ran them."""

from collections.abc import Sequence as Ids
from typing import Any

import numpy as np

from bypath.engine.request import Generation
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.engine.sequence import Sequence
from bypath.errors import UsageError, check_integer
from bypath.shape import Shape

MOST_TOKENS = 2048  # a page has a cell for each of them in every layer


class Traced(Generation):
    """Holds on to its sequence, which the scheduler lets go at the end."""

    kept: Sequence

    def take(self, logits: np.ndarray) -> str | None:
        assert self.sequence is not None
        self.kept = self.sequence
        return super().take(logits)


def trace(runtime: Runtime, prompts: Ids[Ids[int]], new_tokens: int) -> dict[str, Any]:
    """The routes of the first prompt and its greedy continuation, and the plans of all."""
    check_integer("--max-new-tokens", new_tokens, least=0)
    if (tokens := len(prompts[0]) + new_tokens) > MOST_TOKENS:
        raise UsageError(
            f"A page shows at most {MOST_TOKENS:,} tokens, not {tokens:,}. Cut the prompt or --max-new-tokens."
        )
    # The last token made is never fed, and so has no route.
    requests = [_request(runtime, each, 1 if at else new_tokens + 1) for at, each in enumerate(prompts)]
    runtime.finish(requests)
    for request in requests:
        if request.kept.fed == request.kept.pause:
            request.kept.choose_neurons(runtime.model)

    first = requests[0]
    shape, fed, thresholds = runtime.shape, first.kept.fed, runtime.scheduler.runner.thresholds
    layers = []
    for layer, scores in enumerate(first.kept.scores[:fed].T):
        routed = shape.routed[layer]
        ran = (scores > thresholds[layer]).tolist() if routed else [not shape.dropped[layer]] * fed
        threshold = float(thresholds[layer]) if routed and np.isfinite(thresholds[layer]) else None
        layers.append({"ran": ran, "scores": scores.tolist() if routed else None, "threshold": threshold})
    return {
        "token_ids": first.tokens[:fed],
        "prompt_tokens": len(first.prompt),
        "layers": layers,
        "plans": [_plan(runtime, request.kept) for request in requests],
        **_parameters(shape, first, fed),
        **runtime.usage(first),
    }


def _request(runtime: Runtime, prompt: Ids[int], most: int) -> Traced:
    checked = runtime.generation(prompt, most, Sampler(), runtime.stops)
    return Traced(checked.prompt, checked.most, checked.sample, checked.stops)


def _plan(runtime: Runtime, sequence: Sequence) -> dict[str, Any]:
    neurons = [sequence.neurons[placed.chosen].tolist() for placed in runtime.model.layout.layers]
    return {"experts": sequence.experts.tolist(), "weights": sequence.weights.tolist(), "neurons": neurons}


def _parameters(shape: Shape, request: Traced, fed: int) -> dict[str, float]:
    """Of the matrices that a token is multiplied by, on average and with nothing skipped."""
    head = shape.hidden * shape.vocab
    return {
        "parameters": head + shape.weights_used(fed, request.ran, request.prompt_ran) / fed,
        "dense_parameters": head + sum(shape.block_weights(layer, whole=True) for layer in range(shape.layers)),
    }
