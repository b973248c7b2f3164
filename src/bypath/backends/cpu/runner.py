"""Binds a packed model and its working memory to the native step, and runs steps."""

import os
import weakref
from collections.abc import Sequence as Items
from queue import SimpleQueue
from typing import Any

import numpy as np

from bypath.backends.cpu.expert_cache import ExpertCache
from bypath.backends.cpu.kernels import forward, structs
from bypath.backends.cpu.kernels.compiled import native_function
from bypath.backends.cpu.kernels.threads import BOARD_SIZE
from bypath.backends.cpu.native import Structs, lazy_zeros
from bypath.backends.cpu.placement import operand_bytes
from bypath.backends.cpu.sizes import BLOCK, LANES, STREAMED_BLOCKS, STREAMING_TOKENS, round_up
from bypath.backends.cpu.store import PackedModel
from bypath.backends.cpu.workers import Workers
from bypath.engine.backend import Chunk

STEP_PREDICTIONS = 128

_runners: "weakref.WeakSet[Runner]" = weakref.WeakSet()


class Runner:
    def __init__(
        self,
        model: PackedModel,
        experts: ExpertCache,
        thresholds: np.ndarray,
        context: int,
        threads: int,
        step_tokens: int,
    ) -> None:
        self.model, self.experts, self.threads = model, experts, threads
        self._enter, self._structs = native_function(forward.enter), Structs(model.address)
        self._buffers = _buffers(model, step_tokens)
        layers = [layer.fields() | {"threshold": value} for layer, value in zip(model.layout.layers, thresholds)]
        for index, mixer in model.layout.mixers.items():
            layers[index] |= mixer.fields(self._structs, step_tokens)
        fields = _model_fields(model) | {"layers": layers} | self._buffers
        fields |= {"expert_addresses": experts.addresses, "expert_use": experts.use}
        fields |= {"threads": threads, **_scratch_fields(model, context, step_tokens, threads)}
        step = self._structs.build(structs.Step, fields)
        self._step, self._address = step[0], step.ctypes.data
        self._token_fields = {name: self._buffers["tokens"][name] for name in structs.Token.fields}
        self._first_experts = [layer.get("first_expert", 0) for layer in layers]
        self._workers: Workers | None = None
        self._is_midway = False  # a step has begun and not ended
        _runners.add(self)

    def run(self, chunks: Items[Chunk]) -> np.ndarray:
        if self._is_midway:
            self.experts.clear()
        self._is_midway = True
        logits = self._run_by_expert(chunks) if self.model.spec.whole_experts else self._run(chunks)
        self._is_midway = False
        return logits

    def close(self) -> None:
        self.experts.close()
        if self._workers:
            self._workers.dismiss()

    def after_fork(self) -> None:
        """The child has none of the threads, and may have caught them halfway through a job."""
        self._workers = None
        self.experts.close()
        self._buffers["board"][:] = 0

    def _run(self, chunks: Items[Chunk]) -> np.ndarray:
        predictions = self._list_tokens(chunks)
        self._call(resumes=False)
        while self._step["layer"] < len(self.model.spec.layers):
            self._fetch_experts(chunks)
            self._call(resumes=True)
        logits = self._buffers["logits"][:predictions, : self.model.spec.vocab]
        if self._step["overflowed"]:
            _spoil_overflowed(chunks, logits)
        return logits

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
        if self.experts.fetch_whole(expert):
            chunks[0].state.loads.append((chunks[0].state.computed, 0, expert))
        self._step["weights"] = self.experts.addresses[expert]
        return self._run(chunks)

    def _list_tokens(self, chunks: Items[Chunk]) -> int:
        """Return how many of them predict."""
        columns: dict[str, list[int]] = {"id": [], "position": [], "sequence": [], "predicts": []}
        for sequence, ids, predictions in chunks:
            if sequence.computed + len(ids) > sequence.capacity:
                raise RuntimeError("A sequence has outgrown its room.")
            columns["id"] += ids
            columns["position"] += range(sequence.computed, sequence.computed + len(ids))
            columns["sequence"] += [sequence.address] * len(ids)
            columns["predicts"] += [False] * (len(ids) - predictions) + [True] * predictions
            sequence.computed += len(ids)
        for name, values in columns.items():
            self._token_fields[name][: len(values)] = values
        self._step["count"] = len(columns["id"])
        return sum(chunk.predictions for chunk in chunks)

    def _fetch_experts(self, chunks: Items[Chunk]) -> None:
        """A read is put down to the first token that needs the expert."""
        groups = self._buffers["groups"][self._step["groups_done"] : self._step["group_count"]]
        experts, layer = groups["expert"].tolist(), int(self._step["layer"])
        for expert in self.experts.fetch([each for each in experts if each >= 0]):
            token = groups["first_token"][experts.index(expert)]
            address, position = self._token_fields["sequence"][token], int(self._token_fields["position"][token])
            sequence = next(chunk.state for chunk in chunks if chunk.state.address == address)
            sequence.loads.append((position, layer, expert - self._first_experts[layer]))

    def _call(self, resumes: bool) -> None:
        self._step["resumes"] = resumes
        if self._workers is None:
            enter, address, memory = self._enter, self._address, (self._structs, self.model)
            self._alarms = [SimpleQueue[int]() for _ in range(self.threads - 1)]
            # The default argument keeps the memory alive for a thread that outlives this runner.
            self._workers = Workers("bypath-worker", self._alarms, lambda thread, kept=memory: enter(address, thread))  # type: ignore[misc]
        for thread, alarm in enumerate(self._alarms, 1):
            if alarm.empty():
                alarm.put(thread)
        self._enter(self._address, 0)


