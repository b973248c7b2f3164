"""Binds a packed model and its working memory to the native step, and runs steps."""

import os
import weakref
from collections.abc import Sequence as Items
from queue import SimpleQueue
from typing import Any, cast

import numpy as np

from bypath.backends.cpu.expert_cache import ExpertCache
from bypath.backends.cpu.kernels import forward, structs
from bypath.backends.cpu.kernels.compiled import native_function
from bypath.backends.cpu.native import Structs
from bypath.backends.cpu.packed import GgufModel, PackedModel
from bypath.backends.cpu.placement import Projection
from bypath.backends.cpu.sequence import cache_cost
from bypath.backends.cpu.workers import Workers
from bypath.backends.cpu.workspace import Workspace
from bypath.engine.backend import Chunk

EMBEDDINGS_AT_ONCE = 64
_runners: "weakref.WeakSet[Runner]" = weakref.WeakSet()


class Runner:
    def __init__(
        self,
        model: PackedModel,
        experts: ExpertCache,
        thresholds: np.ndarray,
        threads: int,
        step_tokens: int,
        step_predictions: int,
    ) -> None:
        self.model, self.experts, self.threads = model, experts, threads
        self._enter, self._structs = native_function(forward.enter), Structs(model.address)
        self.workspace = Workspace(model.layout, step_tokens, step_predictions, threads)
        layers = [layer.fields() | {"threshold": value} for layer, value in zip(model.layout.layers, thresholds)]
        for index, mixer in model.layout.mixers.items():
            layers[index] |= mixer.fields(self._structs, step_tokens)
        fields = _model_fields(model) | self.workspace.fields | {"layers": layers, "expert_cache": experts.struct}
        step = self._structs.build(structs.Step, fields)
        self._step, self._address = step[0], step.ctypes.data
        self._token_fields = {name: self.workspace.rows["tokens"][name] for name in structs.Token.fields}
        self._has_snapshots = bool(cache_cost(model.layout).snapshot_bytes)
        self._workers: Workers | None = None
        _runners.add(self)

    def run(self, chunks: Items[Chunk]) -> np.ndarray:
        self.experts.begin_step()
        self._step["has_adapters"] = any(chunk.state.adapter for chunk in chunks)
        logits = self._run_by_expert(chunks) if self.model.spec.whole_experts else self._run(chunks)
        self.experts.check()
        return logits

    def close(self) -> None:
        self.experts.close()
        if self._workers:
            self._workers.dismiss()

    def after_fork(self) -> None:
        """The child has none of the threads, and may have caught them halfway through a job."""
        self._workers = None
        self.experts.after_fork()
        self.workspace.board[:] = 0

    def _run(self, chunks: Items[Chunk]) -> np.ndarray:
        predictions = self._list_tokens(chunks)
        if not self._step["embeds"] or self.model.layout.layer_inputs:
            self._look_up(self._token_fields["id"][: self._step["count"]].tolist())
        self._call(resumes=False)
        while self._step["layer"] < len(self.model.spec.layers):
            if self._step["is_waiting"]:
                self.experts.wait()
            self._call(resumes=True)
        self._record_loads(chunks)
        for chunk in chunks if self._has_snapshots else ():
            chunk.state.end_step()
        return self.workspace.rows["logits"][:predictions, : self.model.spec.vocab]

    def _look_up(self, ids: list[int]) -> None:
        """The rows of those embeddings that stay on disk."""
        spec, rows = self.model.spec, self.workspace.rows
        for start in range(0, len(ids), EMBEDDINGS_AT_ONCE):
            some, tokens = (
                ids[start : start + EMBEDDINGS_AT_ONCE],
                slice(start, min(start + EMBEDDINGS_AT_ONCE, len(ids))),
            )
            if not self._step["embeds"]:
                rows["hidden"][tokens, : spec.hidden] = cast(GgufModel, self.model).embeddings(some)
            if spec.layer_input_size:
                rows["layer_inputs"][tokens, :, : spec.layer_input_size] = self.model.layer_embeddings(some)

    def _run_by_expert(self, chunks: Items[Chunk]) -> np.ndarray:
        """Whole experts share no matrix, so each runs its own chunks. Those in memory go first, before any eviction."""
        experts = [chunk.state.expert for chunk in chunks]
        if len(set(experts)) == 1:
            return self._run_expert(experts[0], chunks)
        owners = np.repeat(experts, [chunk.predictions for chunk in chunks])
        logits = np.empty((len(owners), self.model.spec.vocab), np.float32)
        for expert in sorted(set(experts), key=lambda each: not self.experts.addresses[each]):
            logits[owners == expert] = self._run_expert(
                expert, [each for each in chunks if each.state.expert == expert]
            )
        return logits

    def _run_expert(self, expert: int, chunks: Items[Chunk]) -> np.ndarray:
        self.experts.fetch_whole(expert)
        self._step["weights"] = self.experts.addresses[expert]
        return self._run(chunks)

    def _list_tokens(self, chunks: Items[Chunk]) -> int:
        """Return how many of them predict."""
        columns: dict[str, list[int]] = {"id": [], "position": [], "sequence": [], "predicts": [], "snapshot": []}
        for sequence, ids, predictions in chunks:
            if sequence.computed + len(ids) > sequence.capacity:
                raise RuntimeError("A sequence has outgrown its room.")
            columns["id"] += ids
            columns["position"] += range(sequence.computed, sequence.computed + len(ids))
            columns["sequence"] += [sequence.address] * len(ids)
            columns["predicts"] += [False] * (len(ids) - predictions) + [True] * predictions
            columns["snapshot"] += sequence.begin_step(len(ids), predictions) if self._has_snapshots else ()
            sequence.computed += len(ids)
        for name, values in columns.items():
            self._token_fields[name][: len(values)] = values
        self._step["count"] = len(columns["id"])
        return sum(chunk.predictions for chunk in chunks)

    def _record_loads(self, chunks: Items[Chunk]) -> None:
        """A read is put down to the first token that wanted the expert."""
        if len(loads := self.experts.take_loads()):
            owners, positions = (self._token_fields[name][loads["token"]] for name in ("sequence", "position"))
            records = np.stack([positions, loads["expert"]], 1).astype(np.int32)
            for state, _, _ in chunks:
                if (own := owners == state.address).any():
                    state.loads.append(records[own])
                    state.bytes_read += int(loads["bytes"][own].sum())

    def _call(self, resumes: bool) -> None:
        self._step["resumes"] = resumes
        if self._workers is None:
            enter, address, memory = self._enter, self._address, (self._structs, self.model, self.experts.memory)
            self._alarms = [SimpleQueue[int]() for _ in range(self.threads - 1)]
            # The default argument keeps the memory alive for a thread that outlives this runner.
            self._workers = Workers("bypath-worker", self._alarms, lambda thread, kept=memory: enter(address, thread))  # type: ignore[misc]
        for thread, alarm in enumerate(self._alarms, 1):
            if alarm.empty():
                alarm.put(thread)
        self._enter(self._address, 0)


def _model_fields(model: PackedModel) -> dict[str, Any]:
    spec, layout = model.spec, model.layout
    keeping = (at for at, layer in enumerate(spec.layers) if layer.kv_source is None or layer.ffn("token_moe"))
    return {
        "jobs": {job.__name__: job for job in layout.shared_jobs},
        "weights": model.address,
        "layer_count": len(spec.layers),
        **({"embeds": True, "embedding": layout.embedding} if layout.embedding else {}),
        "head": Projection([layout.head]),
        "final_gain": layout.final_gain,
        "last_keeping_layer": max(keeping),
        "logit_cap": spec.logit_cap or 0,
        **(layout.layer_inputs.fields() if layout.layer_inputs else {}),
        "width": layout.width,
        "true_width": spec.hidden,
        "raw_gate": spec.depth_gate == "raw",
        "router_count": len(spec.ffns("token_moe")),
        "eps": spec.norm_eps,
        "embedding_scale": spec.embedding_scale,
    }


def _after_fork() -> None:
    for runner in _runners:
        runner.after_fork()


os.register_at_fork(after_in_child=_after_fork)
