"""Qwen3-Next: Qwen3.5's MoE, with each DeltaNet's four matrices stored as two, one key head after another."""

import re
from collections.abc import Container
from typing import Any

import numpy as np

from bypath.checkpoint.arch.base import GgufHeader, GgufPart, Slice
from bypath.checkpoint.arch.qwen3_5_moe import Qwen35Moe
from bypath.checkpoint.arch.qwen3_moe import expert_layers
from bypath.tensors import TensorSpec

IN_PROJ = re.compile(r"(.*in_proj_)(qkv|z|b|a)\.weight")


class Qwen3Next(Qwen35Moe):
    defaults = Qwen35Moe.defaults | {
        **{"intermediate_size": 5632, "num_experts": 512, "num_experts_per_tok": 10},
        **{"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None},
    }
    renamed_fields = Qwen35Moe.renamed_fields | {"norm_topk_prob": "normalise_top_k"}
    gguf_architecture = "qwen3next"

    @classmethod
    def from_gguf(cls, file: GgufHeader, usual: dict[str, Any]) -> dict[str, Any]:
        return super().from_gguf(file, usual) | {"model_type": "qwen3_next"}

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"token_expert_layers": expert_layers(self.settings)}

    def locate(self, name: str, tensor: TensorSpec, stored: Container[str]) -> list[Slice]:
        if not (found := IN_PROJ.fullmatch(self.stored_name(name))):
            return super().locate(name, tensor, stored)
        fused, rows, count = self._fused_rows(found[2])
        return [Slice(f"{found[1]}{fused}.weight", [count, tensor.shape[1]], pick=(rows,))]

    def gguf_part(self, name: str, stored: Container[str]) -> GgufPart | None:
        """The first files kept both fused matrices. Later ones split the larger."""
        if (found := IN_PROJ.fullmatch(name)) and (found[2] in "ba" or "ssm_in.weight" in stored):
            fused, rows, count = self._fused_rows(found[2])
            return GgufPart("ssm_ba.weight" if fused == "ba" else "ssm_in.weight", rows, count)
        return super().gguf_part(name, stored)

    def gguf_value_heads(self) -> np.ndarray:
        return np.arange(self.settings["linear_num_value_heads"])

    def _fused_rows(self, part: str) -> tuple[str, np.ndarray, int]:
        """The fused matrix that holds one of ours, its rows there, and how many that has."""
        sizes = self.delta_net.sizes
        keys, group = sizes["key_dim"], sizes["value_heads"] // sizes["key_heads"]
        values = group * sizes["value_dim"]
        widths = {"b": group, "a": group} if part in "ba" else {"q": keys, "k": keys, "v": values, "z": values}
        letters = np.tile(np.repeat([*widths], [*widths.values()]), sizes["key_heads"])
        return "".join(widths), np.concatenate([np.flatnonzero(letters == each) for each in part]), len(letters)


ARCHITECTURE = Qwen3Next
