"""The QMoD reference format: Qwen3's block with depth routers."""

from collections.abc import Container

from bypath.checkpoint.arch.base import Slice
from bypath.checkpoint.arch.qwen3 import Qwen3
from bypath.tensors import TensorSpec


class Qmod(Qwen3):
    is_stock = False
    defaults = {"tie_word_embeddings": True}
    renamed_fields = {
        "mod_layers": "depth_layers",
        "mod_capacity": "depth_capacity",
        "mod_intermediate_size": "depth_intermediate_size",
        "router_aux_coef": "depth_loss_weight",
    }

    def locate(self, name: str, tensor: TensorSpec, stored: Container[str]) -> list[Slice]:
        """Its routers' threshold is always 0, and is not stored."""
        return [] if name.endswith(".threshold") else super().locate(name, tensor, stored)


ARCHITECTURE = Qmod
