"""The `Backend` protocol over the torch model's own blocks.

A step waits for the device once for its results, and once more in each layer that has a router.
"""

from collections import defaultdict
from collections.abc import Sequence as Items
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bypath.backends.torch.adapters import AdaptedModel
from bypath.backends.torch.kv_cache import PAGE_SLOTS, LayerCache, PagePool, StepCache
from bypath.backends.torch.sequence import Sequence
from bypath.checkpoint.adapters.adapter import Adapter
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.snapshot import Snapshot
from bypath.engine.adapters import BASE, MOST_LOADED, Expert
from bypath.engine.backend import UNBOUNDED, Backend, CacheCost, Chunk, Routes, Usage, WeightBytes
from bypath.engine.config import EngineConfig
from bypath.engine.drafts import MOST_DRAFT_TOKENS
from bypath.errors import UsageError, check_choice
from bypath.machine import free_memory
from bypath.model.block import run_layer
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.context import LayerPlan
from bypath.model.devices import find_device, to_device
from bypath.model.ffn.neuron_pool import NeuronPlan
from bypath.model.ffn.sequence_moe import Plan
from bypath.model.mixer.base import RECENT_TOKENS
from bypath.model.planning import layer_plans
from bypath.model.segments import FIRST, PROMPT, RESPONSE, Segments
from bypath.model.whole_experts import own_experts
from bypath.spec import AttentionSpec, ModelSpec
from bypath.tensors import EMBEDDING

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
STEP_TOKENS, STEP_PREDICTIONS = 2048, 256


