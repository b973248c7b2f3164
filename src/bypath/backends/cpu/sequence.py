"""One request's native state: what each layer's mixer keeps, and what each kind of FFN does.

Room for the longest it can get is reserved as address space. Only the pages that tokens reach become memory.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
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
from bypath.engine.adapters import Expert
from bypath.engine.backend import CacheCost
from bypath.engine.drafts import MOST_DRAFT_TOKENS

SLIDE_TOKENS = 64
ROOM_FACTOR = 4  # its KV cache has room for longer sequences, so that later turns can take it over


def cache_cost(layout: Layout) -> CacheCost:
    # A dropped layer takes no room, but its cost is what dropping it saved.
    spare = Placer(layout.spec, layout.format.name, {})
    mixers = [layer.mixer or place_mixer(spare, layer.spec.mixer) for layer in layout.layers]
    token_bytes, most_tokens = np.array([(mixer.token_bytes, mixer.most_tokens) for mixer in mixers]).T
    fixed_bytes = sum(mixer.fixed_bytes for mixer in layout.mixers.values())
    return CacheCost(token_bytes, most_tokens, fixed_bytes, layout.snapshot_bytes)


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
        expert: Expert,
    ) -> None:
        self.adapter = expert.adapter
        spec, layout, self._cost, self._thresholds = model.spec, model.layout, cost, thresholds
        self._spec, self.capacity, self.computed = spec, round_up(longest, LANES), 0
        self.ran = np.zeros(len(spec.layers), np.int64)
        self.depth_scores = np.zeros((self.capacity if spec.routed_layers else 0, len(spec.layers)), np.float32)
        self.copies: deque[Callable[[], None]] = deque()
        self.loads: list[np.ndarray] = []  # [reads, 2] the position, and the expert's index in the expert cache
        self.bytes_read = 0

        self.snapshots = frozenset[int]()
        self._recurrent_states: dict[int, np.ndarray] = {}  # of those taken. They never change, so sequences share them
        self._slid = 0  # its length when the windows last let go
        self._settled = 0  # see structs.Sequence
        self._readers = weakref.WeakSet[Sequence]()  # that have yet to copy their prefix from here
        self._room = max(self.capacity, min(ROOM_FACTOR * self.capacity, round_up(spec.context, LANES)))
        self._mixers = {layer: mixer.state(mixer, self._room) for layer, mixer in layout.mixers.items()}
        self._addresses = np.zeros(len(spec.layers), np.int64)
        self._point_to_states()
        kinds = {kind for layer in layout.layers for kind in layer.ffns}
        kinds |= {"sequence_moe"} if spec.whole_experts else set()  # for its plan
        tables = {name: model.floats(place) for name, place in layout.tables.items()}
        self.ffns = {kind: ffn_module(kind).STATE(spec, tables, prompt, self.capacity, stickiness) for kind in kinds}
        if expert.number is not None:
            self.ffns["sequence_moe"].experts[:] = expert.number
        self.expert = int(self.ffns["sequence_moe"].experts[0]) if spec.whole_experts else None

        fields: dict[str, Any] = {"states": self._addresses, "ran": self.ran}
        fields |= {"prompt_length": len(prompt), "depth_scores": self.depth_scores}
        for state in self.ffns.values():
            fields |= state.fields()
        self._structs = Structs(model.address)
        self.struct = self._structs.build(structs.Sequence, fields)
        self.address = self.struct.ctypes.data

    @property
    def nbytes(self) -> int:
        held = self._cost.of(self.ran) + self._cost.of_snapshots(self.snapshots, self.computed)
        return held + self.overhead[0] + self.overhead[1] * self.computed

    def begin_step(self, tokens: int, predictions: int) -> list[int]:
        """Return the address of the snapshot after each token, or 0. All but the first to predict may be drafts."""
        end, addresses = self.computed + tokens, [0] * tokens
        drafts = min(max(0, predictions - 1), MOST_DRAFT_TOKENS)
        self.struct["settled"], self.struct["settles"], self._settled = self._settled, end - drafts, end - drafts
        self.struct["log_half"] ^= 1
        for at in self.snapshots_before(end) if self._cost.state_bytes else ():
            self._recurrent_states[at] = lazy_zeros(self._cost.state_bytes, np.uint8, huge_pages=True)
            addresses[at - 1 - self.computed] = self._recurrent_states[at].ctypes.data
        return addresses

    def end_step(self) -> None:
        if self._cost.window_token_bytes and self.computed >= self._slid + SLIDE_TOKENS:
            self._slide()

    def snapshots_before(self, end: int) -> list[int]:
        """Those that it takes on its way to this length."""
        return [at for at in self.snapshots if self.computed < at <= end]

    def keep_snapshots(self, positions: Iterable[int]) -> None:
        self.snapshots = frozenset(at for at in positions if at > self.computed or at in self.snapshots)
        self._recurrent_states = {at: each for at, each in self._recurrent_states.items() if at in self.snapshots}
        self._slide()

    def reachable(self, tokens: int) -> int:
        if not self._cost.snapshot_bytes:
            return tokens
        earlier = sorted((at for at in self.snapshots if at < tokens), reverse=True)
        return next(filter(self._can_resume, (tokens, *earlier)), 0)

    def can_take_over(self, source: Self) -> bool:
        return source._room >= self.capacity and not source._readers

    def copy_prefix(self, source: Self, tokens: int, takes_over: bool = False) -> int:
        for kind, state in self.ffns.items():
            tokens = state.reusable(source.ffns[kind], tokens)
        if tokens := source.reachable(tokens):
            source.finish_copies()
            for kind, state in self.ffns.items():
                state.copy(source.ffns[kind], tokens)
            self.depth_scores[:tokens] = source.depth_scores[:tokens]
            self._stand_at(source, tokens)
            for layer, mixer in self._mixers.items():
                self.copies += (mixer.take_over if takes_over else mixer.copy)(
                    source._mixers[layer], int(self.ran[layer])
                )
            if takes_over:
                self._room = source._room
                self._point_to_states()
            else:
                source._readers.add(self)
                self.copies.append(partial(_stop_reading, weakref.ref(source), weakref.ref(self)))
        return tokens

    def finish_copies(self) -> None:
        while self.copies:
            self.copies.popleft()()

    def truncate(self, tokens: int) -> None:
        tokens = self.reachable(min(tokens, self.computed))
        for state in self.ffns.values():
            state.truncate(tokens)
        planned = self.snapshots
        self._stand_at(self, tokens)
        self.snapshots = planned
        if tokens < self._slid:
            self._slide()

    def description(self) -> dict[str, Any]:
        return {
            **{"computed": self.computed, "ran": self.ran.tolist(), "snapshots": sorted(self.snapshots)},
            **{"settled": self._settled, "log_half": self.struct["log_half"].item()},
            "gone": [sorted(state.gone) for state in self._mixers.values()],
        }

    def restore(self, description: dict[str, Any]) -> None:
        self.computed, self.ran[:] = description["computed"], description["ran"]
        self._settled, self.struct["log_half"] = description["settled"], description["log_half"]
        self.snapshots, self._slid = frozenset(description["snapshots"]), self.computed
        for at in self.snapshots if self._cost.state_bytes else ():
            self._recurrent_states[at] = lazy_zeros(self._cost.state_bytes, np.uint8, huge_pages=True)
        for state, gone in zip(self._mixers.values(), description["gone"], strict=True):
            state.gone = set(gone)

    def arrays(self) -> list[np.ndarray]:
        found = [each for layer, state in self._mixers.items() for each in state.arrays(int(self.ran[layer]))]
        found += [each for kind in sorted(self.ffns) for each in self.ffns[kind].arrays(self.computed)]
        found += [self._recurrent_states[at] for at in sorted(self._recurrent_states)]
        return [each for each in (*found, self.depth_scores[: self.computed]) if each.size]

    def _point_to_states(self) -> None:
        self._addresses[list(self._mixers)] = [state.memory.ctypes.data for state in self._mixers.values()]

    def _can_resume(self, tokens: int) -> bool:
        """A layer that lets go of anything is not routed, so every token ran it."""
        has_states = not self._cost.state_bytes or tokens >= self._settled or tokens in self._recurrent_states
        return has_states and all(mixer.can_resume(tokens) for mixer in self._mixers.values())

    def _slide(self) -> None:
        """Let go of what lies behind the windows, but not while it is being copied in or out."""
        if self._cost.window_token_bytes and not self._readers and not self.copies:
            self._slid, lengths = self.computed, [*self.snapshots, self.computed, min(self._settled, self.computed)]
            for mixer in self._mixers.values():
                mixer.keep(lengths, self.computed)

    def _take_states(self, source: Self, tokens: int) -> None:
        """Of the recurrent layers: the source's own with their logs, or a snapshot's, or a new sequence's zeros."""
        is_recent, snapshot = tokens >= source._settled, source._recurrent_states.get(tokens)
        for layer, state in self._mixers.items():
            if not (size := state.mixer.state_bytes) or (is_recent and source is self):
                continue
            if is_recent:
                size = size if tokens == source._settled else state.memory.size
                state.memory[:size] = source._mixers[layer].memory[:size]
            else:
                state.memory[:size] = 0 if snapshot is None else snapshot[state.mixer.snapshot_offset :][:size]
        self._settled, self.struct["log_half"] = min(tokens, source._settled), source.struct["log_half"]

    def _stand_at(self, source: Self, tokens: int) -> None:
        self._take_states(source, tokens)
        self.snapshots = frozenset(at for at in source.snapshots if at <= tokens)
        self._recurrent_states = {at: each for at, each in source._recurrent_states.items() if at <= tokens}
        self.computed, passed = tokens, (self.depth_scores[:tokens] > self._thresholds).sum(0).tolist()
        self.ran[:] = [
            0 if layer.dropped else count if layer.routed else tokens for layer, count in zip(self._spec.layers, passed)
        ]


def _stop_reading(source: "weakref.ref[Sequence]", reader: "weakref.ref[Sequence]") -> None:
    """The references are weak, so that a source which is dropped meanwhile goes a layer at a time, as it is copied."""
    if (held := source()) and (done := reader()):
        held._readers.discard(done)
        held._slide()
