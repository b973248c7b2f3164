"""The `Backend` protocol over the native step."""

from collections.abc import Sequence as Items

import numpy as np

from bypath.backends.cpu.adapters import AdapterPacker
from bypath.backends.cpu.budget import state_slack
from bypath.backends.cpu.expert_cache import ExpertCache
from bypath.backends.cpu.governor import Governor
from bypath.backends.cpu.kernels.compiled import kernels_key
from bypath.backends.cpu.packed import PackedModel
from bypath.backends.cpu.runner import Runner
from bypath.backends.cpu.sequence import Sequence, cache_cost, record_bytes
from bypath.backends.cpu.start import Start, checked, expected_layout, plan_start, start_model, weight_names
from bypath.backends.cpu.store import model_key
from bypath.cache import code_digest
from bypath.checkpoint.adapters.adapter import Adapter
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.source import open_tensors
from bypath.engine.adapters import BASE, AdapterCache, Expert
from bypath.engine.backend import Backend, Chunk, Routes, Usage, WeightBytes
from bypath.engine.config import EngineConfig
from bypath.errors import UsageError
from bypath.files import digest_of
from bypath.spec import threshold_for_share

MOST_STEP_TOKENS = 32768
STATE_CODE = tuple(f"backends/cpu/{each}.py" for each in ("sequence", "mixer/*", "ffn/*"))  # which lays a state out


