"""The backbone: embeddings, planner, blocks and final norm.

Routing decisions are return values. A forward changes no state but the cache that it is given.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from bypath.config import BypathConfig
from bypath.errors import UsageError, check_choice, check_integer
from bypath.model.block import Block, run_layer
from bypath.model.cache import BypathCache
from bypath.model.context import Context, LayerPlan
from bypath.model.depth import RULES, DepthRouter, Route
from bypath.model.ffn.sequence_moe import ClusterPlanner, Planner
from bypath.model.ffn.token_moe import TokenExperts, TokenRouter
from bypath.model.layer_inputs import LayerInputs
from bypath.model.layers import RMSNorm, rotation_at
from bypath.model.planning import AnyPlan, fill_in, join_parts, layer_plans, planned_own
from bypath.model.pretrained import BypathPreTrainedModel
from bypath.model.segments import Segments
from bypath.model.tracking import watch
from bypath.model.whole_experts import ExpertEmbeddings
from bypath.spec import AttentionSpec


@dataclass
class DecoderOutput(ModelOutput):
    last_hidden_state: Tensor | None = None
    cache: BypathCache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    plan: AnyPlan | None = None
    routes: dict[int, Route] | None = None
    segments: Segments | None = None
    token_experts: dict[int, TokenExperts] | None = None


class BypathModel(BypathPreTrainedModel):
    _original: Any = None

    def __init__(self, config: BypathConfig) -> None:
        super().__init__(config)
        frozen_row = config.pad_token_id if config.freeze_pad_embedding else None
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, frozen_row)
        self.expert_embeddings = ExpertEmbeddings(config) if config.has_whole_experts() else None
        planner = ClusterPlanner if config.has_clusters() else Planner
        self.planner = planner(config) if config.num_experts else None
        self.layer_inputs = LayerInputs(config) if config.layer_input_size else None
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        layers = config.spec().layers
        mixers, self.kv_sources = [layer.mixer for layer in layers], [layer.kv_source for layer in layers]
        self.ropes = [(each.rope, each.head_dim) if isinstance(each, AttentionSpec) else None for each in mixers]
        # Not buffers, which loading would leave empty and a cast would round.
        self.frequencies = {key: torch.from_numpy(key[0].frequencies(key[1])) for key in self.ropes if key}
        self.gradient_checkpointing = False
        self.post_init()

    def depth_routers(self) -> dict[int, DepthRouter]:
        return {layer: self.get_submodule(f"layers.{layer}.router") for layer in self.config.depth_layers or ()}

    def token_routers(self) -> dict[int, TokenRouter]:
        layers = filter(self.config.has_token_experts, range(len(self.layers)))
        banks: dict[int, Any] = {layer: self.layers[layer].moe for layer in layers}
        # PEFT wraps a bank whose experts it adapts.
        return {layer: getattr(bank, "get_base_layer", lambda own=bank: own)().router for layer, bank in banks.items()}

    def _replicate_for_data_parallel(self) -> Any:
        """DataParallel runs copies that last one forward, so what their routers see must reach the original."""
        replica = super()._replicate_for_data_parallel()
        vars(replica)["_original"] = self  # not as a submodule
        return replica

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: BypathCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        plan: AnyPlan | None = None,
        plan_tokens: Tensor | int | None = None,
        lead_ids: Tensor | None = None,
        depth_rule: str | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> DecoderOutput:
        if kwargs.get("output_attentions"):
            raise UsageError("output_attentions is not supported: each routed layer attends over other tokens.")
        rule = depth_rule or ("top_k" if self.training else "threshold")
        check_choice("depth_rule", rule, RULES)
        embeds = self._look_up(input_ids, inputs_embeds)
        valid = _new_columns(attention_mask, embeds, cache)
        segments = Segments.of_batch(embeds, valid, position_ids, None if cache is None else cache.token_counts())

        cacheable = not segments.is_packed and (rule == "threshold" or not self.config.depth_layers)
        cacheable = cacheable and not (self.training and self.gradient_checkpointing)
        if cache is not None and not cacheable:
            raise UsageError("A cache cannot serve packed rows, top-k routing or checkpointing. Call model.eval().")
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if cache is None and use_cache and cacheable:
            cache = BypathCache(self.config)

        hidden = segments.flatten(embeds)  # [tokens, hidden]
        if plan is None and lead_ids is not None:
            plan = self._plan_from_lead(lead_ids, segments, plan_tokens)
        read = segments.flatten(self.plan_input(input_ids, embeds))
        plan = self._resolve_plan(read, segments, cache, plan, plan_tokens)
        hidden = self.embed(hidden, read, *planned_own(plan, self.config, segments))
        record = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        states: list[Tensor] | None = [] if record else None
        inputs = self.inputs_by_layer(read, hidden)
        hidden, routes, plan, token_experts = self._run_blocks(
            hidden, segments, rule, plan, plan_tokens, cache, states, inputs
        )
        if cache is not None:
            cache.advance(embeds.new_ones(embeds.shape[:2], dtype=torch.bool) if valid is None else valid, plan)

        last = segments.unflatten(self.norm(hidden).to(embeds.device))
        if self.training and last.requires_grad:
            watch(self._original or self, last, routes, plan, token_experts, segments, kwargs.get("track", True))
        hidden_states = None if states is None else (*states, last)
        return DecoderOutput(last, cache, hidden_states, plan, routes, segments, token_experts or None)

    def embed(self, embeds: Tensor, ids: Tensor | None = None, experts: Tensor | None = None) -> Tensor:
        """From rows of `embed_tokens` to the first block's input. Only whole experts need the other arguments."""
        if self.expert_embeddings is not None:
            embeds = embeds + self.expert_embeddings(ids, experts).to(embeds.device)
        return embeds * self.config.embedding_scale

    def inputs_by_layer(self, ids: Tensor, hidden: Tensor) -> Sequence[Tensor]:
        """Empty unless the model has per-layer embeddings. `hidden` is the first block's input."""
        return () if self.layer_inputs is None else self.layer_inputs(self.layer_inputs.table(ids), hidden)

    def contexts(
        self,
        segments: Segments,
        plans: Sequence[LayerPlan],
        rule: str = "threshold",
        caches: Sequence[Any] = (),
        inputs: Sequence[Tensor] = (),
    ) -> list[Context]:
        """What `run_layer` needs, for each layer."""
        positions = segments.positions
        rotations = {key: rotation_at(positions, each, key[0].magnitude) for key, each in self.frequencies.items()}
        shared: dict[int | None, Any] = {at: [None, None] for at in self.kv_sources if at is not None and not caches}
        return [
            Context(
                *(segments, plan, rule, rope and rotations[rope]),
                cache=caches[layer if source is None else source] if caches else None,
                layer_input=inputs[layer] if inputs else None,
                lends=shared.get(layer),
                borrows=shared.get(source),
            )
            for layer, (plan, rope, source) in enumerate(zip(plans, self.ropes, self.kv_sources))
        ]

    def plan_prompts(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        embeds: Tensor | None,
        plan_tokens: Tensor | int | None,
    ) -> AnyPlan | None:
        """The plan for whole prompts. Only a converted model has to run its blocks for it."""
        if not self.config.has_plan():
            return None
        embeds = self._look_up(input_ids, embeds)
        segments = Segments.of_batch(embeds, _new_columns(attention_mask, embeds, None), None)
        read = segments.flatten(self.plan_input(input_ids, embeds))
        return self._new_plan(read, segments, segments.columns if plan_tokens is None else plan_tokens)

    def _run_blocks(
        self,
        hidden: Tensor,
        segments: Segments,
        rule: str,
        plan: AnyPlan | None,
        plan_tokens: Tensor | int | None,
        cache: BypathCache | None = None,
        states: list[Tensor] | None = None,
        inputs: Sequence[Tensor] = (),
    ) -> tuple[Tensor, dict[int, Route], AnyPlan | None, dict[int, TokenExperts]]:
        """With no `plan`, pools make one on the way from each document's first `plan_tokens` tokens."""
        if self.config.has_pools():
            limit = self.config.plan_prefix if plan_tokens is None else plan_tokens
            prefix = segments.sizes().clamp(max=limit) if plan is None else plan.prefix
            segments = segments.with_prompts(prefix, None if cache is None else cache.token_counts())
        routes, made, token_experts, device = {}, {}, {}, hidden.device
        caches = () if cache is None else cache.layers
        contexts = self.contexts(segments, layer_plans(plan, self.config), rule, caches, inputs)
        for layer, (block, context) in enumerate(zip(self.layers, contexts)):
            if states is not None:
                states.append(segments.unflatten(hidden.to(device)))
            result = run_layer(block, hidden, context)
            hidden, choices = result.hidden, result.choices
            # Under a device_map the blocks may lie on several devices.
            if result.scores is not None and result.selected is not None:
                grids = (segments.unflatten(each.to(device)) for each in (result.scores, result.selected))
                routes[layer] = Route(*grids)
            if choices.experts is not None and choices.weights is not None:
                grids = (segments.unflatten(each.to(device)) for each in (choices.experts, choices.weights))
                token_experts[layer] = TokenExperts(*grids)
            if choices.neurons is not None and choices.offsets is not None:
                made[layer] = (choices.neurons.to(device), choices.offsets.to(device))
        return hidden, routes, join_parts(made, prefix, self.config) if plan is None and made else plan, token_experts

    def plan_input(self, input_ids: Tensor | None, embeds: Tensor) -> Tensor:
        """A planner of clusters reads ids, as per-layer embeddings do. An embedding counts as its nearest token."""
        if not self.config.has_clusters() and self.layer_inputs is None:
            return embeds
        if input_ids is not None:
            return input_ids.to(embeds.device)
        table = self.embed_tokens(torch.arange(self.config.vocab_size, device=embeds.device))
        return torch.cdist(embeds.detach().float(), table.detach().float()[None]).argmin(-1)

    def _new_plan(self, embeds: Tensor, segments: Segments, plan_tokens: Tensor | int | None) -> Any:
        if self.planner is None:
            return self._run_blocks(self.embed(embeds), segments, "threshold", None, plan_tokens)[2]
        return self.planner(embeds, segments, plan_tokens)

    def _plan_from_lead(self, lead_ids: Tensor, segments: Segments, plan_tokens: Tensor | int | None) -> AnyPlan | None:
        """A plan that reads only what came before the input, so that every prediction can be scored."""
        if len(lead_ids) != len(segments.lengths):
            raise UsageError(f"lead_ids has {len(lead_ids)} rows, and the batch {len(segments.lengths)} documents.")
        plan = self.plan_prompts(lead_ids, None, None, plan_tokens)
        return None if plan is None else plan._replace(prefix=segments.sizes().clamp(max=1))

    def _look_up(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise UsageError("Pass either input_ids or inputs_embeds.")
        embeds = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if embeds.ndim != 3 or not embeds.numel():
            raise UsageError("The input must have the shape [rows, tokens], with at least one of each.")
        return embeds

    def _resolve_plan(
        self,
        embeds: Tensor,
        segments: Segments,
        cache: BypathCache | None,
        given: AnyPlan | None,
        plan_tokens: Tensor | int | None,
    ) -> AnyPlan | None:
        """The caller's plan, else the cache's, else a new one, unless the blocks are about to make it."""
        if not self.config.has_plan():
            return None
        documents = len(segments.lengths)
        if given is not None:
            if len(given.experts) not in (1, documents):
                raise UsageError(f"The plan is for {len(given.experts)} documents, and the batch has {documents}.")
            return given.take(torch.arange(documents) % len(given.experts))
        if isinstance(plan_tokens, int):
            check_integer("plan_tokens", plan_tokens)
        if cache is None or cache.valid is None:
            return None if self.planner is None else self.planner(embeds, segments, plan_tokens)
        if cache.plan is None:
            raise UsageError("The cache was cropped into the tokens that its plan read. Reset it, or pass plan=.")
        if cache.plan.prefix.all():
            return cache.plan
        # A row that has been all padding so far plans now.
        return fill_in(cache.plan, self._new_plan(embeds, segments, plan_tokens))


def _new_columns(mask: Tensor | None, embeds: Tensor, cache: BypathCache | None) -> Tensor | None:
    """Check a mask against the input and the cache, and return which new tokens are valid."""
    if not isinstance(cache, BypathCache | None):
        raise UsageError(f"The cache must be a BypathCache, not a {type(cache).__name__}.")
    rows, columns, _ = embeds.shape
    seen = 0 if cache is None else cache.get_seq_length()
    if cache is not None and seen and cache.batch_size != rows:
        raise UsageError(f"The cache holds {cache.batch_size} rows and the input has {rows}. Reset the cache.")
    if mask is None:
        return None
    if mask.shape != (rows, seen + columns):
        raise UsageError(f"attention_mask must have the shape {[rows, seen + columns]}, not {list(mask.shape)}.")
    valid = mask != 0
    if cache is not None and cache.valid is not None and not torch.equal(valid[:, :seen], cache.valid):
        raise UsageError("attention_mask differs from the mask that the cached tokens ran with.")
    return valid[:, seen:]
