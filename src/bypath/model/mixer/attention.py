"""Causal grouped-query attention over a flat run of documents.

Each document attends alone, so there is no mask for padding or packing, and no dummy key.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Context
from bypath.model.layers import RMSNorm, rotate
from bypath.model.segments import Segments, is_uniform
from bypath.model.whole_experts import linear, own_experts
from bypath.spec import AttentionSpec

QUERY_BLOCK = 128


Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # see Attention.attend


class KvCache(Protocol):
    """One layer's part of a KV cache."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, attend: Attend) -> Tensor:
        """Store a flat run of keys and values, and mix for each query all that its document has stored so far."""


class Attention(nn.Module):
    def __init__(self, config: BypathConfig, spec: AttentionSpec) -> None:
        super().__init__()
        self.config, self.spec = config, spec
        hidden, queries, keys = config.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.q_proj = linear(config, hidden, queries, bias=spec.qkv_bias)
        self.k_proj = linear(config, hidden, keys, bias=spec.qkv_bias)
        self.v_proj = linear(config, hidden, keys, bias=spec.qkv_bias)
        self.o_proj = linear(config, queries, hidden, bias=spec.output_bias)
        self.q_norm, self.k_norm = self._norm(queries), self._norm(keys)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        segments, rotation, cache = context.segments, context.rotation, context.cache
        assert rotation is not None
        lengths, own = segments.lengths, own_experts(self.config, context.plan.experts, segments)
        v = self.v_proj(x, *own).unflatten(1, (-1, self.spec.head_dim))  # [tokens, heads, head_dim]
        q = rotate(self._normed_heads(self.q_proj(x, *own), self.q_norm), rotation).to(v.dtype)
        k = rotate(self._normed_heads(self.k_proj(x, *own), self.k_norm), rotation).to(v.dtype)

        if not len(x):
            mixed = q * k.sum() * v.sum()  # empty, yet every weight gets the gradient that other ranks wait for
        elif cache is not None:
            mixed = cache.attend(q, k, v, segments, self.attend)
        elif is_uniform(lengths):
            rows = (len(lengths), lengths[0])
            mixed = self.attend(q.unflatten(0, rows), k.unflatten(0, rows), v.unflatten(0, rows)).flatten(0, 1)
        else:
            mixed = attend_by_document(q.split(lengths), k.split(lengths), v.split(lengths), self.attend)
        return self.o_proj(mixed.flatten(1), *own)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All are [rows, tokens, heads, head_dim]; the queries belong to the last of the keys."""
        attend = _written_out if self.config._attn_implementation == "eager" else _fused
        return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    def _norm(self, width: int) -> nn.Module:
        size = width if self.spec.qk_norm == "token" else self.spec.head_dim
        return RMSNorm(size, self.config.rms_norm_eps) if self.spec.qk_norm else nn.Identity()

    def _normed_heads(self, x: Tensor, norm: nn.Module) -> Tensor:
        heads = (-1, self.spec.head_dim)
        return norm(x).unflatten(1, heads) if self.spec.qk_norm == "token" else norm(x.unflatten(1, heads))


def attend_by_document(
    queries: Sequence[Tensor], keys: Sequence[Tensor], values: Sequence[Tensor], attend: Attend
) -> Tensor:
    return torch.cat([attend(q[None], k[None], v[None])[0] for q, k, v in zip(queries, keys, values) if len(q)])


def _fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if queries in (1, keys):
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    # With a mask, enable_gqa would rule out a GPU's fused kernels.
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, visible)


def _written_out(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A block of queries at a time, against only the keys it can see. On a CPU this trains faster than SDPA."""
    rows, heads, queries, size = q.shape
    group, seen = heads // k.shape[1], k.shape[2] - queries
    k, v, mixed = k.flatten(0, 1), v.flatten(0, 1), []
    for block in (q * size**-0.5).split(QUERY_BLOCK, 2):
        count = block.shape[2]
        future = q.new_full((count, seen + count), -torch.inf).triu(seen + 1).repeat(group, 1)
        seen += count
        scores = torch.baddbmm(future, block.reshape(len(k), group * count, size), k[:, :seen].mT)
        mixed.append((scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v[:, :seen]).view(rows, heads, count, size))
    return torch.cat(mixed, 2)


MIXER = Attention
