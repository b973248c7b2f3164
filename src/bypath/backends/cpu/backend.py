"""The `Backend` protocol over the native step."""

from collections.abc import Sequence as Items

import numpy as np

from bypath.backends.cpu.budget import divide_memory
from bypath.backends.cpu.expert_cache import ExpertCache
from bypath.backends.cpu.formats import AS_STORED, weight_format
from bypath.backends.cpu.kernels.compiled import compiling_meanwhile
from bypath.backends.cpu.runner import STEP_PREDICTIONS, Runner
from bypath.backends.cpu.sequence import Sequence, cache_number_bytes
from bypath.backends.cpu.store import PackedModel, open_packed
from bypath.checkpoint.roles import stored_weights
from bypath.checkpoint.snapshot import Snapshot
from bypath.engine.backend import Backend, BackendOptions, Chunk, Routes, Usage, WeightBytes
from bypath.errors import UsageError
from bypath.machine import free_memory, usable_cores
from bypath.spec import threshold_for_share

# A step reads every expert that any of its tokens needs. So longer steps share a read from memory between more tokens,
# and a prompt that fits one step reads each expert from disk once.
DENSE_STEP_TOKENS, MOE_STEP_TOKENS, DISK_STEP_TOKENS = 128, 512, 4096


class NativeBackend:
    is_batch_invariant = True

    def __init__(self, model: PackedModel, options: BackendOptions, weights: str) -> None:
        self.spec, layout = model.spec, model.layout
        options.check_fits(self.spec)
        context = options.context or self.spec.context
        self.weights = weights
        self.threads = min(options.threads or usable_cores(), usable_cores())  # more could only take turns
        blocks, bypasses = zip(*((layer.decode_bytes, layer.bypass.size) for layer in layout.layers))
        self.weight_bytes = WeightBytes(layout.size, layout.head.size, list(blocks), list(bypasses))
        self.slot_bytes = 2 * self.spec.kv_heads * layout.head_dim * cache_number_bytes(layout)

        budget = divide_memory(layout, options, free_memory(), context * len(layout.layers) * self.slot_bytes)
        experts = ExpertCache(model, budget.expert_slots if model.path else layout.expert_count)
        if model.path and budget.reads_bypass_page_cache:
            model.bypass_page_cache()
        self.cache_bytes, self.step_predictions = budget.cache_bytes, STEP_PREDICTIONS
        self.step_tokens = MOE_STEP_TOKENS if self.spec.experts("token_moe") else DENSE_STEP_TOKENS
        if experts.slots < layout.expert_count:
            self.step_tokens = DISK_STEP_TOKENS
        # A default budget follows the machine, and tokens must not.
        self._plan_size = self.spec.plan_size(experts.slots if options.expert_bytes else None)
        self._thresholds = _thresholds(model, options.share)
        self.runner = Runner(model, experts, self._thresholds, context, self.threads, self.step_tokens)

    def allocate(self, prompt: list[int], longest: int, stickiness: float) -> Sequence:
        sequence = Sequence(self.runner.model, self._thresholds, prompt, longest, stickiness)
        sequence.struct["plan_size"] = self._plan_size
        return sequence

    def step(self, chunks: Items[Chunk]) -> np.ndarray:
        for chunk in chunks:
            chunk.state.finish_copies()
            self._plan_neurons(chunk.state)
        return self.runner.run(chunks)

    def truncate(self, state: Sequence, tokens: int) -> None:
        state.truncate(tokens)

    def copy_prefix(self, source: Sequence, target: Sequence, tokens: int) -> int:
        return 0 if source.struct["overflowed"][0] else target.copy_prefix(source, tokens)

    def free(self, state: Sequence) -> None:
        """A sequence owns its memory, which goes with the last reference to it."""

    def stats(self, state: Sequence) -> Usage:
        ran, plan = state.kv_lengths.tolist(), state.ffns.get("sequence_moe")
        return Usage(
            ran=ran,
            prompt_ran=state.prompt_ran or (ran if state.boundary else []),
            experts=plan.experts.tolist() if plan else [],
            expert_loads=len(state.loads),
            expert_bytes_read=len(state.loads) * self.runner.model.layout.expert_bytes,
        )

    def routes(self, state: Sequence) -> Routes:
        self._plan_neurons(state)
        plan, pools, choices = (state.ffns.get(kind) for kind in ("sequence_moe", "neuron_pool", "token_moe"))
        routed, tokens = self.spec.routed_layers, state.computed
        return Routes(
            depth_scores={layer: state.depth_scores[:tokens, layer].tolist() for layer in routed},
            thresholds={layer: float(self._thresholds[layer]) for layer in routed},
            expert_weights=plan.weights.tolist() if plan else [],
            neurons=pools.neurons() if pools else {},
            token_experts=dict(zip(choices.layers, choices.experts[:tokens].swapaxes(0, 1).copy())) if choices else {},
            loads=list(state.loads),
        )

    def close(self) -> None:
        self.runner.close()
        del self.runner

    def _plan_neurons(self, sequence: Sequence) -> None:
        """A converted model chooses them between its prompt and its response."""
        if sequence.computed == sequence.boundary and not (plan := sequence.ffns["neuron_pool"]).is_chosen:
            sequence.prompt_ran = sequence.kv_lengths.tolist()
            plan.choose()
            self.runner.make_offsets(sequence)


def open_backend(folder: Snapshot, options: BackendOptions) -> Backend:
    if options.device != "cpu":
        raise UsageError(f'The native backend runs on the CPU only. For {options.device}, use backend="torch".')
    stored = stored_weights(folder)
    weights = (stored or "int8") if options.weights is None else options.weights
    packing = AS_STORED if weights == stored else weight_format(weights).name
    with compiling_meanwhile():
        model = open_packed(folder, packing, may_stay_in_memory=options.expert_bytes is None)
    return NativeBackend(model, options, weights)


def _thresholds(model: PackedModel, share: float | None) -> np.ndarray:
    """For each layer."""
    thresholds = np.concatenate([model.floats(layer.threshold) for layer in model.layout.layers])
    if share is not None:
        for layer in model.spec.routed_layers:
            quantiles = model.floats(model.layout.layers[layer].quantiles)
            thresholds[layer] = threshold_for_share(quantiles.astype(np.float64), share)
    return thresholds
