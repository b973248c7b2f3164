"""The parameter budget: what a model stores against what one token uses. Tied weights count once."""

from torch import nn

from bypath.model.block import Block
from bypath.model.pretrained import BypathPreTrainedModel


def parameter_budget(model: BypathPreTrainedModel) -> dict[str, float]:
    config = model.config
    idle = skippable = 0
    for block in model.modules():
        if isinstance(block, Block):
            outside_plan = (
                _count(block.experts) // max(config.num_experts, 1) * (config.num_experts - config.experts_per_plan)
            )
            if (pool := block.neurons) is not None:
                outside_plan = 3 * config.hidden_size * (len(pool.worth) - pool.count)
            idle += outside_plan
            if block.router is not None:
                skippable += _count(block) - _count(block.router) - _count(block.bypass) - outside_plan
    total = _count(model)
    least = total - idle - skippable
    capacity = config.depth_capacity if config.depth_layers else 1.0
    return {
        "total": total,
        "always_active": least,
        "expected_active_training": least + capacity * skippable,
        "active_min": least,
        "active_max": total - idle,
        "capacity": capacity,
    }


def _count(module: nn.Module | None) -> int:
    return 0 if module is None else sum(parameter.numel() for parameter in module.parameters())
