"""Qwen3: Llama with a norm on each head's query and key."""

from typing import Any

from bypath.checkpoint.arch.base import Architecture


class Qwen3(Architecture):
    def fields(self) -> dict[str, Any]:
        return super().fields() | {"qk_norm": True}


ARCHITECTURE = Qwen3
