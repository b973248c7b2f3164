"""The two kinds of plan as one: how a layer gets its part, and how the parts that pools make become a plan."""

from typing import Any

import torch
from torch import Tensor

from bypath.config import BypathConfig
from bypath.model.context import LayerPlan
from bypath.model.ffn.neuron_pool import NeuronPlan
from bypath.model.ffn.sequence_moe import Plan
from bypath.model.segments import Segments
from bypath.model.whole_experts import own_experts

AnyPlan = Plan | NeuronPlan


def layer_plans(plan: AnyPlan | None, config: BypathConfig) -> list[LayerPlan]:
    if isinstance(plan, NeuronPlan):
        parts = zip(plan.experts.split(config.neurons_per_plan, 1), plan.offsets.unbind(1))
        return [LayerPlan(neurons=neurons, offsets=offsets) for neurons, offsets in parts]
    shared = LayerPlan() if plan is None else LayerPlan(plan_experts(plan, config), plan.weights)
    return [shared] * config.num_hidden_layers


def plan_experts(plan: Any, config: BypathConfig) -> Tensor:
    """A whole expert that serves every document is given once, and runs with the static shapes of a dense model."""
    return plan.experts[:1] if config.has_whole_experts() and (plan.experts == plan.experts[0]).all() else plan.experts


def planned_own(plan: AnyPlan | None, config: BypathConfig, segments: Segments) -> tuple[Tensor, ...]:
    """`own_experts`, for the embedding and the head."""
    return own_experts(config, plan_experts(plan, config), segments) if config.has_whole_experts() else ()


def join_parts(parts: dict[int, tuple[Tensor, Tensor]], prefix: Tensor, config: BypathConfig) -> NeuronPlan:
    """`parts` has the neurons and offsets of each layer with a pool."""
    neurons, offsets = zip(*parts.values())
    none = torch.zeros_like(offsets[0])
    by_layer = [parts[layer][1] if layer in parts else none for layer in range(config.num_hidden_layers)]
    return NeuronPlan(torch.cat(neurons, 1), torch.stack(by_layer, 1), prefix)


def fill_in(old: AnyPlan, new: AnyPlan) -> AnyPlan:
    """`old`, but for the documents of which it has read nothing."""
    documents = len(old.prefix)
    both = type(old)(*map(torch.cat, zip(old, new)))
    return both.take(torch.arange(documents) + documents * (old.prefix == 0).cpu())
