"""The parameter budget: what a model stores against what one token uses. Tied weights count once."""

from torch import nn

from bypath.model.block import Block
from bypath.model.pretrained import BypathPreTrainedModel


def parameter_budget(model: BypathPreTrainedModel) -> dict[str, float]:
    config = model.config
    idle, skippable = _idle_differences(model), 0
    for block in model.modules():
        if isinstance(block, Block):
            ffns = () if block.spec.dropped else block.spec.ffns
            outside_plan = sum(3 * config.hidden_size * ffn.width * (ffn.experts - ffn.top_k) for ffn in ffns)
            idle += outside_plan
            if block.router is not None:
                always_run = _count(block.router) + _count(block.bypass)
                skippable += _count(block) - always_run - outside_plan - _idle_differences(block)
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


def _idle_differences(module: nn.Module) -> int:
    """All of them: a whole expert runs as the sum of a shared matrix and its difference, which is one matrix."""
    return sum(parameter.numel() for name, parameter in module.named_parameters() if name.endswith("differences"))


def _count(module: nn.Module | None) -> int:
    return 0 if module is None else sum(parameter.numel() for parameter in module.parameters())
