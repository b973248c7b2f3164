"""TRL's trainers replace the model's `forward` with one that calls the backbone and scores the tokens itself.

This wraps the replacement, so that a plan reads only the prompt and the routers still get their losses.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.model import losses
from bypath.model.segments import Segments

SWITCH = "fused_lm_head"  # the argument that TRL adds
STARVED = "Every token is scored, so a plan may read only the first. Train on prompts and completions."


def is_fused(forward: Any) -> bool:
    return inspect.ismethod(forward) and SWITCH in inspect.signature(forward, follow_wrapped=False).parameters


def with_routing(fused: MethodType) -> MethodType:
    replacement = fused.__func__

    @wraps(replacement)
    def forward(model: Any, *args: Any, **inputs: Any) -> Any:
        if not inputs.get(SWITCH):
            return replacement(model, *args, **inputs)
        lengths = _prompt_lengths(inputs)
        inputs["track"] = lengths > 0  # TRL pads a packed row with one more document
        if model.config.has_plan() and inputs.get("plan_tokens") is None:
            inputs["plan_tokens"] = lengths
            if lengths.max() == 1:
                warnings.warn(STARVED, stacklevel=1)
        decoded: list[Any] = []
        keeping = model.model.register_forward_hook(lambda module, arguments, output: decoded.append(output))
        with keeping, _heads_side_by_side(model) if model.config.has_whole_experts() else nullcontext():
            out = replacement(model, *args, **inputs)
        if model.training and out.log_probs.requires_grad:
            _attach_router_losses(model.config, decoded[0], out, inputs.get("num_items_in_batch"))
        return out

    return MethodType(forward, fused.__self__)


@contextmanager
def _heads_side_by_side(model: Any) -> Iterator[None]:
    """TRL knows one head. So it gets all the experts' as one matrix, and states that are zero but for their own."""
    experts, head = model.config.num_experts, torch.nn.Module()
    head.weight, head.bias = (model.lm_head.weight + model.lm_head.differences).transpose(0, 1).flatten(1), None  # type: ignore[assignment]

    def spread(module: Any, arguments: Any, output: Any) -> None:
        hidden, segments = output.last_hidden_state, output.segments
        own = F.one_hot(segments.unflatten(output.plan.experts[segments.documents(), 0]), experts)
        output.last_hidden_state = (own[..., None] * hidden[:, :, None]).flatten(2)

    model.get_output_embeddings = lambda: head
    try:
        with model.model.register_forward_hook(spread):
            yield
    finally:
        del model.get_output_embeddings


def _prompt_lengths(inputs: dict[str, Any]) -> Tensor:
    """[documents] the tokens before the first one that is scored, or 0 if none is."""
    labels, shifted, mask = inputs.get("labels"), inputs.get("shift_labels"), inputs.get("attention_mask")
    grid: Any = labels if shifted is None else shifted
    segments = Segments.of_batch(grid[..., None], None if mask is None else mask != 0, inputs.get("position_ids"))
    targets = losses.next_targets(grid, segments) if shifted is None else segments.flatten(grid)
    scored = targets != losses.IGNORED
    return torch.zeros_like(segments.sizes()).scatter_reduce(
        0, segments.documents()[scored], segments.ranks()[scored] + 1, "amin", include_self=False
    )


def _attach_router_losses(config: Any, decoded: Any, out: Any, items: Tensor | int | None) -> None:
    segments, scored = decoded.segments, out.label_mask

    def weigh(grad: Tensor) -> Tensor:
        grid = F.pad(grad.abs() * scored, (0, segments.columns - grad.shape[1]))
        return segments.sum_by_document(segments.flatten(grid))

    for loss in losses.weighted(config, losses.document_losses(decoded.routes, decoded.plan, segments)).values():
        out.log_probs = _Rider.apply(out.log_probs, loss, weigh)
    out.loss = -out.log_probs.sum() / (scored.sum().clamp(min=1) if items is None else items)


class _Rider(torch.autograd.Function):
    """Passes log-probabilities on, and gives each document's router loss the weight that its tokens get.

    That weight holds whatever the trainer scales by: accumulation, world size and float16's loss scale.
    """

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, router_loss: Tensor, weigh: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.weigh = weigh
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        return grads[0], ctx.weigh(grads[0]), None
