"""Experts that are chosen once, from the prompt, for every layer and token of a sequence."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bypath.backends.cpu.ffn.base import ExpertFfn, FfnState
from bypath.backends.cpu.kernels import jobs
from bypath.spec import FfnSpec

if TYPE_CHECKING:
    from torch import Tensor

    from bypath.backends.cpu.layout import Layout
    from bypath.backends.cpu.pack import Packer
    from bypath.backends.cpu.store import PackedModel


class SequenceMoe(ExpertFfn):
    attribute, jobs = "experts", (jobs.group_experts,)

    def __init__(self, layout: "Layout", spec: FfnSpec) -> None:
        super().__init__(layout, spec)
        if not self.first:  # the planner serves all layers
            place_planner(layout)

    def pack(self, packer: "Packer", prefix: str, gain: "Tensor") -> None:
        super().pack(packer, prefix, gain)
        if not self.first:
            pack_planner(packer)


def place_planner(layout: "Layout") -> None:
    layout.tables["votes"] = layout.floats(layout.spec.vocab * layout.spec.planned_experts)
    layout.tables["balance_bias"] = layout.floats(layout.spec.planned_experts)


def pack_planner(packer: "Packer") -> None:
    packer.put_floats(packer.layout.tables["votes"], _votes(packer))
    packer.put_if_stored(packer.layout.tables["balance_bias"], "model.planner.balance_bias")


def _votes(packer: "Packer") -> "Tensor":
    """[vocab, experts]. The planner is linear in the normed embeddings, so its logits are a mean of these rows."""
    import torch

    if "model.planner.votes" in packer.checkpoint.shapes:
        return packer.read("model.planner.votes")
    gain, weight = (packer.read(f"model.planner.{name}").float() for name in ("norm.weight", "weight"))
    chunks, eps = packer.read("model.embed_tokens.weight").split(4096), packer.layout.spec.norm_eps
    return torch.cat([torch.rms_norm(rows.float(), gain.shape, gain, eps) @ weight.T for rows in chunks])


class Plan(FfnState):
    def __init__(self, model: "PackedModel", prompt: list[int], capacity: int, stickiness: float) -> None:
        spec, tables = model.spec, model.layout.tables
        read = prompt[: spec.plan_prefix] if spec.plan_reads == "first" else prompt[-spec.plan_prefix :]
        logits = model.floats(tables["votes"]).reshape(spec.vocab, -1)[read].mean(0)
        ranking = logits + model.floats(tables["balance_bias"])
        self.experts = np.argsort(-ranking, kind="stable")[: spec.experts_per_plan].astype(np.int64)  # best first
        weights = np.exp(logits[self.experts] - logits[self.experts].max())
        self.weights = (weights / weights.sum() * spec.expert_scale).astype(np.float32)

    def fields(self) -> dict[str, Any]:
        return {"experts": self.experts, "expert_weights": self.weights}

    def reusable(self, source: Self, tokens: int) -> int:
        is_same = np.array_equal(self.experts, source.experts) and np.array_equal(self.weights, source.weights)
        return tokens if is_same else 0


FFN, STATE = SequenceMoe, Plan
