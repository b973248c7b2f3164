"""The `Backend` protocol over the native step."""

from collections.abc import Sequence as Items

import numpy as np

from bypath.backends.cpu.budget import divide_memory
from bypath.backends.cpu.expert_cache import ExpertCache
from bypath.backends.cpu.formats import AS_STORED, weight_format
from bypath.backends.cpu.kernels.compiled import compiling_meanwhile
from bypath.backends.cpu.runner import STEP_PREDICTIONS, Runner
from bypath.backends.cpu.sequence import Sequence, cache_cost
from bypath.backends.cpu.store import PackedModel, open_packed
from bypath.checkpoint.quantised import stored_weights
from bypath.checkpoint.snapshot import Snapshot
from bypath.engine.backend import Backend, Chunk, Routes, Usage, WeightBytes
from bypath.engine.config import EngineConfig
from bypath.errors import UsageError
from bypath.machine import free_memory, usable_cores
from bypath.spec import threshold_for_share

# A step reads every expert that any of its tokens needs. So longer steps share a read from memory between more tokens,
# and a prompt that fits one step reads each expert from disk once.
DENSE_STEP_TOKENS, MOE_STEP_TOKENS, DISK_STEP_TOKENS = 128, 512, 4096


class NativeBackend:
    is_batch_invariant = True

    def __init__(self, model: PackedModel, config: EngineConfig, weights: str) -> None:
        self.spec, layout = model.spec, model.layout
        context = config.context or self.spec.context
        self.weights = weights
        self.threads = min(config.threads or usable_cores(), usable_cores())  # more could only take turns
        blocks, bypasses = zip(*((layer.decode_bytes, layer.bypass.size) for layer in layout.layers))
        self.weight_bytes = WeightBytes(layout.size, layout.head.size, list(blocks), list(bypasses))
        self.cache_cost = cache_cost(layout)

        budget = divide_memory(layout, config, free_memory(), self.cache_cost.most(context))
        experts = ExpertCache(model, budget.expert_slots if model.path else layout.expert_count)
        if model.path and budget.reads_bypass_page_cache:
            model.bypass_page_cache()
        self.cache_bytes, self.step_predictions = budget.cache_bytes, STEP_PREDICTIONS
        self.step_tokens = MOE_STEP_TOKENS if self.spec.experts("token_moe") else DENSE_STEP_TOKENS
        if experts.slots < layout.expert_count:
            self.step_tokens = DISK_STEP_TOKENS
        # A default budget follows the machine, and tokens must not.
        self._plan_size = self.spec.plan_size(experts.slots if config.expert_bytes else None)
        self._thresholds = _thresholds(model, config.share)
        self.runner = Runner(model, experts, self._thresholds, context, self.threads, self.step_tokens)

    def allocate(self, prompt: list[int], longest: int, stickiness: float) -> Sequence:
        sequence = Sequence(self.runner.model, self.cache_cost, self._thresholds, prompt, longest, stickiness)
        sequence.struct["plan_size"] = self._plan_size
        return sequence

    def step(self, chunks: Items[Chunk]) -> np.ndarray:
        for chunk in chunks:
            chunk.state.finish_copies()
        return self.runner.run(chunks)

    def truncate(self, state: Sequence, tokens: int) -> None:
        state.truncate(tokens)

    def copy_prefix(self, source: Sequence, target: Sequence, tokens: int) -> int:
        return 0 if source.struct["overflowed"][0] else target.copy_prefix(source, tokens)

    def free(self, state: Sequence) -> None:
        """A sequence owns its memory, which goes with the last reference to it."""

    def stats(self, state: Sequence) -> Usage:
        plan = state.ffns.get("sequence_moe")
        return Usage(
            ran=state.ran.tolist(),
            experts=plan.experts.tolist() if plan else [],
            expert_loads=len(state.loads),
            expert_bytes_read=len(state.loads) * self.runner.model.layout.expert_bytes,
        )

    def routes(self, state: Sequence) -> Routes:
        plan, choices = state.ffns.get("sequence_moe"), state.ffns.get("token_moe")
        routed, tokens = self.spec.routed_layers, state.computed
        return Routes(
            depth_scores={layer: state.depth_scores[:tokens, layer].tolist() for layer in routed},
            thresholds={layer: float(self._thresholds[layer]) for layer in routed},
            expert_weights=plan.weights.tolist() if plan else [],
            neurons={},
            token_experts=dict(zip(choices.layers, choices.experts[:tokens].swapaxes(0, 1).copy())) if choices else {},
            loads=list(state.loads),
        )

    def close(self) -> None:
        self.runner.close()
        del self.runner


def open_backend(folder: Snapshot, config: EngineConfig) -> Backend:
    if config.device != "cpu":
        raise UsageError(f'The native backend runs on the CPU only. For {config.device}, use backend="torch".')
    stored = stored_weights(folder)
    weights = (stored or "int8") if config.weights is None else config.weights
    packing = AS_STORED if weights == stored else weight_format(weights).name
    model = open_packed(
        folder, packing, config.expert_bytes is None, lambda layout: compiling_meanwhile(layout.jobs, layout.formats)
    )
    return NativeBackend(model, config, weights)


def _thresholds(model: PackedModel, share: float | None) -> np.ndarray:
    """For each layer."""
    thresholds = np.concatenate([model.floats(layer.threshold) for layer in model.layout.layers])
    if share is not None:
        for layer in model.spec.routed_layers:
            quantiles = model.floats(model.layout.layers[layer].quantiles)
            thresholds[layer] = threshold_for_share(quantiles.astype(np.float64), share)
    return thresholds
