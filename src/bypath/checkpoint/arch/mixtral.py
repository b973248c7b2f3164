"""Mixtral: Mistral with token-routed experts."""

from collections.abc import Container

from bypath.checkpoint.arch.base import Slice, TokenMoeArchitecture
from bypath.checkpoint.arch.mistral import Mistral
from bypath.tensors import TensorSpec


class Mixtral(TokenMoeArchitecture):
    defaults = Mistral.defaults | {
        **{"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        **{"num_local_experts": 8, "num_experts_per_tok": 2},
    }
    renamed_fields = {
        "sliding_window": "attention_window",
        "num_local_experts": "num_token_experts",
        "num_experts_per_tok": "experts_per_token",
        "intermediate_size": "token_expert_intermediate_size",
    }
    renamed_tensors = ((r"\.moe\.router\.", ".block_sparse_moe.gate."),)
    separate_experts = "block_sparse_moe.experts.{expert}.{projection}.weight"
    projections = {"gate": "w1", "up": "w3", "down": "w2"}

    def locate(self, name: str, tensor: TensorSpec, stored: Container[str]) -> list[Slice]:
        """With fused experts, transformers also gives the router another name."""
        newer = name.replace(".moe.router.", ".mlp.gate.")
        is_newer = newer != name and newer in stored
        return [Slice(newer, tensor.shape)] if is_newer else super().locate(name, tensor, stored)


ARCHITECTURE = Mixtral
