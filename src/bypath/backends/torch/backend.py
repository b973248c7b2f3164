"""The `Backend` protocol over the torch model's own blocks.

A step waits for the device once for its results, and once more in each layer that has a router.
"""

from collections.abc import Sequence as Items
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bypath.backends.torch.kv_cache import LayerCache, PagePool, StepCache
from bypath.backends.torch.sequence import Sequence
from bypath.checkpoint.reader import EMBEDDING, Checkpoint
from bypath.checkpoint.snapshot import Snapshot
from bypath.engine.backend import Backend, BackendOptions, Chunk, Routes, Usage, WeightBytes
from bypath.errors import UsageError, check_choice
from bypath.machine import free_memory
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.devices import find_device, to_device
from bypath.model.ffn.neuron_pool import NeuronPlan
from bypath.model.ffn.sequence_moe import Plan
from bypath.model.layers import rotation_at
from bypath.model.planning import layer_parts
from bypath.model.segments import FIRST, PROMPT, RESPONSE, Segments
from bypath.model.whole_experts import own_experts

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
STEP_TOKENS, STEP_PREDICTIONS = 2048, 256


class TorchBackend:
    step_tokens, step_predictions = STEP_TOKENS, STEP_PREDICTIONS
    is_batch_invariant = False

    def __init__(self, model: BypathForCausalLM, options: BackendOptions) -> None:
        self.model, self.spec, self.device = model, model.config.spec(), model.device
        spec, size = self.spec, model.dtype.itemsize
        self.weights = next(name for name, dtype in DTYPES.items() if dtype == model.dtype)
        self.threads = torch.get_num_threads()
        self.weight_bytes = WeightBytes(
            total=sum(parameter.nbytes for parameter in model.parameters()),
            head=size * spec.hidden * spec.vocab,
            blocks=[size * spec.block_weights(layer) for layer in range(len(spec.layers))],
            bypasses=[2 * size * spec.hidden * layer.bypass_rank for layer in spec.layers],
        )
        self.slot_bytes = 2 * spec.kv_heads * spec.head_dim * size
        self.cache_bytes = options.cache_bytes or _free_memory(self.device) // 2
        self._frequencies = model.model.frequencies.to(self.device)
        self._thresholds = {layer: float(router.threshold) for layer, router in model.model.depth_routers().items()}

        always = [index for index, layer in enumerate(spec.layers) if not layer.routed and not layer.dropped]
        empty = torch.zeros(2, 0, spec.kv_heads, spec.head_dim, dtype=model.dtype, device=self.device)
        self.pools = [
            PagePool(layers, empty) for layers in (always, *([each] for each in spec.routed_layers)) if layers
        ]

    @torch.no_grad()
    def allocate(self, prompt: list[int], longest: int, stickiness: float) -> Sequence:
        plan = self.model.make_plan(torch.tensor([prompt], device=self.device))
        if isinstance(plan, Plan):  # on the host, so that no step has to ask the device which experts to run
            plan = plan._replace(experts=plan.experts.cpu())
        return Sequence(self.spec, self.pools, plan, len(prompt), longest, stickiness)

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
        return found[0].view(logits.shape).numpy()

    def launch(self, chunks: Items[Chunk]) -> tuple[Tensor, dict[int, Tensor]]:
        """Queue a step's work. Return its logits and, for each layer with a router, a row for each token."""
        backbone, states = self.model.model, [chunk.state for chunk in chunks]
        ids, segments, predicting = self._inputs(chunks)
        parts = self._plan_parts(states)
        own = own_experts(self.model.config, parts[0][0], segments)
        hidden = backbone.own_embeddings(backbone.embed_tokens(ids), ids, *own) * self.spec.embedding_scale
        rotation = rotation_at(segments.positions, self._frequencies)
        steps = [StepCache(pool, [state.tables[pool] for state in states]) for pool in self.pools]
        caches = {layer: LayerCache(step, layer) for step in steps for layer in step.pool.stored}
        records = {}
        for layer, (block, part) in enumerate(zip(backbone.layers, parts)):
            hidden, scores, selected, chosen, weights = block(
                hidden, rotation, *part, segments=segments, rule="threshold", cache=caches.get(layer)
            )
            if scores is not None:
                records[layer] = torch.stack([scores, selected.float()], 1)
            elif layer in states[0].choices:
                records[layer] = torch.cat([chosen.float(), weights], 1)
        own = tuple(each if len(each) == 1 else each[predicting] for each in own)
        return self.model.lm_head(backbone.norm(hidden[to_device(predicting, self.device)]), *own), records

    def truncate(self, state: Sequence, tokens: int) -> None:
        state.truncate(tokens)

    def copy_prefix(self, source: Sequence, target: Sequence, tokens: int) -> int:
        return target.copy_prefix(source, tokens)

    def free(self, state: Sequence) -> None:
        for pool, table in state.tables.items():
            pool.resize(table, 0)

    def stats(self, state: Sequence) -> Usage:
        layers, is_pooled = range(len(self.spec.layers)), isinstance(state.plan, NeuronPlan)
        return Usage(
            ran=state.kv_lengths.tolist(),
            prompt_ran=[state.ran(layer, state.prompt_length) for layer in layers] if is_pooled else [],
            experts=state.plan.experts[0].tolist() if isinstance(state.plan, Plan) else [],
        )

    def routes(self, state: Sequence) -> Routes:
        plan, parts = state.plan, self._plan_parts([state])
        return Routes(
            depth_scores={layer: record[: state.computed, 0].tolist() for layer, record in state.depth.items()},
            thresholds=self._thresholds,
            expert_weights=(plan.weights[0] * self.spec.expert_scale).tolist() if isinstance(plan, Plan) else [],
            neurons={layer: parts[layer][0][0].tolist() for layer in self.spec.ffns("neuron_pool")},
            token_experts={layer: np.array(state.chosen(layer)[0].tolist()) for layer in state.choices},
            loads=[],
        )

    def close(self) -> None:
        del self.model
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
        return (
            tokens,
            Segments(1, len(ids), lengths, None, positions, torch.tensor(roles)),
            torch.tensor(predicting, dtype=torch.long),
        )

    def _plan_parts(self, states: list[Sequence]) -> list[tuple[Any, Any]]:
        """For each layer, what its FFN is told."""
        if states[0].choices:
            return [([each.sticky_plans.get(layer) for each in states], None) for layer in range(len(self.spec.layers))]
        plans = [state.plan for state in states if state.plan is not None]
        joined = type(plans[0])(*map(torch.cat, zip(*plans))) if plans else None
        return list(layer_parts(joined, self.model.config))


def open_backend(folder: Snapshot, options: BackendOptions) -> Backend:
    if options.expert_bytes is not None:
        raise UsageError("expert_bytes needs the native backend: the torch backend keeps every expert on its device.")
    if options.weights is not None:
        check_choice("On the torch backend, weights", options.weights, DTYPES)
    device, checkpoint = find_device(options.device), Checkpoint(folder)
    options.check_fits(checkpoint.config.spec())
    stored = checkpoint.read(EMBEDDING).dtype
    dtype = DTYPES[options.weights] if options.weights else stored if stored in DTYPES.values() else torch.float32
    try:
        model = checkpoint.model(dtype, device).eval().requires_grad_(False)
    except torch.OutOfMemoryError as error:
        raise UsageError(f'The model does not fit the memory of {device}. Try weights="bf16", or the CPU.') from error
    for router in model.model.depth_routers().values() if options.share is not None else ():
        router.aim_at(options.share)
    if options.threads:
        torch.set_num_threads(options.threads)
    return TorchBackend(model, options)


def _free_memory(device: torch.device) -> int:
    """A CPU and Apple's GPU use the machine's own."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
