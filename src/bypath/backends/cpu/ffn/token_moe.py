"""Experts that each token chooses in each layer. kernels/routing.py chooses, and keeps a sticky request's plan."""

from typing import Any, Self

import numpy as np

from bypath.backends.cpu.ffn.base import ExpertFfn, FfnState, Tables
from bypath.backends.cpu.kernels import jobs
from bypath.backends.cpu.native import lazy_zeros
from bypath.backends.cpu.placement import Placer
from bypath.backends.cpu.writer import Writer
from bypath.spec import FfnSpec, ModelSpec

KIND = "token_moe"


class TokenMoe(ExpertFfn):
    jobs = (
        jobs.score_experts,
        jobs.stick,
        jobs.group_experts,
        jobs.fetch_experts,
        jobs.guess_experts,
        jobs.list_guesses,
    )

    def __init__(self, placer: Placer, spec: FfnSpec) -> None:
        super().__init__(placer, spec)
        self.index = list(placer.spec.ffns(KIND)).index(placer.layer)
        # Rounding the router would change which experts run, and not only what they give.
        self.router = placer.place(
            placer.in_layer("moe.router.weight"), spec.experts, placer.spec.hidden, placer, "f32"
        )
        self.bias = placer.floats(spec.experts)
        self.decode_bytes += self.router.size

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        super().pack(writer, prefix, gain)
        writer.put_matrix(self.router)
        writer.put_if_stored(self.bias, f"{prefix}moe.router.balance_bias")

    def fields(self) -> dict[str, Any]:
        router = {"has_router": True, "router": self.router, "router_bias": self.bias, "router_index": self.index}
        return super().fields() | router | {"normalise_top_k": self.spec.router and self.spec.router.normalise_top_k}


class Choices(FfnState):
    """The plan follows from the choices so far, so only they need to be copied or cut."""

    def __init__(self, spec: ModelSpec, tables: Tables, prompt: list[int], capacity: int, stickiness: float) -> None:
        self.layers = list(spec.ffns(KIND))
        choices, plans = (capacity, len(self.layers), spec.top_k(KIND)), (len(self.layers), spec.experts(KIND))
        self.experts, self.weights = lazy_zeros(choices, np.int64), lazy_zeros(choices, np.float32)
        self.stickiness = stickiness
        self.exact_tokens = len(prompt) if stickiness else capacity
        self._plan, self._worth = np.zeros(plans, np.int64), np.zeros(plans, np.float32)
        self._clock = np.zeros(len(self.layers), np.int64)

    def fields(self) -> dict[str, Any]:
        plan = {"stickiness": self.stickiness, "plan": self._plan, "plan_worth": self._worth, "plan_clock": self._clock}
        return {"choices": self.experts, "choice_weights": self.weights, **plan}

    def reusable(self, source: Self, tokens: int) -> int:
        return min(tokens, source.exact_tokens)

    def copy(self, source: Self, tokens: int) -> None:
        self.experts[:tokens], self.weights[:tokens] = source.experts[:tokens], source.weights[:tokens]

    def truncate(self, tokens: int) -> None:
        self._clock[self._clock > tokens] = 0  # the kernel then makes the plan again


FFN, STATE = TokenMoe, Choices
