"""What stickiness costs and saves: the KL from the exact model, beside the expert bytes that decoding reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bypath.engine.request import Scoring
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import log_softmax

DECODED_WINDOWS = 4  # decoding is slow, so only the first windows give the bytes


class FullScoring(Scoring):
    """Keeps the whole distribution at each scored token."""

    def __init__(self, prompt: list[int], continuation: list[int]) -> None:
        super().__init__(prompt, continuation)
        self.distributions: list[np.ndarray] = []

    def take(self, logits: np.ndarray) -> str | None:
        self.distributions.extend(log_softmax(logits))
        return super().take(logits)


def summed_kl(runtime: Runtime, window: list[int], prompt_tokens: int) -> float:
    """In nats, from the exact model to the sticky one, over the tokens after the prompt."""
    exact, sticky = (FullScoring(window[:prompt_tokens], window[prompt_tokens:]) for _ in range(2))
    sticky.stickiness = runtime.stickiness
    exact.expert = sticky.expert = runtime.expert_for(exact.prompt, exact.prompt, None)
    runtime.finish([exact, sticky])
    return sum(float(np.exp(p) @ (p - q)) for p, q in zip(exact.distributions, sticky.distributions))


def bytes_read_decoding(runtime: Runtime, window: list[int], prompt_tokens: int, stickiness: float) -> int:
    """Feed the text a token at a time, as a response is made. Scoring it at once would read each expert only once."""
    following = iter(window[prompt_tokens:])
    request = runtime.generation(window[:prompt_tokens], len(window) - prompt_tokens, lambda logits: next(following))
    request.stickiness, request.wants_routes = stickiness, True
    runtime.finish([request])
    assert request.routes is not None and request.usage is not None
    loads = sum(position >= prompt_tokens for position, _, _ in request.routes.loads)
    return loads * request.usage.expert_bytes_read // max(1, request.usage.expert_loads)


def stickiness_figures(runtime: Runtime, windows: Sequence[list[int]], prompt_tokens: int) -> dict[str, Any]:
    """The windows must have been scored already, which checks them."""
    kl = sum(summed_kl(runtime, window, prompt_tokens) for window in windows)
    decoded = windows[:DECODED_WINDOWS]
    tokens = max(1, sum(len(window) - prompt_tokens - 1 for window in decoded))
    exact, sticky = (
        sum(bytes_read_decoding(runtime, window, prompt_tokens, stickiness) for window in decoded) / tokens
        for stickiness in (0, runtime.stickiness)
    )
    return {
        "kl": kl / sum(len(window) - prompt_tokens for window in windows),
        "kl_windows": len(windows),
        "decoded_windows": len(decoded),
        "decode_expert_bytes_per_token": sticky,
        "exact_decode_expert_bytes_per_token": exact,
    }
