"""One request's native state: what each layer's mixer keeps, and what each kind of FFN does.

Room for the longest it can get is reserved as address space. Only the pages that tokens reach become memory.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from bypath.backends.cpu.ffn import ffn_module
from bypath.backends.cpu.kernels import structs
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.mixer import place_mixer
from bypath.backends.cpu.native import Structs, lazy_zeros
from bypath.backends.cpu.packed import PackedModel
from bypath.backends.cpu.placement import Placer
from bypath.backends.cpu.sizes import LANES, round_up
from bypath.engine.backend import CacheCost


def cache_cost(layout: Layout) -> CacheCost:
    # A dropped layer takes no room, but its cost is what dropping it saved.
    spare = Placer(layout.spec, layout.format.name, {})
    token_bytes = [(layer.mixer or place_mixer(spare, layer.spec.mixer)).token_bytes for layer in layout.layers]
    return CacheCost(np.array(token_bytes), sum(mixer.fixed_bytes for mixer in layout.mixers.values()))


def record_bytes(layout: Layout) -> int:
    """What a sequence keeps for each token beside its KV cache: its routes, and the reads that they may cause."""
    spec = layout.spec
    return 4 * len(spec.layers) * bool(spec.routed_layers) + 20 * sum(
        ffn.top_k for ffn in spec.ffns("token_moe").values()
    )


class Sequence:
    overhead = 0, 0  # the bytes beside its KV cache that count towards `nbytes`: in all, and for each token

    def __init__(
        self,
        model: PackedModel,
        cost: CacheCost,
        thresholds: np.ndarray,
        prompt: list[int],
        longest: int,
        stickiness: float,
    ) -> None:
        spec, layout, self._cost, self._thresholds = model.spec, model.layout, cost, thresholds
        self._spec, self.capacity, self.computed = spec, round_up(longest, LANES), 0
        self.ran = np.zeros(len(spec.layers), np.int64)
        self.depth_scores = np.zeros((self.capacity if spec.routed_layers else 0, len(spec.layers)), np.float32)
        self.copies: deque[Callable[[], None]] = deque()
        self.loads: list[np.ndarray] = []  # [reads, 2] the position, and the expert's index in the expert cache
        self.bytes_read = 0

        sizes = [layer.mixer.state_room(self.capacity) if layer.mixer else 0 for layer in layout.layers]
        memory, starts = lazy_zeros(sum(sizes), np.uint8), np.cumsum([0, *sizes])
        self._mixers = {
            layer: mixer.state(mixer, memory[starts[layer] : starts[layer + 1]], self.capacity)
            for layer, mixer in layout.mixers.items()
        }
        kinds = {kind for layer in layout.layers for kind in layer.ffns}
        kinds |= {"sequence_moe"} if spec.whole_experts else set()  # for its plan
        tables = {name: model.floats(place) for name, place in layout.tables.items()}
        self.ffns = {kind: ffn_module(kind).STATE(spec, tables, prompt, self.capacity, stickiness) for kind in kinds}
        self.expert = int(self.ffns["sequence_moe"].experts[0]) if spec.whole_experts else None

        fields: dict[str, Any] = {"states": memory.ctypes.data + starts, "capacity": self.capacity, "ran": self.ran}
        fields |= {"prompt_length": len(prompt), "depth_scores": self.depth_scores}
        for state in self.ffns.values():
            fields |= state.fields()
        self._structs = Structs(model.address)
        self.struct = self._structs.build(structs.Sequence, fields)
        self.address = self.struct.ctypes.data

    @property
    def nbytes(self) -> int:
        return self._cost.of(self.ran) + self.overhead[0] + self.overhead[1] * self.computed

    def copy_prefix(self, source: Self, tokens: int) -> int:
        for kind, state in self.ffns.items():
            tokens = state.reusable(source.ffns[kind], tokens)
        if tokens := source._reachable(tokens):
            source.finish_copies()
            for kind, state in self.ffns.items():
                state.copy(source.ffns[kind], tokens)
            self.depth_scores[:tokens] = source.depth_scores[:tokens]
            self._stand_at(tokens)
            for layer, mixer in self._mixers.items():
                self.copies += mixer.copy(source._mixers[layer], int(self.ran[layer]))
        return tokens

    def finish_copies(self) -> None:
        while self.copies:
            self.copies.popleft()()

    def truncate(self, tokens: int) -> None:
        tokens, before = self._reachable(min(tokens, self.computed)), self.ran.tolist()
        for state in self.ffns.values():
            state.truncate(tokens)
        self._stand_at(tokens)
        for layer, mixer in self._mixers.items():
            mixer.truncate(int(self.ran[layer]), before[layer])

    def _reachable(self, tokens: int) -> int:
        """A model with recurrent layers has no depth routers, so every token ran each of them."""
        return min((mixer.reachable(tokens, self.computed) for mixer in self._mixers.values()), default=tokens)

    def _stand_at(self, tokens: int) -> None:
        self.computed, passed = tokens, (self.depth_scores[:tokens] > self._thresholds).sum(0).tolist()
        self.ran[:] = [
            0 if layer.dropped else count if layer.routed else tokens for layer, count in zip(self._spec.layers, passed)
        ]
