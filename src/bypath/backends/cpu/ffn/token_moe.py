"""Experts that each token chooses in each layer. kernels/routing.py chooses, and keeps a sticky request's plan."""

from typing import Any, Self

import numpy as np

from bypath.backends.cpu.ffn.base import ExpertFfn, FfnState, Tables
from bypath.backends.cpu.kernels import jobs
from bypath.backends.cpu.native import lazy_zeros
from bypath.backends.cpu.placement import Placer, reader_format
from bypath.backends.cpu.sizes import BLOCK, LANES, padded
from bypath.backends.cpu.writer import Writer
from bypath.spec import FfnSpec, ModelSpec, RouterSpec

KIND = "token_moe"
STORED_VECTORS = {  # from the fields of structs.Layer to tensors that it may have
    "router_bias": "router.balance_bias",
    "logit_bias": "router.bias",
    "expert_input_gain": "input_norm.weight",
    "expert_output_gain": "output_norm.weight",
}


class TokenMoe(ExpertFfn):
    jobs = (
        jobs.score_experts,
        jobs.share_router,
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
        self.router_spec, self.has_own_input = spec.router or RouterSpec(), spec.norms_its_input
        self.bias_size = (2 * self.swiglu.down.columns + placer.width) * spec.bias
        lengths = {
            **dict.fromkeys(("router_bias", "logit_bias", "expert_scales"), self.router.tiles * LANES),
            **dict.fromkeys(("expert_input_gain", "expert_output_gain"), placer.width * self.has_own_input),
            **{"router_gain": placer.width, "expert_biases": spec.experts * self.bias_size},
        }
        self.vectors = {field: placer.floats(length) for field, length in lengths.items()}
        self.decode_bytes += self.router.size

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        prefix, vectors, scales = f"{prefix}moe.", self.vectors, np.ones(self.spec.experts, np.float32)
        router_gain = gain
        if self.has_own_input:
            gain, scales = writer.read(prefix + "input_norm.weight"), writer.read(prefix + "expert_scales")
            router_gain = writer.read(prefix + "router.gain") * np.float32(len(gain) ** -0.5)
        super().pack(writer, prefix, gain)
        writer.put_matrix(self.router)
        writer.put_floats(vectors["router_gain"], router_gain)
        writer.put_floats(vectors["expert_scales"], scales * np.float32(self.router_spec.scale))
        for field, name in STORED_VECTORS.items():
            writer.put_if_stored(vectors[field], prefix + name)
        if self.bias_size:
            biases = [padded(writer.read(f"{prefix}{name}_bias"), BLOCK) for name in ("gate", "up", "down")]
            writer.put_floats(vectors["expert_biases"], np.concatenate(biases, 1))

    def fields(self) -> dict[str, Any]:
        return super().fields() | {
            **self.vectors,
            **{"has_router": True, "router": self.router, "router_index": self.index},
            **{"normalise_top_k": self.router_spec.normalise_top_k, "is_sigmoid": self.router_spec.sigmoid},
            **{"has_expert_norms": self.has_own_input, "expert_reader": reader_format(self.swiglu[:2])},
            "expert_bias_size": self.bias_size,
        }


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

    def arrays(self, tokens: int) -> list[np.ndarray]:
        return [self.experts[:tokens], self.weights[:tokens]]


FFN, STATE = TokenMoe, Choices
