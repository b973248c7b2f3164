"""The QMoD reference format: Qwen3's block with depth routers."""

from collections.abc import Container
from typing import Any

from bypath.checkpoint.arch.base import Slice, refuse_missing_features
from bypath.checkpoint.arch.qwen3 import Qwen3


class Qmod(Qwen3):
    renamed_fields = {
        "mod_layers": "depth_layers",
        "mod_capacity": "depth_capacity",
        "mod_intermediate_size": "depth_intermediate_size",
        "router_aux_coef": "depth_loss_weight",
    }

    def complete(self, settings: dict[str, Any]) -> dict[str, Any]:
        refuse_missing_features(settings)
        return settings

    def locate(self, name: str, shape: list[int], stored: Container[str]) -> list[Slice]:
        """Its routers' threshold is always 0, and is not stored."""
        return [] if name.endswith(".threshold") else super().locate(name, shape, stored)


ARCHITECTURE = Qmod
