"""Granite: Llama with four constant multipliers. Three are folded into the weights, so no backend knows of them."""

import math
import re
from typing import Any

import numpy as np

from bypath.checkpoint.arch.base import Architecture
from bypath.errors import check_number

MULTIPLIERS = ("attention_multiplier", "residual_multiplier", "logits_scaling")


class Granite(Architecture):
    defaults = Architecture.defaults | dict.fromkeys((*MULTIPLIERS, "embedding_multiplier"), 1.0)

    def fields(self) -> dict[str, Any]:
        for name in MULTIPLIERS:
            check_number(name, self.settings[name], positive=True)
        return super().fields() | {"embedding_scale": self.settings["embedding_multiplier"]}

    def to_ours(self, name: str, values: np.ndarray) -> np.ndarray:
        if ".q_proj." in name:  # attention divides its scores by sqrt(head_dim)
            return values.astype(np.float32) * (self.settings["attention_multiplier"] * math.sqrt(self.config.head_dim))
        if re.search(r"\.(o|down)_proj", name):
            return values.astype(np.float32) * self.settings["residual_multiplier"]
        if name == "model.norm.weight":
            return values.astype(np.float32) / self.settings["logits_scaling"]
        return values


ARCHITECTURE = Granite
