"""Granite: Llama with four constant multipliers. Three are folded into the weights, so no backend knows of them."""

import math
import re
from typing import Any

from torch import Tensor

from bypath.checkpoint.arch.base import Architecture
from bypath.errors import check_number


class Granite(Architecture):
    def fields(self) -> dict[str, Any]:
        for name in ("attention_multiplier", "residual_multiplier", "logits_scaling"):
            check_number(name, self.settings[name], positive=True)
        return super().fields() | {"embedding_scale": self.settings["embedding_multiplier"]}

    def to_ours(self, name: str, tensor: Tensor) -> Tensor:
        if ".q_proj." in name:  # attention divides its scores by sqrt(head_dim)
            return tensor.float() * (self.settings["attention_multiplier"] * math.sqrt(self.config.head_dim))
        if re.search(r"\.(o|down)_proj", name):
            return tensor.float() * self.settings["residual_multiplier"]
        if name == "model.norm.weight":
            return tensor.float() / self.settings["logits_scaling"]
        return tensor


ARCHITECTURE = Granite