class TorchBackend:
    step_tokens, step_predictions = STEP_TOKENS, STEP_PREDICTIONS
    is_batch_invariant = False
    state_key: str | None = None

    def __init__(self, model: BypathForCausalLM, config: EngineConfig, adapters: Items[Adapter] = ()) -> None:
        self.model, self.spec, self.device = model, model.config.spec(), model.device
        spec, size = self.spec, model.dtype.itemsize
        self.weights = next(name for name, dtype in DTYPES.items() if dtype == model.dtype)
        self.threads, self.context = torch.get_num_threads(), config.context or spec.context
        self.weight_bytes = WeightBytes(
            total=sum(parameter.nbytes for parameter in model.parameters()),
            head=size * spec.hidden * spec.vocab,
            blocks=[size * spec.block_weights(layer) for layer in range(len(spec.layers))],
            bypasses=[2 * size * spec.hidden * layer.bypass_rank for layer in spec.layers],
        )
        self.cache_cost = _cache_cost(spec, size)
        self.cache_bytes = config.cache_bytes or _free_memory(self.device) // 2
        model.model.frequencies = {key: each.to(self.device) for key, each in model.model.frequencies.items()}
        self._thresholds = {layer: float(router.threshold) for layer, router in model.model.depth_routers().items()}

        self.adapter_slots = min(len(adapters), MOST_LOADED)
        self._adapted = AdaptedModel(model, adapters, self.adapter_slots)

        alike = defaultdict(list)  # a routed layer has lengths of its own
        for index, layer in enumerate(spec.layers):
            if isinstance(layer.mixer, AttentionSpec) and not layer.dropped and layer.kv_source is None:
                mixer = layer.mixer
                alike[mixer.kv_heads, mixer.head_dim, mixer.window, index if layer.routed else None].append(index)
        self.pools = [
            PagePool(layers, torch.zeros(2, 0, heads, head_dim, dtype=model.dtype, device=self.device), window)
            for (heads, head_dim, window, _), layers in alike.items()
        ]

    @torch.no_grad()
    def allocate(self, prompt: list[int], longest: int, stickiness: float, expert: Expert = BASE) -> Sequence:
        self._adapted.use([expert.adapter], [len(prompt)])  # a converted model's plan runs the blocks
        plan = self.model.make_plan(torch.tensor([prompt], device=self.device))
        if isinstance(plan, Plan):  # on the host, so that no step has to ask the device which experts to run
            plan = plan._replace(
                experts=plan.experts.cpu() if expert.number is None else torch.tensor([[expert.number]])
            )
        sequence = Sequence(self.spec, self.cache_cost, self.pools, plan, len(prompt), longest, stickiness)
        sequence.adapter = expert.adapter
        return sequence

    @torch.no_grad()
    def step(self, chunks: Items[Chunk]) -> np.ndarray:
        logits, records = self.launch(chunks)
        fetched = torch.cat([each.flatten().float() for each in (logits, *records.values())]).cpu()
        found = fetched.split([each.numel() for each in (logits, *records.values())])
        lengths = [len(chunk.ids) for chunk in chunks]
        for layer, record in zip(records, found[1:]):
            for chunk, rows in zip(chunks, record.view(sum(lengths), -1).split(lengths)):
                state = chunk.state
                (state.depth if layer in state.depth else state.choices)[layer][state.computed :][: len(rows)] = rows
        for chunk in chunks:
            chunk.state.computed += len(chunk.ids)
            chunk.state.slide()
        return found[0].view(logits.shape).numpy()

    def launch(self, chunks: Items[Chunk]) -> tuple[Tensor, dict[int, Tensor]]:
        """Queue a step's work. Return its logits and, for each layer with a router, a row for each token."""
        backbone, states = self.model.model, [chunk.state for chunk in chunks]
        ids, segments, predicting = self._inputs(chunks)
        self._adapted.use([state.adapter for state in states], segments.lengths)
        plans = self._layer_plans(states)
        own = own_experts(self.model.config, plans[0].experts, segments)
        steps = [StepCache(pool, [state.tables[pool] for state in states]) for pool in self.pools]
        caches: dict[int, Any] = {layer: LayerCache(step, layer) for step in steps for layer in step.pool.stored}
        for layer in states[0].histories:
            caches[layer] = SimpleNamespace(histories=[state.histories[layer] for state in states])
        hidden, records = backbone.embed(backbone.embed_tokens(ids), ids, *own), {}
        inputs = backbone.inputs_by_layer(ids, hidden)
        contexts = backbone.contexts(segments, plans, caches=[*map(caches.get, range(len(plans)))], inputs=inputs)
        for layer, (block, context) in enumerate(zip(backbone.layers, contexts)):
            hidden, scores, selected, choices = run_layer(block, hidden, context)
            if scores is not None and selected is not None:
                records[layer] = torch.stack([scores, selected.float()], 1)
            elif choices.experts is not None and choices.weights is not None:
                records[layer] = torch.cat([choices.experts.float(), choices.weights], 1)
        for document, state in enumerate(states):
            state.histories = {layer: caches[layer].histories[document] for layer in state.histories}
        own = tuple(each if len(each) == 1 else each[predicting] for each in own)
        return self.model.head(backbone.norm(hidden[to_device(predicting, self.device)]), *own), records

    def truncate(self, state: Sequence, tokens: int) -> None:
        state.truncate(tokens)

    def copy_prefix(self, source: Sequence, target: Sequence, tokens: int, is_last_use: bool = False) -> int:
        return target.copy_prefix(source, tokens)

    def free(self, state: Sequence) -> None:
        for pool, table in state.tables.items():
            pool.resize(table, 0)

    def stats(self, state: Sequence) -> Usage:
        layers, is_pooled = range(len(self.spec.layers)), isinstance(state.plan, NeuronPlan)
        return Usage(
            ran=[state.ran(layer, state.computed) for layer in layers],
            prompt_ran=[state.ran(layer, state.prompt_length) for layer in layers] if is_pooled else [],
            experts=state.plan.experts[0].tolist() if isinstance(state.plan, Plan) else [],
        )

    def routes(self, state: Sequence) -> Routes:
        plan, parts = state.plan, self._layer_plans([state])
        return Routes(
            depth_scores={layer: record[: state.computed, 0].tolist() for layer, record in state.depth.items()},
            thresholds=self._thresholds,
            expert_weights=(plan.weights[0] * self.spec.expert_scale).tolist() if isinstance(plan, Plan) else [],
            neurons={
                layer: part.neurons[0].tolist()
                for layer, part in enumerate(parts)
                if part.neurons is not None and self.spec.layers[layer].ffn("neuron_pool")
            },
            token_experts={layer: np.array(state.chosen(layer)[0].tolist()) for layer in state.choices},
            loads=[],
        )

    def close(self) -> None:
        del self.model, self._adapted
        for pool in self.pools:
            pool.stored.clear()

    def _inputs(self, chunks: Items[Chunk]) -> tuple[Tensor, Segments, Tensor]:
        """The ids as one flat run with a document for each chunk, and the indices of those that predict."""
        lengths, ids = [len(chunk.ids) for chunk in chunks], [token for chunk in chunks for token in chunk.ids]
        places = [(chunk.state, chunk.state.computed + at) for chunk in chunks for at in range(len(chunk.ids))]
        predicting = [
            at for chunk, end in zip(chunks, accumulate(lengths)) for at in range(end - chunk.predictions, end)
        ]
        sent = to_device(torch.tensor(ids + [position for _, position in places]), self.device)
        tokens, positions = sent.split(len(ids))
        roles = [RESPONSE if at >= state.prompt_length else PROMPT if at else FIRST for state, at in places]
        segments = Segments(1, len(ids), lengths, None, positions, torch.tensor(roles))
        return tokens, segments, torch.tensor(predicting, dtype=torch.long)

    def _layer_plans(self, states: list[Sequence]) -> list[LayerPlan]:
        if states[0].choices:
            layers = range(len(self.spec.layers))
            return [LayerPlan(sticky=[each.sticky_plans.get(layer) for each in states]) for layer in layers]
        plans = [state.plan for state in states if state.plan is not None]
        joined = type(plans[0])(*map(torch.cat, zip(*plans))) if plans else None
        return layer_plans(joined, self.model.config)


