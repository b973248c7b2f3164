"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from typing import Any

from bypath.checkpoint.arch.base import Architecture


class Qwen2(Architecture):
    defaults = {
        **{"intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768},
        **{"sliding_window": 4096, "max_window_layers": 28},
    }

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Only the layers from `max_window_layers` on would slide."""
        is_idle = ((self.defaults | settings).get("max_window_layers") or 0) >= settings["num_hidden_layers"]
        return super().complete(settings | ({"use_sliding_window": False} if is_idle else {}))

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qkv_bias": True, "output_bias": False}


ARCHITECTURE = Qwen2
