"""The one block. Depth routing and experts are two independent options of it.

A token that skips the block is neither query nor key here, and skips its experts too.
"""

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from bypath.config import BypathConfig
from bypath.model.attention import Attention
from bypath.model.cache import LayerCache
from bypath.model.depth import Bypass, DepthRouter
from bypath.model.experts import Experts
from bypath.model.layers import RMSNorm, SwiGLU
from bypath.model.neurons import Neurons
from bypath.model.segments import Segments

# The hidden states [tokens, hidden]; a routed layer's scores and selection [tokens]; a pool's neurons and offsets.
Result = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Block(GradientCheckpointingLayer):
    def __init__(self, config: BypathConfig, layer: int) -> None:
        super().__init__()
        self.is_dropped = config.is_dropped(layer)
        self.router = DepthRouter(config) if config.is_routed(layer) else None
        self.bypass = Bypass(config) if config.shape().bypass_weights(layer) else None
        if self.is_dropped:
            self.mlp = self.experts = self.neurons = None
            return
        width = config.shared_width(layer)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config.hidden_size, width) if width else None
        self.experts = Experts(config) if config.num_experts else None
        self.neurons = Neurons(config, layer) if config.pool_width(layer) else None

    def forward(
        self,
        hidden: Tensor,
        rotation: Tensor,
        experts: Tensor | None,
        values: Tensor | None,
        *,
        segments: Segments,
        rule: str,
        cache: LayerCache | None,
    ) -> Result:
        """`experts` and `values` are this layer's part of the plan: experts and weights, or neurons and offsets.

        Tensors come and go unwrapped, or reentrant checkpointing would lose their gradients.
        """
        if self.is_dropped:
            return hidden if self.bypass is None else hidden + self.bypass(hidden), None, None, None, None
        if self.router is None:
            hidden, neurons, offsets = self._run(hidden, rotation, experts, values, segments, cache)
            return hidden, None, None, neurons, offsets

        scores, neurons, offsets = self.router(hidden), None, None
        kept, lengths = self.router.select(scores, segments, rule)
        selected = torch.zeros_like(scores, dtype=torch.bool).index_fill(0, kept, True)
        result = hidden
        if self.bypass is not None:
            skipped = (~selected).nonzero()[:, 0]
            result = hidden.index_add(0, skipped, self.bypass(hidden[skipped]).to(hidden.dtype))
        if len(kept) or self.training or self.neurons is not None:  # a pool plans even if no token came
            before = hidden.index_select(0, kept)  # [kept, hidden]
            after, neurons, offsets = self._run(
                before, rotation[kept], experts, values, segments.select(kept, lengths), cache
            )
            gate = self.router.gate(scores[kept, None])
            result = result.index_add(0, kept, (gate * (after - before)).to(hidden.dtype))
        return result, scores, selected, neurons, offsets

    def _run(
        self,
        hidden: Tensor,
        rotation: Tensor,
        experts: Tensor | None,
        values: Tensor | None,
        segments: Segments,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotation, segments, cache)
        normed = self.post_attention_layernorm(hidden)
        if self.mlp is not None:
            hidden = hidden + self.mlp(normed)
        if self.experts is not None:
            hidden = hidden + self.experts(normed, experts, values, segments.lengths)
        if self.neurons is None:
            return hidden, None, None
        change, neurons, offsets = self.neurons(normed, experts, values, segments)
        return hidden + change, neurons, offsets
