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
        if name == "model.norm.weight":
            return values.astype(np.float32) / self.settings["logits_scaling"]
        return values if (gain := self._gain(name)) == 1 else values.astype(np.float32) * gain

    def to_theirs(self, name: str, values: Any) -> Any:
        return values * self.settings["logits_scaling"] if name == "model.norm.weight" else values / self._gain(name)

    def _gain(self, name: str) -> float:
        if ".q_proj." in name:  # attention divides its scores by sqrt(head_dim)
            return self.settings["attention_multiplier"] * math.sqrt(self.config.head_dim)
        return self.settings["residual_multiplier"] if re.search(r"\.(o|down)_proj", name) else 1


ARCHITECTURE = Granite
