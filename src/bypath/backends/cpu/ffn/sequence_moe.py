"""Experts that are chosen once, from the prompt, for every layer and token of a sequence."""

from typing import Any, Self

import numpy as np

from bypath.backends.cpu.ffn.base import ExpertFfn, FfnState, Tables
from bypath.backends.cpu.kernels import jobs
from bypath.backends.cpu.placement import Placer
from bypath.backends.cpu.writer import TABLE_ROWS, Writer
from bypath.spec import ModelSpec
from bypath.tensors import EMBEDDING, VOTES


class SequenceMoe(ExpertFfn):
    jobs = (jobs.group_experts, jobs.fetch_experts)


def place_planner(placer: Placer) -> None:
    placer.tables["votes"] = placer.floats(placer.spec.vocab * placer.spec.planned_experts)
    placer.tables["balance_bias"] = placer.floats(placer.spec.planned_experts)


def pack_planner(writer: Writer) -> None:
    writer.put_floats(writer.placer.tables["votes"], _votes(writer))
    writer.put_if_stored(writer.placer.tables["balance_bias"], "model.planner.balance_bias")


def _votes(writer: Writer) -> np.ndarray:
    """[vocab, experts]. The planner is linear in the normed embeddings, so its logits are a mean of these rows."""
    spec, votes = writer.placer.spec, []
    if spec.planner == "clusters":
        return writer.read(VOTES)
    gain, weight = (writer.read(f"model.planner.{name}") for name in ("norm.weight", "weight"))
    for start in range(0, spec.vocab, TABLE_ROWS):
        rows = writer.read(EMBEDDING, rows=slice(start, start + TABLE_ROWS))
        votes.append(rows * (1 / np.sqrt(np.square(rows).mean(1, keepdims=True) + spec.norm_eps)) * gain @ weight.T)
    return np.concatenate(votes)


class Plan(FfnState):
    def __init__(self, spec: ModelSpec, tables: Tables, prompt: list[int], capacity: int, stickiness: float) -> None:
        read = prompt[: spec.plan_prefix] if spec.plan_reads == "first" else prompt[-spec.plan_prefix :]
        logits = tables["votes"].reshape(spec.vocab, -1)[read].mean(0)
        ranking = logits + tables["balance_bias"]
        self.experts = np.argsort(-ranking, kind="stable")[: spec.experts_per_plan].astype(np.int64)  # best first
        weights = np.exp(logits[self.experts] - logits[self.experts].max())
        self.weights = (weights / weights.sum() * spec.expert_scale).astype(np.float32)

    def fields(self) -> dict[str, Any]:
        return {"experts": self.experts, "expert_weights": self.weights}

    def reusable(self, source: Self, tokens: int) -> int:
        is_same = np.array_equal(self.experts, source.experts) and np.array_equal(self.weights, source.weights)
        return tokens if is_same else 0


FFN, STATE = SequenceMoe, Plan
