"""Attention, and its KV cache."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Self

import numpy as np

from bypath.backends.cpu.kernels import attention
from bypath.backends.cpu.kernels.kv_cache import CHUNK, Int16
from bypath.backends.cpu.mixer.base import Copies, Mixer, MixerState
from bypath.backends.cpu.native import Structs, lazy_zeros, release
from bypath.backends.cpu.placement import Placer
from bypath.backends.cpu.sizes import BLOCK, LANES, padded, round_up
from bypath.backends.cpu.writer import Arrange, Writer, gain_left_out
from bypath.engine.backend import UNBOUNDED
from bypath.spec import AttentionSpec

INT16 = Int16()


class KvCache(MixerState):
    """Slots past the layer's length may hold old keys and values. Attention gives them a weight of exactly 0.

    Each token has its own slot. Behind a window, the pages of the chunks that nobody needs go back to the system.
    """

    def __init__(self, mixer: "Attention", capacity: int) -> None:
        super().__init__(mixer, capacity)
        self._chunks = self.memory.reshape(-1, mixer.spec.kv_heads, mixer.chunk_bytes)

    def can_resume(self, tokens: int) -> bool:
        return self.gone.isdisjoint(self._window_chunks(tokens)) if self.gone else True

    def keep(self, lengths: Collection[int], ran: int) -> None:
        if self.mixer.most_tokens == UNBOUNDED:
            return
        needed = {chunk for tokens in lengths for chunk in self._window_chunks(tokens)}
        gone, size = {*range(ran // CHUNK)} - needed, self._chunks[0].nbytes
        for first, end in _runs(gone):
            if not self.gone.issuperset(range(first, end)):
                release(self.memory, first * size, end=end * size)
        self.gone = gone | {chunk for chunk in self.gone if chunk < ran // CHUNK}

    def copy(self, source: Self, tokens: int) -> Copies:
        chunks, slots = divmod(tokens, CHUNK)
        self.gone = {chunk for chunk in source.gone if chunk < chunks}
        ours, theirs = self._chunks, source._chunks
        pairs = [(ours[first:end], theirs[first:end]) for first, end in _runs({*range(chunks)} - self.gone)]
        if slots:
            pairs += zip(*(self._first_slots(each[chunks], round_up(slots, LANES)) for each in (ours, theirs)))
        return [partial(np.copyto, *pair) for pair in pairs]

    def take_over(self, source: Self, tokens: int) -> Copies:
        self.memory, self._chunks = source.memory, source._chunks
        self.gone = {chunk for chunk in source.gone if chunk < tokens // CHUNK}
        release(self.memory, -(-tokens // CHUNK) * self._chunks[0].nbytes)
        return ()

    def arrays(self, tokens: int) -> list[np.ndarray]:
        return [self._chunks[first:end] for first, end in _runs({*range(-(-tokens // CHUNK))} - self.gone)]

    def _window_chunks(self, tokens: int) -> range:
        """Those that the token after so many reads or writes."""
        return range(max(0, tokens + 1 - self.mixer.window) // CHUNK, -(-tokens // CHUNK))

    def _first_slots(self, chunks: np.ndarray, slots: int) -> list[np.ndarray]:
        """The parts of each head's chunk that so many slots have touched."""
        size = CHUNK * self.mixer.head_dim * self.mixer.number_bytes
        values = chunks[:, size : 2 * size].reshape(len(chunks), self.mixer.head_dim // LANES, CHUNK, -1)
        return [chunks[:, : size // CHUNK * slots], values[:, :, :slots], chunks[:, 2 * size :]]


def _runs(numbers: set[int]) -> Iterator[tuple[int, int]]:
    """The first and the end of each run of neighbours."""
    firsts, lasts = (sorted(each for each in numbers if each + step not in numbers) for step in (-1, 1))
    return ((first, last + 1) for first, last in zip(firsts, lasts))


class Attention(Mixer):
    jobs = (attention.mix, attention.find_rotations, attention.rotate, attention.attend)

    def __init__(self, placer: Placer, spec: AttentionSpec) -> None:
        self.spec, self.head_dim, self.window = spec, round_up(spec.head_dim, BLOCK), spec.window or UNBOUNDED
        self.state = KvCache if spec.kv_source is None else MixerState
        self.cache_layer = placer.layer if spec.kv_source is None else spec.kv_source
        rows = {f"self_attn.{name}": count // spec.head_dim * self.head_dim for name, count in spec.projections.items()}
        self.into = placer.projection(rows, placer.spec.hidden, spec.qkv_bias)
        self.out = placer.projection({"self_attn.o_proj": placer.width}, spec.heads * self.head_dim, spec.output_bias)
        self.qk_gain = placer.floats((spec.heads + spec.kv_heads) * self.head_dim)
        self.sinks = placer.floats(spec.heads * spec.sinks)
        self.cache_format, self.number_bytes = (INT16, 2) if placer.format.zero_point else (placer.format, 4)
        self.chunk_bytes = 2 * CHUNK * (self.head_dim * self.number_bytes + 4 * (self.cache_format is INT16))
        self.token_bytes = spec.kv_heads * self.chunk_bytes // CHUNK if spec.kv_source is None else 0
        self.open_pages = spec.kv_heads * (4 + self.head_dim // LANES) * (spec.kv_source is None)
        # A window starts and ends within chunks. A routed layer's counts other tokens, and so it keeps them all.
        if spec.window and not placer.spec.layers[placer.layer].routed:
            self.most_tokens = spec.window + 2 * CHUNK
        self.span = max(1, attention.QUERIES * spec.kv_heads // spec.heads)
        placer.formats.add(self.cache_format)

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        spec, queries = self.spec, self.spec.heads * self.spec.head_dim
        gains = np.ones((spec.heads + spec.kv_heads) * spec.head_dim, np.float32)
        for name, part in (("q", gains[:queries]), ("k", gains[queries:])):
            if spec.qk_norm and f"{name}_proj" in spec.projections:
                part[:] = np.resize(writer.read(f"{prefix}{name}_norm.weight"), len(part))
        left_out = gain_left_out(writer.source, self.into.matrices[0])
        gains[:queries] *= 1 if spec.qk_norm else left_out
        balance = self._balance(writer) if spec.qk_norm == "head" and self.cache_format is INT16 else np.float32(1)
        by_head = self._arrange_keys(gains).reshape(-1, self.head_dim)
        writer.put_floats(
            self.qk_gain, np.concatenate([by_head[: spec.heads] * balance, by_head[spec.heads :] / balance])
        )
        if spec.qkv_bias:
            arranges = self.arrange_inputs()
            biases = [each(writer.read(f"{prefix}{name}.bias")) for name, each in zip(spec.projections, arranges)]
            writer.put_floats(self.into.bias, np.concatenate([biases[0] / np.float32(left_out), *biases[1:]]))
        writer.put_if_stored(self.out.bias, prefix + "o_proj.bias")
        writer.put_if_stored(self.sinks, prefix + "sinks")
        self.put_projections(writer, gain)

    def arrange_inputs(self) -> list[Arrange]:
        return [self._arrange_queries, self._arrange_keys, self._pad_heads]

    def arrange_outputs(self, columns: np.ndarray) -> np.ndarray:
        return self._pad_heads(columns)

    def struct(self, structs: Structs, step_tokens: int) -> np.ndarray:
        spec, first_key = self.spec, (1 + self.spec.gated) * self.spec.heads
        fields = {
            **{job.__name__: job for job in self.jobs[1:]},
            **{"heads": spec.heads, "kv_heads": spec.kv_heads, "row_heads": self.into.tiles * LANES // self.head_dim},
            **{"first_key": first_key, "first_value": first_key + spec.kv_heads * (not spec.values_from_keys)},
            **{"head_dim": self.head_dim, "true_head_dim": spec.head_dim, "rope": self._rope(structs, step_tokens)},
            **{"is_gated": spec.gated, "value_norm": spec.value_norm, "scale": spec.scale, "window": self.window},
            "sinks": self.sinks if spec.sinks else np.full(spec.heads, -np.inf, np.float32),
            **{"qk_norm": spec.qk_norm is not None, "qk_norm_across_heads": spec.qk_norm == "token"},
            **{"qk_gain": self.qk_gain, "cache_format": self.cache_format, "chunk_bytes": self.chunk_bytes},
            **{"is_integer": self.cache_format is INT16, "ones": np.ones(2 * CHUNK, np.float32)},
            **{"cache_layer": self.cache_layer, "span_tokens": self.span},
            "spans": structs.shared.setdefault("spans", np.zeros(step_tokens + 1, np.int64)),
        }
        return structs.build(attention.Attention, fields)

    def state_room(self, capacity: int) -> int:
        return self.token_bytes * round_up(capacity, CHUNK)

    def scratch_size(self) -> tuple[int, int]:
        queries = self.span * self.spec.heads // self.spec.kv_heads
        floats = queries * (CHUNK + 2 * self.head_dim + attention.Softmax.dtype.itemsize // 4)
        return max(floats, self.spec.kv_heads * self.head_dim), queries

    def _balance(self, writer: Writer) -> np.ndarray:
        """For each feature, a power of two to move from the keys' gain to the queries', so that they are alike.

        No product changes. But a key has one scale in the cache, and one huge gain would leave the rest few digits.
        """
        names = (f"model.layers.{self.cache_layer}.self_attn.{name}_norm.weight" for name in "qk")
        # The two features that rotate together share theirs.
        queries, keys = (abs(self._arrange_keys(writer.read(name))).reshape(2, -1).max(0) + 1e-6 for name in names)
        return np.tile(np.exp2(np.rint(np.log2(keys / queries) / 2)), 2)

    def _rope(self, structs: Structs, step_tokens: int) -> np.ndarray:
        """The pairs that do not rotate have a frequency of 0."""
        if (key := (rope := self.spec.rope, self.spec.head_dim)) not in structs.shared:
            frequencies = rope.frequencies(self.spec.head_dim)
            magnitudes = np.where(np.arange(self.head_dim // 2) < len(frequencies), rope.magnitude, 1)
            fields = {"frequencies": padded(frequencies, self.head_dim // 2), "magnitudes": np.float32(magnitudes)}
            fields["rotations"] = lazy_zeros((step_tokens, self.head_dim))
            structs.shared[key] = structs.build(attention.Rope, fields)
        return structs.shared[key]

    def _arrange_queries(self, rows: np.ndarray) -> np.ndarray:
        """All the queries, and then all their gates."""
        if not self.spec.gated:
            return self._arrange_keys(rows)
        pairs = rows.reshape(self.spec.heads, 2, self.spec.head_dim, *rows.shape[1:])
        queries, gates = (pairs[:, side].reshape(-1, *rows.shape[1:]) for side in range(2))
        return np.concatenate([self._arrange_keys(queries), self._pad_heads(gates)])

    def _arrange_keys(self, rows: np.ndarray) -> np.ndarray:
        """The kernel pairs the two halves of a head. So each starts with its side of the features that rotate."""
        size, pairs = self.spec.head_dim, len(self.spec.rope.frequencies(self.spec.head_dim))
        if 2 * pairs < size:
            order = np.hstack([np.arange(2 * pairs).reshape(2, -1), np.arange(2 * pairs, size).reshape(2, -1)])
            rows = rows.reshape(-1, size, *rows.shape[1:])[:, order.ravel()].reshape(rows.shape)
        return self._pad_heads(rows)

    def _pad_heads(self, rows: np.ndarray) -> np.ndarray:
        """Pad each half of each head along the first axis."""
        if self.head_dim == self.spec.head_dim:
            return rows
        halves = rows.reshape(-1, self.spec.head_dim // 2, *rows.shape[1:])
        return padded(halves, self.head_dim // 2, 1).reshape(-1, *rows.shape[1:])


MIXER = Attention
