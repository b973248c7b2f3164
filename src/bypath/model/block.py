"""The one block: attention, then the sum of its FFNs. Depth routing is an option of it.

A token that skips the block is neither query nor key here, and skips its experts too.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from bypath.config import BypathConfig
from bypath.model.attention import Attention, KvCache
from bypath.model.depth import Bypass, DepthRouter
from bypath.model.devices import to_device
from bypath.model.ffn import build_ffn
from bypath.model.layers import RMSNorm
from bypath.model.segments import Segments
from bypath.model.whole_experts import own_experts

# The hidden states [tokens, hidden]; a routed layer's scores and selection [tokens]; an FFN's `chosen` and `values`.
Result = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Block(GradientCheckpointingLayer):
    def __init__(self, config: BypathConfig, layer: int) -> None:
        super().__init__()
        self.config, self.spec = config, config.layer_spec(layer)
        self.is_dropped = self.spec.dropped
        self.router = DepthRouter(config) if self.spec.routed else None
        self.bypass = Bypass(config) if self.spec.bypass_rank else None
        self.mlp = self.experts = self.neurons = None  # unless the layer has that kind of FFN
        if self.is_dropped:
            return
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        ffns = {ffn.attribute: ffn for ffn in (build_ffn(config, spec) for spec in self.spec.ffns)}
        self.ffn_names = list(ffns)  # names and not modules, since an adapter may replace a module
        for name, ffn in ffns.items():
            setattr(self, name, ffn)

    def forward(
        self,
        hidden: Tensor,
        rotation: Tensor,
        chosen: Any,
        values: Tensor | None,
        *,
        segments: Segments,
        rule: str,
        cache: KvCache | None,
    ) -> Result:
        """`chosen` and `values` are this layer's part of the plan: experts and weights, or neurons and offsets.

        Tensors come and go unwrapped, or reentrant checkpointing would lose their gradients.
        """
        if self.is_dropped:
            return hidden if self.bypass is None else hidden + self.bypass(hidden), None, None, None, None
        if self.router is None:
            hidden, *made = self._run(hidden, rotation, chosen, values, segments, cache)
            return hidden, None, None, made[0], made[1]

        scores, made = self.router(hidden), [None, None]
        kept, lengths = self.router.select(scores, segments, rule)
        kept_segments, kept = segments.select(kept, lengths), to_device(kept, hidden.device)
        selected = torch.zeros_like(scores, dtype=torch.bool).index_fill(0, kept, True)
        result = hidden
        if self.bypass is not None:
            skipped = selected.int().argsort(stable=True)[: len(scores) - len(kept)]  # nonzero would wait for a GPU
            result = hidden.index_add(0, skipped, self.bypass(hidden[skipped]).to(hidden.dtype))
        if len(kept) or self.training or self.neurons is not None:  # a pool plans even if no token came
            before = hidden.index_select(0, kept)  # [kept, hidden]
            after, *made = self._run(before, rotation[kept], chosen, values, kept_segments, cache)
            gate = self.router.gate(scores[kept, None])
            result = result.index_add(0, kept, (gate * (after - before)).to(hidden.dtype))
        return result, scores, selected, made[0], made[1]

    def _run(
        self,
        hidden: Tensor,
        rotation: Tensor,
        chosen: Any,
        values: Tensor | None,
        segments: Segments,
        cache: KvCache | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        own = own_experts(self.config, chosen, segments)
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotation, segments, cache, *own)
        normed, made = self.post_attention_layernorm(hidden), (None, None)
        for name in self.ffn_names:
            result = getattr(self, name)(normed, segments, chosen, values)
            hidden = hidden + result.output
            if result.chosen is not None:
                made = (result.chosen, result.values)
        return hidden, *made
