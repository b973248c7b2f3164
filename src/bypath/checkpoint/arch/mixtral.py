"""Mixtral: Mistral with token-routed experts."""

from collections.abc import Container

from bypath.checkpoint.arch.base import Slice, TokenMoeArchitecture


class Mixtral(TokenMoeArchitecture):
    renamed_fields = {
        "sliding_window": "attention_window",
        "num_local_experts": "num_token_experts",
        "num_experts_per_tok": "experts_per_token",
        "intermediate_size": "token_expert_intermediate_size",
    }
    renamed_tensors = ((r"\.moe\.router\.", ".block_sparse_moe.gate."),)
    separate_experts = "block_sparse_moe.experts.{expert}.{projection}.weight"
    projections = {"gate": "w1", "up": "w3", "down": "w2"}

    def locate(self, name: str, shape: list[int], stored: Container[str]) -> list[Slice]:
        """With fused experts, transformers also gives the router another name."""
        newer = name.replace(".moe.router.", ".mlp.gate.")
        return [Slice(newer, shape)] if newer != name and newer in stored else super().locate(name, shape, stored)


ARCHITECTURE = Mixtral
