"""What `generate` needs from a routed model: our cache, and one plan fixed from the whole prompt.

The hooks are private in transformers; tests/contracts holds them to their word.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from bypath.errors import UsageError
from bypath.model.cache import BypathCache


class RoutedGenerationMixin(GenerationMixin):
    """transformers looks for "GenerationMixin" in the names of a model's bases, so the name must keep it."""

    def _expand_inputs_for_generation(
        self, expand_size: int = 1, is_encoder_decoder: bool = False, input_ids: Tensor | None = None, **inputs: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """The last hook that sees the whole prompt, before any chunk or draft token."""
        cache: Any = inputs.get("cache")
        plan = inputs.get("plan")
        # A crop may have taken the plan, as it does a draft model's. With the whole text at hand, start again.
        lost_plan = isinstance(cache, BypathCache) and cache.plan is None and plan is None and self.config.has_plan()
        if lost_plan and _is_whole(input_ids, inputs.get("position_ids")):
            cache.reset()
        if isinstance(cache, BypathCache) and cache.get_seq_length():
            cache.batch_repeat_interleave(expand_size)
        elif plan is None:
            embeds, mask = inputs.get("inputs_embeds"), inputs.get("attention_mask")
            plan = self.make_plan(input_ids if embeds is None else None, mask, embeds, inputs.pop("plan_tokens", None))
        if plan is not None:
            rows = len(plan.experts)
            inputs["plan"] = plan if rows == 1 else plan.take(torch.arange(rows).repeat_interleave(expand_size))
        inputs["depth_rule"] = "threshold"
        return super()._expand_inputs_for_generation(expand_size, is_encoder_decoder, input_ids, **inputs)

    def _get_candidate_generator(self, *, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:
        """A draft model gets the target's arguments, but must not get its plan."""
        if (cache := model_kwargs.get("cache")) is not None and cache.get_seq_length():
            raise UsageError(
                "Prompt lookup and assisted decoding cannot continue from a cache: transformers would feed its tokens "
                "again. Leave the cache out."
            )
        shared = {name: value for name, value in model_kwargs.items() if name not in ("plan", "depth_rule")}
        return super()._get_candidate_generator(model_kwargs=shared, **kwargs)

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise UsageError(
                f"cache_implementation={generation_config.cache_implementation!r} is not supported: "
                "each layer holds its own number of tokens, in a BypathCache."
            )
        cache = model_kwargs.get("cache")
        if cache is None:
            if generation_config.use_cache is not False:
                model_kwargs["cache"] = BypathCache(self.config)
            return
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)


def _is_whole(ids: Tensor | None, positions: Tensor | None) -> bool:
    """A caller with a cache may also give only the new tokens."""
    return (
        ids is not None and positions is not None and positions.shape[1] == ids.shape[1] and not positions[:, 0].any()
    )
