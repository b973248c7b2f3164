"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from typing import Any

from bypath.checkpoint.arch.base import FULL, SLIDING, Architecture
from bypath.errors import UsageError


def slides(settings: dict[str, Any]) -> bool:
    return bool(settings.get("use_sliding_window")) and settings["sliding_window"] is not None


class Qwen2(Architecture):
    defaults = {
        **{"intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768},
        **{"sliding_window": 4096, "max_window_layers": 28},
    }
    layer_types = (FULL, SLIDING)

    def usual_type(self, layer: int) -> str:
        return SLIDING if slides(self.settings) and layer >= self.settings["max_window_layers"] else FULL

    def layer_settings(self, layer: int) -> dict[str, Any]:
        if self.layer_type(layer) == SLIDING and not slides(self.settings):
            raise UsageError(f"This model has layers of type {SLIDING}, but no use_sliding_window or sliding_window.")
        return super().layer_settings(layer)

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qkv_bias": True, "output_bias": False}


ARCHITECTURE = Qwen2
