"""What the backbone and the causal LM share as transformers models: initialisation and atomic saves."""

import math
import os
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from bypath.config import BypathConfig
from bypath.files import atomic_model
from bypath.model.ffn.base import ExpertBank
from bypath.model.ffn.neuron_pool import NeuronPool
from bypath.model.ffn.sequence_moe import ClusterPlanner
from bypath.model.layers import LowRank, RMSNorm, Router


class BypathPreTrainedModel(PreTrainedModel):
    config: BypathConfig
    config_class = BypathConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]
    _keep_in_fp32_modules_strict = [
        "threshold",
        "quantiles",
        "balance_bias",
        "prior",
        "input_prior",
        "worth",
        "votes",
        "moe.router",
    ]

    def _init_weights(self, module: nn.Module) -> None:
        deviation = self.config.initializer_range
        if isinstance(module, RMSNorm):
            init.ones_(module.weight)
        elif isinstance(module, Router | ClusterPlanner | ExpertBank | NeuronPool | LowRank):
            for weight in module.parameters(recurse=False):
                init.normal_(weight, std=deviation)
            for state in module.buffers(recurse=False):
                init.zeros_(state)
        else:
            super()._init_weights(module)
        for name, parameter in module.named_parameters(recurse=False):
            if name.endswith(("differences", "bias")) or name in ("sinks", "A_log"):
                init.zeros_(parameter)
            elif name in ("gain", "output_scale", "expert_scales"):
                init.ones_(parameter)
        # A parent is initialised after its children, so these draws replace theirs.
        if self.config.scale_residual_init:
            for name in ("o_proj", "down_proj"):
                if (output := getattr(module, name, None)) is not None:
                    weight = getattr(output, "weight", output)
                    init.normal_(weight, std=deviation / math.sqrt(2 * self.config.num_hidden_layers))

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save as transformers does, but leave the folder as it was if the save fails."""
        folder = Path(save_directory)
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", folder.name)
        with atomic_model(folder) as temp:
            super().save_pretrained(str(temp), *args, **kwargs)
