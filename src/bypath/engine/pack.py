"""Writing a checkpoint in the engine's layout, holding one layer's projection at a time."""

import mmap
from pathlib import Path
from typing import BinaryIO

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.checkpoint.reader import EMBEDDING, HEAD, Checkpoint
from bypath.engine.formats import BLOCK, LANES
from bypath.engine.layout import Header, Layout, Placed, PlacedRows
from bypath.engine.quantise import rows_of, tiles_of
from bypath.errors import UsageError
from bypath.model.layers import rotary_frequencies
from bypath.shape import PRIOR_TOKENS

WEIGHTS_AT_ONCE = 2**18


class Packer:
    def __init__(self, folder: Path, kind: int) -> None:
        self.checkpoint = Checkpoint(folder)
        self.config = config = self.checkpoint.config
        routers = [f"model.layers.{layer}.router." for layer in range(config.num_hidden_layers)]
        self.header = Header(
            shape=config.shape(),
            kind=kind,
            context=config.max_position_embeddings,
            tied=config.tie_word_embeddings,
            qk_norm=config.qk_norm,
            biased=config.qkv_bias or config.output_bias,
            raw_gate=config.depth_gate == "raw",
            eps=config.rms_norm_eps,
            embedding_scale=config.embedding_scale,
            expert_scale=config.expert_output_scale,
            plan_prefix=config.plan_prefix,
            plan_reads=config.plan_reads,
            balance_bias=self._listed("model.planner.balance_bias"),
            thresholds=[(self._listed(router + "threshold") or [0.0])[0] for router in routers],
            quantiles=[self._listed(router + "quantiles") for router in routers],
        )
        self.layout = Layout(self.header)

    def write(self, file: BinaryIO | mmap.mmap) -> None:
        """What is not written stays zero."""
        self.file, layout = file, self.layout
        self._put(layout.frequencies, rotary_frequencies(self.config))
        self._put(layout.final_gain, self._read("model.norm.weight"))
        self._put_matrix(layout.embedding, self._read(EMBEDDING))
        if not self.header.tied:
            self._put_matrix(layout.head, self._read(HEAD))
        if self.config.num_experts:
            self._put(layout.votes, self._votes())
        for layer in range(self.config.num_hidden_layers):
            if not self.config.is_dropped(layer):
                self._put_attention(layer)
                self._put_ffns(layer)
            if (placed := layout.layers[layer]).bypass.items:
                self._put_low_rank(placed.bypass, f"model.layers.{layer}.bypass.")
                self._put(placed.vectors["bypass_bias"], self._read(f"model.layers.{layer}.bypass.bias"))

    def _put_attention(self, layer: int) -> None:
        placed, prefix = self.layout.layers[layer], f"model.layers.{layer}."
        vectors = {
            "router": "router.weight",
            "input_gain": "input_layernorm.weight",
            "ffn_gain": "post_attention_layernorm.weight",
            "output_bias": "self_attn.o_proj.bias",
            "query_gain": "self_attn.q_norm.weight",
            "key_gain": "self_attn.k_norm.weight",
        }
        for field, name in vectors.items():
            if prefix + name in self.checkpoint.shapes:
                vector = self._read(prefix + name)
                self._put(placed.vectors[field], self._pad_heads(vector) if "_norm" in name else vector)
        projections = [f"{prefix}self_attn.{name}_proj." for name in "qkv"]
        if self.config.qkv_bias:
            self._put(
                placed.vectors["qkv_bias"], self._pad_heads(torch.cat([self._read(p + "bias") for p in projections]))
            )
        qkv = self._pad_heads(torch.cat([self._read(p + "weight") for p in projections]).T).T
        self._put_matrix(placed.qkv, qkv, self._read(prefix + vectors["input_gain"]))
        self._put_matrix(placed.output, self._pad_heads(self._read(prefix + "self_attn.o_proj.weight")))

    def _put_ffns(self, layer: int) -> None:
        shared, *experts = self.layout.layers[layer].ffns
        names = [f"{name}_proj" for name in ("gate", "up", "down")]
        gain = self._read(f"model.layers.{layer}.post_attention_layernorm.weight")
        if self.config.shared_width(layer):
            self._put_ffn(shared, gain, *(self._read(f"model.layers.{layer}.mlp.{name}.weight") for name in names))
        if self.config.pool_width(layer):
            self._put_pool(layer, gain)
        elif experts:
            for placed, *weights in zip(
                experts, *(self._read(f"model.layers.{layer}.experts.{name}") for name in names)
            ):
                self._put_ffn(placed, gain, *weights)

    def _put_pool(self, layer: int, gain: Tensor) -> None:
        placed, prefix = self.layout.layers[layer], f"model.layers.{layer}.neurons."
        gate, up, down = (self._read(f"{prefix}{name}_proj") for name in ("gate", "up", "down"))
        self._put_ffn(placed.ffns[1], gain, gate, up, down.T)
        self._put_rows(placed.pool, gate, up * self._read(prefix + "gain").float()[:, None], down)
        if placed.correction.items:
            self._put_low_rank(placed.correction, prefix + "correction.")
        priors = [*self._read(prefix + "prior"), self._read(prefix + "input_prior")]
        sums = torch.cat([*(F.pad(each, (0, -len(each) % BLOCK)) for each in priors), torch.ones(LANES)])
        self._put(placed.prior, torch.cat([PRIOR_TOKENS * sums, self._read(prefix + "worth")]))

    def _put_low_rank(self, placed: PlacedRows, prefix: str) -> None:
        self._put_rows(placed, self._read(prefix + "reads"), self._read(prefix + "writes"))

    def _put_rows(self, placed: PlacedRows, *matrices: Tensor) -> None:
        """Their first rows, then their second rows, and so on."""
        self.file.seek(placed.offset)
        for rows in torch.stack(matrices, 1).flatten(0, 1).split(max(1, WEIGHTS_AT_ONCE // self.layout.width)):
            self.file.write(rows_of(rows, placed.kind).numpy().data)

    def _put_ffn(self, placed: tuple[Placed, Placed], gain: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> None:
        half = LANES // 2
        eights = [F.pad(rows, (0, 0, 0, -len(rows) % half)).unflatten(0, (-1, half)) for rows in (gate, up)]
        self._put_matrix(placed[0], torch.cat(eights, 1).flatten(0, 1), gain)
        self._put_matrix(placed[1], down)

    def _votes(self) -> Tensor:
        """The planner is linear in the normed embeddings, so its logits are a mean of these rows."""
        gain, weight = (self._read(f"model.planner.{name}").float() for name in ("norm.weight", "weight"))
        chunks = self._read(EMBEDDING).split(4096)
        return torch.cat(
            [F.rms_norm(rows.float(), gain.shape, gain, self.config.rms_norm_eps) @ weight.T for rows in chunks]
        )

    def _pad_heads(self, tensor: Tensor) -> Tensor:
        """Pad each half of each head along the last axis."""
        half = self.config.head_dim // 2
        return F.pad(tensor.unflatten(-1, (-1, half)), (0, self.layout.head_dim // 2 - half)).flatten(-2)

    def _put_matrix(self, placed: Placed, matrix: Tensor, gain: Tensor | None = None) -> None:
        self.file.seek(placed.offset)
        for rows in matrix.split(LANES * max(1, WEIGHTS_AT_ONCE // (LANES * matrix.shape[1]))):
            self.file.write(tiles_of(rows, placed.kind, gain).numpy().data)

    def _put(self, offset: int, values: Tensor) -> None:
        self.file.seek(offset)
        self.file.write(values.float().numpy().tobytes())

    def _read(self, name: str) -> Tensor:
        tensor = self.checkpoint.read(name)
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise UsageError(f"The tensor {name} holds values that are not finite, so this model cannot run.")
        return tensor

    def _listed(self, name: str) -> list[float] | None:
        return self.checkpoint.read(name).flatten().tolist() if name in self.checkpoint.shapes else None