class NativeBackend:
    is_batch_invariant = True

    def __init__(self, model: PackedModel, start: Start, config: EngineConfig, folder: Snapshot) -> None:
        self.spec, layout, self.budget = model.spec, model.layout, start.budget
        self.weights, self.threads, self.context = weight_names(folder, config)[0], start.threads, start.budget.context
        blocks, bypasses = zip(*((layer.decode_bytes, layer.bypass.size) for layer in layout.layers))
        self.weight_bytes = WeightBytes(layout.size, layout.head.size, list(blocks), list(bypasses))
        self.cache_cost, self.cache_bytes = cache_cost(layout), self.budget.cache_bytes
        is_kv_only = config.cache_bytes and not config.memory_bytes  # which then bounds keys and values, and no more
        self._overhead = (0, 0) if is_kv_only else (state_slack(layout), record_bytes(layout))
        self.step_tokens, self.step_predictions = self.budget.step_tokens, self.budget.step_predictions

        # A default budget follows the machine, and tokens must not.
        slots = config.expert_bytes and min(config.expert_bytes // max(layout.expert_bytes, 1), layout.expert_count)
        self._plan_size, self._thresholds = self.spec.plan_size(slots), _thresholds(model, config.share)
        choices = [
            self.weights,
            self._thresholds.tobytes().hex(),
            config.stickiness,
            self._plan_size * bool(config.stickiness),
        ]
        self._key_parts = folder, choices
        is_bounded = bool(model.files) and self.budget.least_expert_bytes < layout.all_expert_bytes
        self._longest_step = max(self.step_tokens, min(self.context, MOST_STEP_TOKENS) * is_bounded)
        experts = ExpertCache(model, self.budget.most_expert_bytes if model.files else layout.all_expert_bytes)
        self.runner = Runner(model, experts, self._thresholds, self.threads, self._longest_step, self.step_predictions)
        self._governor = Governor(self.budget, self.runner) if is_bounded else None
        self._fit_steps()
        self.adapter_slots = self.budget.adapter_slots
        if self.adapter_slots:
            packer = AdapterPacker(layout, open_tensors(folder) if folder.is_gguf else None)
            self.adapters, self._no_adapter = AdapterCache(packer.pack, self.adapter_slots), packer.empty()

    @property
    def state_key(self) -> str | None:
        folder, choices = self._key_parts
        return digest_of([model_key(folder), kernels_key(), code_digest(*STATE_CODE), choices])

    def allocate(self, prompt: list[int], longest: int, stickiness: float, expert: Expert = BASE) -> Sequence:
        if expert.adapter:  # now, so that a damaged one fails only its own request
            self.adapters.hold([expert.adapter])
        sequence = Sequence(self.runner.model, self.cache_cost, self._thresholds, prompt, longest, stickiness, expert)
        sequence.struct["plan_size"], sequence.overhead = self._plan_size, self._overhead
        if len(prompt) > self.budget.step_tokens:
            self._fit_steps()
        return sequence

    def step(self, chunks: Items[Chunk]) -> np.ndarray:
        for chunk in chunks:
            chunk.state.finish_copies()
        if self.adapter_slots:
            self._point_to_adapters([chunk.state for chunk in chunks])
        if self._governor:
            self._governor.before_step(chunks)
        logits = self.runner.run(chunks)
        self._fit_steps()
        return logits

    def truncate(self, state: Sequence, tokens: int) -> None:
        state.truncate(tokens)

    def copy_prefix(self, source: Sequence, target: Sequence, tokens: int, is_last_use: bool = False) -> int:
        takes_over = is_last_use and target.can_take_over(source)
        if self._governor and takes_over:
            self._governor.before_take_over(tokens)
        elif self._governor:
            self._governor.before_copies(source, target, tokens)
        copied = target.copy_prefix(source, tokens, takes_over)
        self._fit_steps()
        return copied

    def free(self, state: Sequence) -> None:
        """A sequence owns its memory, which goes with the last reference to it."""

    def stats(self, state: Sequence) -> Usage:
        plan = state.ffns.get("sequence_moe")
        return Usage(
            ran=state.ran.tolist(),
            experts=plan.experts.tolist() if plan else [],
            expert_loads=sum(map(len, state.loads)),
            expert_bytes_read=state.bytes_read,
        )

    def routes(self, state: Sequence) -> Routes:
        plan, choices = state.ffns.get("sequence_moe"), state.ffns.get("token_moe")
        places = [(bank.layer, each) for bank in self.runner.model.layout.banks for each in range(bank.experts)]
        routed, tokens = self.spec.routed_layers, state.computed
        return Routes(
            depth_scores={layer: state.depth_scores[:tokens, layer].tolist() for layer in routed},
            thresholds={layer: float(self._thresholds[layer]) for layer in routed},
            expert_weights=plan.weights.tolist() if plan else [],
            neurons={},
            token_experts=dict(zip(choices.layers, choices.experts[:tokens].swapaxes(0, 1).copy())) if choices else {},
            loads=[(at, *places[expert]) for loads in state.loads for at, expert in loads.tolist()],
        )

    def close(self) -> None:
        self.runner.close()
        del self.runner, self._governor, self._key_parts
        if self.adapter_slots:
            del self.adapters

    def _point_to_adapters(self, states: list[Sequence]) -> None:
        """At every step, since one that sat a step out may have been loaded again elsewhere."""
        self.adapters.hold({state.adapter for state in states if state.adapter})
        for state in states:
            state.struct["updates"] = (
                self.adapters.loaded[state.adapter] if state.adapter else self._no_adapter
            ).address

    def _fit_steps(self) -> None:
        if self._governor:
            self.step_tokens = min(self._longest_step, max(self.budget.step_tokens, self._governor.step_tokens()))


def check_before_download(folder: Snapshot, config: EngineConfig) -> None:
    checked(plan_start(folder, config, *expected_layout(folder, config)), config)


def open_backend(folder: Snapshot, config: EngineConfig, adapters: Items[Adapter]) -> Backend:
    if config.device != "cpu":
        raise UsageError(f'The native backend runs on the CPU only. For {config.device}, use backend="torch".')
    return NativeBackend(*start_model(folder, config, adapters), config, folder)


def _thresholds(model: PackedModel, share: float | None) -> np.ndarray:
    """For each layer."""
    thresholds = np.concatenate([model.floats(layer.threshold) for layer in model.layout.layers])
    if share is not None:
        for layer in model.spec.routed_layers:
            quantiles = model.floats(model.layout.layers[layer].quantiles)
            thresholds[layer] = threshold_for_share(quantiles.astype(np.float64), share)
    return thresholds