def open_backend(folder: Snapshot, config: EngineConfig, adapters: Items[Adapter]) -> Backend:
    if config.expert_bytes is not None:
        raise UsageError("expert_bytes needs the native backend: the torch backend keeps every expert on its device.")
    if config.weights is not None:
        check_choice("On the torch backend, weights", config.weights, DTYPES)
    device, checkpoint = find_device(config.device), Checkpoint(folder, merges=False)
    stored = checkpoint.read(EMBEDDING).dtype
    dtype = DTYPES[config.weights] if config.weights else stored if stored in DTYPES.values() else torch.float32
    try:
        model = checkpoint.model(dtype, device).eval().requires_grad_(False)
    except torch.OutOfMemoryError as error:
        raise UsageError(f'The model does not fit the memory of {device}. Try weights="bf16", or the CPU.') from error
    for router in model.model.depth_routers().values() if config.share is not None else ():
        router.aim_at(config.share)
    if config.threads:
        torch.set_num_threads(config.threads)
    return TorchBackend(model, config, adapters)


def _cache_cost(spec: ModelSpec, number_bytes: int) -> CacheCost:
    each_token, most_tokens = np.zeros(len(spec.layers), np.int64), np.full(len(spec.layers), UNBOUNDED)
    state_bytes = input_bytes = 0
    for index, layer in enumerate(spec.layers):
        if not isinstance(mixer := layer.mixer, AttentionSpec):
            state_bytes, input_bytes = state_bytes + 4 * mixer.state_size, input_bytes + number_bytes * mixer.inputs
        elif mixer.kv_source is None:
            each_token[index] = 2 * mixer.kv_heads * mixer.head_dim * number_bytes
            if mixer.window and not layer.routed:
                most_tokens[index] = mixer.window + MOST_DRAFT_TOKENS + 2 * PAGE_SLOTS
    return CacheCost(each_token, most_tokens, 3 * state_bytes + 2 * RECENT_TOKENS * input_bytes, state_bytes)


def _free_memory(device: torch.device) -> int:
    """A CPU and Apple's GPU use the machine's own."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