def _spoil_overflowed(chunks: Items[Chunk], logits: np.ndarray) -> None:
    """The engine fails a request whose logits are not finite, and lets its neighbours go on."""
    for chunk, end in zip(chunks, np.cumsum([chunk.predictions for chunk in chunks])):
        if chunk.state.struct["overflowed"][0]:
            logits[end - chunk.predictions : end] = np.nan


def _model_fields(model: PackedModel) -> dict[str, Any]:
    spec, layout = model.spec, model.layout
    return {
        "jobs": {job.__name__: job for job in layout.shared_jobs},
        "weights": model.address,
        "layer_count": len(spec.layers),
        "embedding": layout.embedding,
        "head": {"matrix": layout.head},
        "final_gain": layout.final_gain,
        "width": layout.width,
        "true_width": spec.hidden,
        "raw_gate": spec.depth_gate == "raw",
        "router_count": len(spec.ffns("token_moe")),
        "eps": spec.norm_eps,
        "embedding_scale": spec.embedding_scale,
    }


def _buffers(model: PackedModel, tokens: int) -> dict[str, Any]:
    """The working memory of a step of up to `tokens`."""
    layout = model.layout
    experts, top_k = (max(layer.fields().get(name, 0) for layer in layout.layers) for name in ("experts", "top_k"))
    inner = max(sum(ffn.operand_bytes for ffn in layer.ffns.values()) for layer in layout.layers)
    projected = max((mixer.into.matrix.tiles * LANES for mixer in layout.mixers.values()), default=0)
    mixed = max((mixer.out.matrix.columns for mixer in layout.mixers.values()), default=0)
    operand_stride = operand_bytes(layout.format, max(layout.width, mixed))
    groups, members = 1 + experts, tokens * (1 + top_k)  # a dense FFN may stand beside the experts
    return {
        "tokens": lazy_zeros(tokens, structs.Token.dtype),
        **{name: lazy_zeros((tokens, layout.width)) for name in ("hidden", "before", "normed")},
        "router_logits": lazy_zeros((tokens, round_up(experts, LANES))),
        "projected": lazy_zeros((tokens, projected)),
        "operands": lazy_zeros((tokens, operand_stride), np.uint8),
        "operand_stride": operand_stride,
        "logits": lazy_zeros((STEP_PREDICTIONS, layout.head.tiles * LANES)),
        **{name: lazy_zeros(tokens + 1, np.int64) for name in ("active", "skipped")},
        "groups": lazy_zeros(groups, structs.Group.dtype),
        **{name: lazy_zeros(groups, np.int64) for name in ("selection", "group_of")},
        "group_tokens": lazy_zeros(members, np.int64),
        "group_weights": lazy_zeros(members),
        "inner": lazy_zeros((tokens, inner), np.uint8),
        "board": lazy_zeros(BOARD_SIZE, np.int64),
    }


def _scratch_fields(model: PackedModel, context: int, tokens: int, threads: int) -> dict[str, Any]:
    needs = [mixer.scratch_size(context) for mixer in model.layout.mixers.values()]
    products = 2 * BLOCK * max(tokens, STREAMING_TOKENS * STREAMED_BLOCKS)
    floats = max(products, model.spec.experts("token_moe"), *(floats for floats, _ in needs))
    rows = max([tokens, *(rows for _, rows in needs)])
    scratch = [{"floats": lazy_zeros(floats), "index": lazy_zeros(rows, np.int64)} for _ in range(threads)]
    return {"scratch": scratch, "counting": np.arange(rows, dtype=np.int64)}


def _after_fork() -> None:
    for runner in _runners:
        runner.after_fork()


os.register_at_fork(after_in_child=_after_fork)
