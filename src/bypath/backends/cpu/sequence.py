"""One request's native state: its KV cache, and what each kind of FFN keeps.

Room for the longest it can get is reserved as address space. Only the pages that tokens reach become memory.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from bypath.backends.cpu.ffn import ffn_module
from bypath.backends.cpu.kernels import structs
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.native import Structs, lazy_zeros
from bypath.backends.cpu.sizes import LANES, round_up
from bypath.backends.cpu.store import PackedModel


def cache_number_bytes(layout: Layout) -> int:
    """Keys and values take 16 bits beside quantised weights."""
    return 2 if layout.format.zero_point else 4


class Sequence:
    def __init__(
        self, model: PackedModel, thresholds: np.ndarray, prompt: list[int], longest: int, stickiness: float
    ) -> None:
        spec, self._thresholds = model.spec, thresholds
        self._spec, self.capacity, self.computed = spec, round_up(longest, LANES), 0
        self.kv_lengths = np.zeros(len(spec.layers), np.int64)
        self.depth_scores = np.zeros((self.capacity if spec.routed_layers else 0, len(spec.layers)), np.float32)
        self.prompt_ran: list[int] = []  # `kv_lengths` at the boundary
        self.copies: deque[Callable[[], None]] = deque()
        self.loads: list[tuple[int, int, int]] = []  # see engine.backend.Routes

        # In both, the next to last axis grows with the slots, a tile at a time.
        heads, vector = (len(spec.layers), spec.kv_heads), LANES * cache_number_bytes(model.layout)
        groups = model.layout.head_dim // LANES
        cache = lazy_zeros((*heads, 2, groups * self.capacity * vector), np.uint8)
        self._keys = cache[:, :, 0].reshape(*heads, self.capacity, groups * vector)
        self._values = cache[:, :, 1].reshape(*heads, groups, self.capacity, vector)

        kinds = {kind for layer in model.layout.layers for kind in layer.ffns}
        kinds |= {"sequence_moe"} if spec.whole_experts else set()  # for its plan
        self.ffns = {kind: ffn_module(kind).STATE(model, prompt, self.capacity, stickiness) for kind in kinds}
        self.expert = int(self.ffns["sequence_moe"].experts[0]) if spec.whole_experts else None
        self.boundary = next((state.boundary for state in self.ffns.values() if state.boundary), None)
        fields: dict[str, Any] = {"cache": cache, "capacity": self.capacity, "prompt_length": len(prompt)}
        fields |= {"kv_lengths": self.kv_lengths, "depth_scores": self.depth_scores}
        for state in self.ffns.values():
            fields |= state.fields()
        self._structs = Structs(model.address)
        self.struct = self._structs.build(structs.Sequence, fields)
        self.address = self.struct.ctypes.data

    def copy_prefix(self, source: Self, tokens: int) -> int:
        for kind, state in self.ffns.items():
            tokens = state.reusable(source.ffns[kind], tokens)
        if tokens:
            source.finish_copies()
            for kind, state in self.ffns.items():
                state.copy(source.ffns[kind], tokens)
            self.depth_scores[:tokens] = source.depth_scores[:tokens]
            self._stand_at(tokens)
            for layer, length in enumerate(self.kv_lengths.tolist()):
                slots = (layer, ..., slice(round_up(length, LANES)), slice(None))
                for ours, theirs in ((self._keys, source._keys), (self._values, source._values)):
                    self.copies.append(partial(np.copyto, ours[slots], theirs[slots]))
        return tokens

    def finish_copies(self) -> None:
        while self.copies:
            self.copies.popleft()()

    def truncate(self, tokens: int) -> None:
        for state in self.ffns.values():
            state.truncate(tokens)
        self._stand_at(min(tokens, self.computed))

    def _stand_at(self, tokens: int) -> None:
        """Slots past a layer's length may hold old keys and values. Attention gives them a weight of exactly 0."""
        self.computed, passed = tokens, (self.depth_scores[:tokens] > self._thresholds).sum(0).tolist()
        self.kv_lengths[:] = [
            0 if layer.dropped else count if layer.routed else tokens for layer, count in zip(self._spec.layers, passed)
        ]
