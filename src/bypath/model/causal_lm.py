"""The causal language model: the backbone, the head and the loss."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from bypath.config import BypathConfig
from bypath.errors import UsageError
from bypath.model import losses
from bypath.model.budget import parameter_budget
from bypath.model.cache import BypathCache
from bypath.model.card import Origin, write_card
from bypath.model.decoder import BypathModel, DecoderOutput
from bypath.model.depth import Route
from bypath.model.ffn.token_moe import TokenExperts
from bypath.model.fused_head import is_fused, with_routing
from bypath.model.generation import RoutedGenerationMixin
from bypath.model.layers import soft_capped
from bypath.model.planning import AnyPlan, planned_own
from bypath.model.pretrained import BypathPreTrainedModel
from bypath.model.segments import Segments
from bypath.model.whole_experts import ExpertLinear, groups, linear


@dataclass
class CausalOutput(ModelOutput):
    loss: Tensor | None = None  # the cross-entropy, plus the weighted router losses in training
    logits: Tensor | None = None
    cache: BypathCache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    cross_entropy: Tensor | None = None
    scored_tokens: Tensor | None = None
    plan: AnyPlan | None = None
    routes: dict[int, Route] | None = None
    router_losses: dict[str, Tensor] | None = None
    weighted_router_losses: dict[str, Tensor] | None = None
    router_metrics: dict[str, Tensor] | None = None
    token_experts: dict[int, TokenExperts] | None = None


class BypathForCausalLM(BypathPreTrainedModel, RoutedGenerationMixin):
    model_tags = ["bypath"]  # PEFT writes it into an adapter's card, which tells the engine whose names that has
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: BypathConfig) -> None:
        super().__init__(config)
        self.model = BypathModel(config)
        self.lm_head = linear(config, config.hidden_size, config.vocab_size)
        self.origin = Origin()
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, with_routing(value) if name == "forward" and is_fused(value) else value)

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: BypathCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        plan: AnyPlan | None = None,
        plan_tokens: Tensor | int | None = None,
        lead_ids: Tensor | None = None,
        depth_rule: str | None = None,
        return_logits: bool = True,
        **kwargs: Any,
    ) -> CausalOutput:
        """Run as any causal LM does. docs/model.md describes the arguments that are Bypath's own."""
        # Trainer takes any named argument with "label" in it for a column that evaluation needs.
        shift_labels, num_items_in_batch = kwargs.pop("shift_labels", None), kwargs.pop("num_items_in_batch", None)
        given = labels if shift_labels is None else shift_labels
        if given is None and num_items_in_batch is not None and (self.config.depth_layers or self.config.has_plan()):
            raise UsageError(
                "label_smoothing_factor and compute_loss_func keep the labels from the model, so its routers would "
                "get no loss, and tokens that a plan read would be scored. Train a routed model without them."
            )
        if use_cache is None and given is not None:
            use_cache = False
        decoded = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            plan=plan,
            plan_tokens=plan_tokens,
            lead_ids=lead_ids,
            depth_rule=depth_rule,
            return_dict=True,
            **kwargs,
        )
        hidden, segments, plan = decoded.last_hidden_state, decoded.segments, decoded.plan
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        own = planned_own(plan, self.config, segments)
        logits = self._logits(decoded, kept, own) if return_logits else None

        loss = cross_entropy = scored = shares = None
        if given is not None:
            if given.shape != hidden.shape[:2]:
                raise UsageError(f"The labels must have the shape {list(hidden.shape[:2])}, not {list(given.shape)}.")
            given = given.to(hidden.device)
            targets = losses.next_targets(given, segments) if shift_labels is None else segments.flatten(given)
            whole = logits if isinstance(logits_to_keep, int) and not logits_to_keep else None
            # The chunked loss reads the head's weight, which misses an adapter's part and may be offloaded.
            is_plain = type(self.lm_head) in (nn.Linear, ExpertLinear) and not hasattr(self.lm_head, "_hf_hook")
            if whole is None and (not is_plain or self.config.final_logit_softcapping):
                whole = self._logits(decoded, slice(None), own)
            cross_entropy, scored, shares = self._score(decoded, whole, targets, num_items_in_batch, *own)
            loss = cross_entropy

        raw = losses.router_losses(decoded.routes, plan, segments, shares)
        weighted = losses.weighted(self.config, raw)
        if loss is not None and self.training:
            loss = loss + sum(weighted.values())
        return CausalOutput(
            loss=loss,
            logits=logits,
            cache=decoded.cache,
            hidden_states=decoded.hidden_states,
            cross_entropy=cross_entropy,
            scored_tokens=scored,
            plan=plan,
            routes=decoded.routes,
            router_losses=raw,
            weighted_router_losses=weighted,
            router_metrics=self._router_metrics(decoded.routes, segments),
            token_experts=decoded.token_experts,
        )

    def head(self, hidden: Tensor, *experts: Tensor) -> Tensor:
        """From the final norm's output to the logits."""
        return soft_capped(self.lm_head(hidden, *experts), self.config.final_logit_softcapping)

    def make_plan(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        plan_tokens: Tensor | int | None = None,
    ) -> AnyPlan | None:
        """The plan that `generate` would use for these prompts; None for a model with neither experts nor pools."""
        return self.model.plan_prompts(input_ids, attention_mask, inputs_embeds, plan_tokens)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            write_card(Path(save_directory), self.config, self.parameter_budget(), self.origin)

    def parameter_budget(self) -> dict[str, float]:
        """How many parameters there are, and how many a token uses."""
        return parameter_budget(self)

    def _logits(self, decoded: Any, kept: slice | Tensor, own: tuple[Tensor, ...]) -> Tensor:
        hidden = decoded.last_hidden_state[:, kept]
        grids = (each if len(each) == 1 else decoded.segments.unflatten(each)[:, kept] for each in own)
        return self.head(hidden, *grids).to(hidden.device)

    def _score(
        self,
        decoded: DecoderOutput,
        logits: Tensor | None,
        targets: Tensor,
        items: Tensor | int | None,
        experts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The cross-entropy, how many predictions it covers, and each document's share of `items`."""
        hidden, segments = decoded.last_hidden_state, decoded.segments
        assert hidden is not None and segments is not None
        counted = segments.sum_by_document(targets != losses.IGNORED)
        if decoded.plan is not None:
            targets = losses.hide_prefix(targets, decoded.plan, segments)
        scored = segments.sum_by_document(targets != losses.IGNORED)
        # A trainer counts the targets that a plan hides, so the rest of their document stands in for them.
        weights = ((scored if items is None else counted) / scored.clamp(min=1))[segments.documents()]
        if logits is None:
            flat, total = segments.flatten(hidden), torch.zeros((), device=hidden.device)
            # A prompt's tokens need no logits. Finding them would hold up any other device.
            if experts is None and flat.device.type == "cpu" and not torch.compiler.is_compiling() and scored.any():
                kept = targets != losses.IGNORED
                flat, targets, weights = flat[kept], targets[kept], weights[kept]
            for head, at in self._heads(experts):
                total = total + losses.ChunkedCrossEntropy.apply(flat[at], head, targets[at], weights[at])
        else:
            total = losses.summed_cross_entropy(logits, targets, weights, segments)
        if items is None:
            return total / scored.sum().clamp(min=1), scored.sum(), None
        return total / items, scored.sum(), counted / items

    def _heads(self, experts: Tensor | None) -> list[tuple[Tensor, Any]]:
        """Each matrix of the head that is in use, and the index of its tokens."""
        head: Any = self.lm_head
        if experts is None:
            return [(head.weight, slice(None))]
        return [(head.matrix(expert), tokens) for expert, tokens in groups(experts, head.weight.device)]

    @torch.no_grad()
    def _router_metrics(self, routes: dict[int, Route], segments: Segments) -> dict[str, Tensor]:
        metrics, routers, tokens = {}, self.model.depth_routers(), max(1, sum(segments.lengths))
        for layer, route in routes.items():
            passed = route.scores > routers[layer].threshold.to(route.scores.device)
            metrics[f"layer_{layer}/selected_fraction"] = route.selected.sum() / tokens
            metrics[f"layer_{layer}/threshold_disagreement"] = segments.flatten(passed != route.selected).sum() / tokens
        return metrics
