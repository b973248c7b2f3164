"""Causal grouped-query attention over a flat run of documents.

Each document attends alone, so there is no mask for padding or packing, and no dummy key.
"""

from collections.abc import Sequence
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Context
from bypath.model.layers import RMSNorm, rotate, unit_rms
from bypath.model.segments import Segments, is_uniform
from bypath.model.whole_experts import linear, own_experts
from bypath.spec import AttentionSpec

QUERY_BLOCK = 128
KeysValues = tuple[Tensor, Tensor]  # each [tokens, kv_heads, head_dim]


class KvCache(Protocol):
    """One layer's part of a KV cache."""

    def attend(self, q: Tensor, new: KeysValues | None, segments: Segments, attention: "Attention") -> Tensor:
        """Store a flat run of keys and values, and mix for each query what its document has stored so far.

        A layer that reads another's has no `new` ones.
        """


class Attention(nn.Module):
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear

    def __init__(self, config: BypathConfig, spec: AttentionSpec) -> None:
        super().__init__()
        self.config, self.spec = config, spec
        hidden, queries, keys = config.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        for name, rows in spec.projections.items():
            setattr(self, name, linear(config, hidden, rows, bias=spec.qkv_bias))
        self.o_proj = linear(config, queries, hidden, bias=spec.output_bias)
        self.q_norm, self.k_norm = self._norm(queries), self._norm(keys) if spec.kv_source is None else nn.Identity()
        self.sinks = nn.Parameter(torch.empty(spec.heads)) if spec.sinks else None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        segments, rotation, cache = context.segments, context.rotation, context.cache
        assert rotation is not None
        lengths, own = segments.lengths, own_experts(self.config, context.plan.experts, segments)
        q = self.q_proj(x, *own)
        if self.spec.gated:
            q, gate = (each.flatten(1) for each in q.unflatten(1, (-1, 2, self.spec.head_dim)).unbind(2))
        q = rotate(self._normed_heads(q, self.q_norm), rotation).to(q.dtype)  # [tokens, heads, head_dim]
        new = self._keys_and_values(x, rotation, own) if self.spec.kv_source is None else None
        if context.lends and new:
            context.lends[:] = new

        if len(x) and cache is not None:
            mixed = cache.attend(q, new, segments, self)
        else:  # beside a cache nothing is lent, and then there is no token either
            keys, values = new or cast(KeysValues | None, context.borrows) or (q, q)
            mixed = self._attend_uncached(q, keys, values, lengths)
        return self.o_proj(mixed.flatten(1) * gate.sigmoid() if self.spec.gated else mixed.flatten(1), *own)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All are [rows, tokens, heads, head_dim]; the queries belong to the last of the keys."""
        window, q, k, v = self.spec.window, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        slides = window is not None and k.shape[2] > window
        if slides or self.sinks is not None or self.config._attn_implementation == "eager":
            return _written_out(q * self.spec.scale, k, v, window, self.sinks).transpose(1, 2)
        return _fused(q, k, v, self.spec.scale).transpose(1, 2)

    def attend_by_document(self, queries: Sequence[Tensor], keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        documents = zip(queries, keys, values)
        return torch.cat([self.attend(q[None], k[None], v[None])[0] for q, k, v in documents if len(q)])

    def decode(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
        """One query for each request, [requests, heads, head_dim], against those of its slots that are `visible`."""
        k, v = k.transpose(1, 2), v.transpose(1, 2)  # [requests, kv_heads, slots, head_dim]
        # The query heads that share a KV head stand where a row's tokens would.
        q, mask = q.unflatten(1, (k.shape[1], -1)), None if visible is None else visible[:, None, None]
        if self.sinks is None:
            return F.scaled_dot_product_attention(q, k, v, mask, scale=self.spec.scale).flatten(1, 2)
        scores = q * self.spec.scale @ k.mT
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        return (_softmax(scores, self.sinks.view(k.shape[1], -1, 1)).to(v.dtype) @ v).flatten(1, 2)

    def _keys_and_values(self, x: Tensor, rotation: Tensor, own: tuple[Tensor, ...]) -> KeysValues:
        k = self.k_proj(x, *own)
        v = (k if self.spec.values_from_keys else self.v_proj(x, *own)).unflatten(1, (-1, self.spec.head_dim))
        v = unit_rms(v, self.config.rms_norm_eps).to(v.dtype) if self.spec.value_norm else v
        return rotate(self._normed_heads(k, self.k_norm), rotation).to(v.dtype), v

    def _attend_uncached(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int]) -> Tensor:
        if not len(q):  # empty, yet every weight gets the gradient that other ranks wait for
            return q * k.sum() * v.sum() * (1 if self.sinks is None else self.sinks.sum())
        if is_uniform(lengths):
            rows = (len(lengths), lengths[0])
            return self.attend(q.unflatten(0, rows), k.unflatten(0, rows), v.unflatten(0, rows)).flatten(0, 1)
        return self.attend_by_document(q.split(lengths), k.split(lengths), v.split(lengths))

    def _norm(self, width: int) -> nn.Module:
        size = width if self.spec.qk_norm == "token" else self.spec.head_dim
        return RMSNorm(size, self.config.rms_norm_eps) if self.spec.qk_norm else nn.Identity()

    def _normed_heads(self, x: Tensor, norm: nn.Module) -> Tensor:
        heads = (-1, self.spec.head_dim)
        return norm(x).unflatten(1, heads) if self.spec.qk_norm == "token" else norm(x.unflatten(1, heads))


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if queries in (1, keys):
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, scale=scale, enable_gqa=True)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    # With a mask, enable_gqa would rule out a GPU's fused kernels.
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale)


def _written_out(q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: Tensor | None) -> Tensor:
    """A block of queries at a time, against only the keys it can see. On a CPU this trains faster than SDPA."""
    rows, heads, queries, size = q.shape
    group, seen = heads // k.shape[1], k.shape[2] - queries
    k, v, mixed = k.flatten(0, 1), v.flatten(0, 1), []
    for block in q.split(QUERY_BLOCK, 2):
        count, first = block.shape[2], 0 if window is None else max(0, seen + 1 - window)
        hidden = q.new_full((count, seen + count - first), -torch.inf)
        mask = hidden.triu(seen - first + 1) + (0 if window is None else hidden.tril(seen - first - window))
        seen += count
        scores = torch.baddbmm(mask.repeat(group, 1), block.reshape(len(k), group * count, size), k[:, first:seen].mT)
        weights = _softmax(scores.view(rows, heads, count, -1), None if sinks is None else sinks[:, None, None])
        mixed.append((weights.to(v.dtype).view_as(scores) @ v[:, first:seen]).view(rows, heads, count, size))
    return torch.cat(mixed, 2)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """In float32. A sink takes its share of the weight, and gives nothing for it."""
    if sinks is None:
        return scores.softmax(-1, dtype=torch.float32)
    return torch.cat([scores.float(), sinks.float().expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


MIXER = Attention
