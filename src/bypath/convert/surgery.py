"""Changing a model's shape without copying its weights, so that the dense teacher and its student share them."""

from typing import Any

import torch
from torch import Tensor

from bypath.config import BypathConfig
from bypath.model.causal_lm import BypathForCausalLM


def rebuild(model: BypathForCausalLM, changes: dict[str, Any], tensors: dict[str, Tensor]) -> BypathForCausalLM:
    """The model with `changes` to its config. Whatever `tensors` lacks is the old model's own."""
    with torch.device("meta"):
        rebuilt = BypathForCausalLM(BypathConfig(**model.config.to_dict() | changes))
    known = model.state_dict(keep_vars=True) | tensors
    rebuilt.load_state_dict({name: known[name] for name in rebuilt.state_dict()}, assign=True)
    rebuilt.generation_config = model.generation_config
    return rebuilt.requires_grad_(False).eval()
