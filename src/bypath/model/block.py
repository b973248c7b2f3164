"""The one block. Depth routing and experts are two independent options of it.

A token that skips the block is neither query nor key here, and skips its experts too.
"""

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from bypath.config import BypathConfig
from bypath.model.attention import Attention
from bypath.model.cache import LayerCache
from bypath.model.depth import DepthRouter
from bypath.model.experts import Experts
from bypath.model.layers import RMSNorm, SwiGLU
from bypath.model.segments import Segments


class Block(GradientCheckpointingLayer):
    def __init__(self, config: BypathConfig, layer: int) -> None:
        super().__init__()
        width = config.shared_width(layer)
        self.router = DepthRouter(config) if config.is_routed(layer) else None
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config.hidden_size, width) if width else None
        self.experts = Experts(config) if config.num_experts else None

    def forward(
        self,
        hidden: Tensor,
        rotation: Tensor,
        experts: Tensor | None,
        weights: Tensor | None,
        *,
        segments: Segments,
        rule: str,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the new hidden states [tokens, hidden], and a routed layer's scores and selection [tokens].

        Tensors come and go unwrapped, or reentrant checkpointing would lose their gradients.
        """
        if self.router is None:
            return self._run(hidden, rotation, experts, weights, segments, cache), None, None

        scores = self.router(hidden)
        kept, lengths = self.router.select(scores, segments, rule)
        if len(kept) or self.training:
            before = hidden.index_select(0, kept)  # [kept, hidden]
            after = self._run(before, rotation[kept], experts, weights, segments.select(kept, lengths), cache)
            gate = self.router.gate(scores[kept, None])
            hidden = hidden.index_add(0, kept, (gate * (after - before)).to(hidden.dtype))
        return hidden, scores, torch.zeros_like(scores, dtype=torch.bool).index_fill(0, kept, True)

    def _run(
        self,
        hidden: Tensor,
        rotation: Tensor,
        experts: Tensor | None,
        weights: Tensor | None,
        segments: Segments,
        cache: LayerCache | None,
    ) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotation, segments, cache)
        normed = self.post_attention_layernorm(hidden)
        if self.mlp is not None:
            hidden = hidden + self.mlp(normed)
        if self.experts is not None:
            hidden = hidden + self.experts(normed, experts, weights, segments.lengths)
        return hidden
