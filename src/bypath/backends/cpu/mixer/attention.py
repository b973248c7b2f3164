"""Attention, and its KV cache."""

from functools import partial
from typing import Self

import numpy as np

from bypath.backends.cpu.kernels import attention
from bypath.backends.cpu.kernels.kv_cache import CHUNK, Int16
from bypath.backends.cpu.mixer.base import Copies, Mixer, MixerState
from bypath.backends.cpu.native import Structs, lazy_zeros
from bypath.backends.cpu.placement import Placer
from bypath.backends.cpu.sizes import BLOCK, LANES, padded, round_up
from bypath.backends.cpu.writer import Writer
from bypath.spec import AttentionSpec

INT16 = Int16()


class KvCache(MixerState):
    """Slots past the layer's length may hold old keys and values. Attention gives them a weight of exactly 0."""

    def copy(self, source: Self, tokens: int) -> Copies:
        chunks, slots = divmod(tokens, CHUNK)
        ours, theirs = (
            each.memory.reshape(self.mixer.spec.kv_heads, -1, self.mixer.chunk_bytes) for each in (self, source)
        )
        pairs = [(ours[:, :chunks], theirs[:, :chunks])]
        if slots:
            pairs += zip(*(self._first_slots(each[:, chunks], round_up(slots, LANES)) for each in (ours, theirs)))
        return [partial(np.copyto, *pair) for pair in pairs]

    def _first_slots(self, chunks: np.ndarray, slots: int) -> list[np.ndarray]:
        """The parts of each head's chunk that so many slots have touched."""
        size = CHUNK * self.mixer.head_dim * self.mixer.number_bytes
        values = chunks[:, size : 2 * size].reshape(len(chunks), self.mixer.head_dim // LANES, CHUNK, -1)
        return [chunks[:, : size // CHUNK * slots], values[:, :, :slots], chunks[:, 2 * size :]]


class Attention(Mixer):
    jobs = (attention.mix, attention.find_rotations, attention.rotate, attention.attend)
    state = KvCache

    def __init__(self, placer: Placer, spec: AttentionSpec) -> None:
        self.spec, self.head_dim = spec, round_up(spec.head_dim, BLOCK)
        heads = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
        rows = {f"self_attn.{name}_proj": count * self.head_dim for name, count in heads.items()}
        self.into = placer.projection(rows, placer.spec.hidden, spec.qkv_bias)
        self.out = placer.projection({"self_attn.o_proj": placer.width}, spec.heads * self.head_dim, spec.output_bias)
        self.qk_gain = placer.floats((spec.heads + spec.kv_heads) * self.head_dim)
        self.cache_format, self.number_bytes = (INT16, 2) if placer.format.zero_point else (placer.format, 4)
        self.chunk_bytes = 2 * CHUNK * (self.head_dim * self.number_bytes + 4 * (self.cache_format is INT16))
        self.token_bytes = spec.kv_heads * self.chunk_bytes // CHUNK
        self.open_pages = spec.kv_heads * (4 + self.head_dim // LANES)
        self.span = max(1, attention.QUERIES * spec.kv_heads // spec.heads)
        placer.formats.add(self.cache_format)

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        spec, queries = self.spec, self.spec.heads * self.spec.head_dim
        gains = np.ones((spec.heads + spec.kv_heads) * spec.head_dim, np.float32)
        for name, part in (("q_norm", gains[:queries]), ("k_norm", gains[queries:])) if spec.qk_norm else ():
            part[:] = np.resize(writer.read(f"{prefix}{name}.weight"), len(part))
        left_out = writer.gain_left_out(self.into.matrices[0])
        gains[:queries] *= 1 if spec.qk_norm else left_out
        writer.put_floats(self.qk_gain, self._pad_heads(gains))
        if spec.qkv_bias:
            bias = np.concatenate([writer.read(f"{prefix}{name}_proj.bias") for name in "qkv"])
            bias[:queries] /= left_out
            writer.put_floats(self.into.bias, self._pad_heads(bias))
        writer.put_if_stored(self.out.bias, prefix + "o_proj.bias")
        for matrix in self.into.matrices:
            writer.put_matrix(matrix, gain, self._pad_heads)
        writer.put_matrix(self.out.matrices[0], None, lambda rows: self._pad_heads(rows.T).T)

    def struct(self, structs: Structs, step_tokens: int) -> np.ndarray:
        spec = self.spec
        if (key := (spec.rope, spec.head_dim)) not in structs.shared:
            frequencies = padded(spec.rope.frequencies(spec.head_dim), self.head_dim // 2)
            rope = {"frequencies": frequencies, "rotations": lazy_zeros((step_tokens, self.head_dim))}
            structs.shared[key] = structs.build(attention.Rope, rope)
        fields = {
            **{job.__name__: job for job in self.jobs[1:]},
            **{"heads": spec.heads, "kv_heads": spec.kv_heads},
            **{"head_dim": self.head_dim, "true_head_dim": spec.head_dim, "rope": structs.shared[key]},
            **{"qk_norm": spec.qk_norm is not None, "qk_norm_across_heads": spec.qk_norm == "token"},
            **{"qk_gain": self.qk_gain, "cache_format": self.cache_format, "chunk_bytes": self.chunk_bytes},
            **{
                "is_integer": self.cache_format is INT16,
                "ones": np.ones(2 * CHUNK, np.float32),
                "span_tokens": self.span,
            },
            "spans": structs.shared.setdefault("spans", np.zeros(step_tokens + 1, np.int64)),
        }
        return structs.build(attention.Attention, fields)

    def state_room(self, capacity: int) -> int:
        return self.token_bytes * round_up(capacity, CHUNK)

    def scratch_size(self) -> tuple[int, int]:
        queries = self.span * self.spec.heads // self.spec.kv_heads
        return queries * (CHUNK + 2 * self.head_dim + attention.Softmax.dtype.itemsize // 4), queries

    def _pad_heads(self, rows: np.ndarray) -> np.ndarray:
        """Pad each half of each head along the first axis."""
        if self.head_dim == self.spec.head_dim:
            return rows
        halves = rows.reshape(-1, self.spec.head_dim // 2, *rows.shape[1:])
        return padded(halves, self.head_dim // 2, 1).reshape(-1, *rows.shape[1:])


MIXER = Attention
