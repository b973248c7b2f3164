"""Qwen3: Llama with a norm on each head's query and key."""

from typing import Any

from bypath.checkpoint.arch.base import Architecture
from bypath.checkpoint.arch.qwen2 import Qwen2


class Qwen3(Qwen2):
    defaults = Qwen2.defaults | {"head_dim": 128}

    def fields(self) -> dict[str, Any]:
        return Architecture.fields(self) | {"qk_norm": True}


ARCHITECTURE = Qwen3
