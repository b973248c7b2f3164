"""Gemma 4 12B, whose text model is a dense Gemma 4 with no per-layer embeddings."""

from typing import Any

from bypath.checkpoint.arch.gemma4 import Gemma4


class Gemma4Unified(Gemma4):
    defaults = Gemma4.defaults | {"sliding_window": 1024, "max_position_embeddings": 262144}

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        return super().complete(settings | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


ARCHITECTURE = Gemma4Unified
