"""Granite's MoE. Its experts are always fused, under the published names or under transformers' own."""

from collections.abc import Container

from bypath.checkpoint.arch.base import Slice, TokenMoeArchitecture
from bypath.checkpoint.arch.granite import Granite
from bypath.tensors import TensorSpec

TRANSFORMERS_NAMES = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
    "router.layer.weight": "router.weight",
}


class GraniteMoe(Granite, TokenMoeArchitecture):
    defaults = Granite.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}
    renamed_fields = {
        "num_local_experts": "num_token_experts",
        "num_experts_per_tok": "experts_per_token",
        "intermediate_size": "token_expert_intermediate_size",
    }
    renamed_tensors = ((r"\.moe\.router\.", ".block_sparse_moe.router.layer."),)
    separate_experts = ""
    fused_experts = ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")

    def locate(self, name: str, tensor: TensorSpec, stored: Container[str]) -> list[Slice]:
        slices = super().locate(name, tensor, stored)
        for published, newer in TRANSFORMERS_NAMES.items():
            if (other := slices[0].name.replace(published, newer)) != slices[0].name and other in stored:
                return [each._replace(name=other) for each in slices]
        return slices


ARCHITECTURE = GraniteMoe
