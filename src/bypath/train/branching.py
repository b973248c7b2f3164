"""Experts that start as one dense FFN and then branch, each onto its own cluster of the data.

The model holds whole experts throughout. They stay alike until the branch because the optimizer moves them alike.
"""

import re

import numpy as np
import torch

from bypath.config import BypathConfig
from bypath.model.causal_lm import BypathForCausalLM
from bypath.train.clusters import find_clusters
from bypath.train.recipes import model_fields

DISTINCT_NATS = 0.45  # a mixture of prose, maths and code has a little more, and novels alone a quarter of it


@torch.no_grad()
def unbranched_model(config: BypathConfig) -> BypathForCausalLM:
    """It computes what a new dense twin would, so that twins of one seed differ only by their routing."""
    width = {"intermediate_size": config.expert_intermediate_size, "depth_intermediate_size": None}
    dense = BypathForCausalLM(BypathConfig(**model_fields(config) | width | {"num_experts": 0}))
    model = BypathForCausalLM(config)
    own = model.state_dict()
    for name, tensor in dense.state_dict().items():
        own[re.sub(r"\.mlp\.(\w+)\.weight", r".experts.\1", name)].copy_(tensor)
    return model


def fit_planner(model: BypathForCausalLM, tokens: np.ndarray, seed: int) -> float:
    """Return how distinct the clusters are, up to 1. Experts of clusters that are alike would only learn noise."""
    config = model.config
    found = find_clusters(tokens, config.vocab_size, config.num_experts, config.plan_prefix, seed)
    model.get_buffer("model.planner.votes").copy_(found.votes)
    return min(1.0, max(0.05, round((found.information / DISTINCT_NATS) ** 2, 2)))
