"""The one block: a mixer, then the sum of its FFNs. Depth routing is an option of it.

A token that skips the block is neither query nor key here, and skips its experts too.
"""

from collections import UserList
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from bypath.config import BypathConfig
from bypath.model.context import BlockOutput, Choices, Context, LayerPlan
from bypath.model.depth import Bypass, DepthRouter
from bypath.model.devices import to_device
from bypath.model.ffn import build_ffn
from bypath.model.layer_inputs import LayerInputFfn
from bypath.model.layers import RMSNorm
from bypath.model.mixer import build_mixer


def run_layer(block: nn.Module, hidden: Tensor, context: Context) -> BlockOutput:
    """Tensors cross into and out of the block unwrapped, or reentrant checkpointing would lose their gradients."""
    inner = context._replace(plan=LayerPlan(), layer_input=None, borrows=None, lends=context.lends and [None, None])
    given = (context.layer_input, *(context.borrows or (None, None)), *context.plan)
    hidden, scores, selected, keys, values, *choices = block(hidden, *given, context=inner)
    if context.lends:
        context.lends[:] = keys, values
    return BlockOutput(hidden, scores, selected, Choices(*choices))


class Block(GradientCheckpointingLayer):
    def __init__(self, config: BypathConfig, layer: int) -> None:
        super().__init__()
        self.spec = config.layer_spec(layer)
        self.is_dropped = self.spec.dropped
        self.router = DepthRouter(config) if self.spec.routed else None
        self.bypass = Bypass(config) if self.spec.bypass_rank else None
        self.mlp = self.experts = self.neurons = None  # unless the layer has that kind of FFN
        if self.is_dropped:
            return
        # Modules are looked up by name at each call, since an adapter may replace one.
        self.mixer_name = self.spec.mixer.name
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        setattr(self, self.mixer_name, build_mixer(config, self.spec.mixer))
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        for ffn in self.spec.ffns:
            setattr(self, ffn.name, build_ffn(config, ffn))
        if self.spec.output_norms:
            self.mixer_output_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            self.ffn_output_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        if self.spec.input_size:
            self.layer_input = LayerInputFfn(config, self.spec)
        if self.spec.scaled:
            self.output_scale = nn.Parameter(torch.empty(1))

    def forward(self, hidden: Tensor, *given: Any, context: Context) -> tuple[Tensor | None, ...]:
        """Call it through `run_layer`."""
        (layer_input, keys, values, *plan), segments, choices = given, context.segments, Choices()
        # Accelerate's hooks would hand the mixer a copy of a plain list.
        lent: Any = UserList([None, None]) if context.lends else (None, None)
        context = Context(
            *(segments, LayerPlan(*plan), context.rule, context.rotation, context.cache, layer_input),
            lends=context.lends and lent,
            borrows=None if keys is None else [keys, values],
        )
        if self.is_dropped:
            return hidden if self.bypass is None else hidden + self.bypass(hidden), None, None, *lent, *choices
        if self.router is None:
            hidden, choices = self._run(hidden, context)
            return hidden, None, None, *lent, *choices

        scores = self.router(hidden)
        kept, lengths = self.router.select(scores, segments, context.rule)
        kept_segments, kept = segments.select(kept, lengths), to_device(kept, hidden.device)
        selected = torch.zeros_like(scores, dtype=torch.bool).index_fill(0, kept, True)
        result = hidden
        if self.bypass is not None:
            skipped = selected.int().argsort(stable=True)[: len(scores) - len(kept)]  # nonzero would wait for a GPU
            result = hidden.index_add(0, skipped, self.bypass(hidden[skipped]).to(hidden.dtype))
        if len(kept) or self.training or self.neurons is not None:  # a pool plans even if no token came
            before = hidden.index_select(0, kept)  # [kept, hidden]
            rotation = None if context.rotation is None else context.rotation[kept]
            kept_context = Context(kept_segments, context.plan, context.rule, rotation, context.cache)
            after, choices = self._run(before, kept_context)
            gate = self.router.gate(scores[kept, None])
            result = result.index_add(0, kept, (gate * (after - before)).to(hidden.dtype))
        return result, scores, selected, *lent, *choices

    def _run(self, hidden: Tensor, context: Context) -> tuple[Tensor, Choices]:
        has_norms = self.spec.output_norms
        mixed = getattr(self, self.mixer_name)(self.input_layernorm(hidden), context)
        hidden = hidden + (self.mixer_output_norm(mixed) if has_norms else mixed)
        normed, choices = self.post_attention_layernorm(hidden), Choices()
        total = torch.zeros_like(hidden) if has_norms else hidden
        for ffn in self.spec.ffns:
            result = getattr(self, ffn.name)(hidden if ffn.norms_its_input else normed, context)
            total, choices = total + result.output, choices if result.choices is None else result.choices
        hidden = hidden + self.ffn_output_norm(total) if has_norms else total
        if self.spec.input_size:
            hidden = hidden + self.layer_input(hidden, context.layer_input)
        return hidden * self.output_scale if self.spec.scaled else hidden, choices
