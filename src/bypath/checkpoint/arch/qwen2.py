"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from typing import Any

from bypath.checkpoint.arch.base import Architecture


class Qwen2(Architecture):
    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qkv_bias": True, "output_bias": False}


ARCHITECTURE = Qwen2
