"""Which predictions are scored, the cross-entropy over them, and the routers' losses.

A prediction is never scored if it crosses documents, touches padding, or was made by a plan that read its target.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.config import BypathConfig
from bypath.model.depth import Route, selection_loss
from bypath.model.ffn.sequence_moe import Plan, balance_loss, z_loss
from bypath.model.planning import AnyPlan
from bypath.model.segments import Segments

IGNORED = -100
LEAST_PROBABILITY = 1e-37  # about where float32 ends. A token's loss stops at 85 nats, and its gradient stays exact
CHUNK_LOGITS = {"cpu": 2**20}  # a chunk should fit a CPU's cache, and fill any other device
LARGE_CHUNK_LOGITS = 2**27


def next_targets(labels: Tensor, segments: Segments) -> Tensor:
    """[tokens] the label of the next token in the same document."""
    is_last = segments.ranks() == (segments.sizes() - 1)[segments.documents()]
    return segments.flatten(labels).roll(-1).masked_fill(is_last, IGNORED)


def hide_prefix(targets: Tensor, plan: AnyPlan, segments: Segments) -> Tensor:
    return targets.masked_fill(segments.ranks() < plan.prefix[segments.documents()] - 1, IGNORED)


def document_losses(routes: dict[int, Route], plan: AnyPlan | None, segments: Segments) -> dict[str, Tensor]:
    """Each router loss, [documents]. The balance loss is the whole batch's, repeated."""
    losses = {}
    if routes:
        by_token = torch.stack([segments.flatten(selection_loss(*route)) for route in routes.values()]).mean(0)
        losses["depth"] = segments.sum_by_document(by_token) / segments.sizes().clamp(min=1)
    if isinstance(plan, Plan):
        losses["balance"], losses["z"] = balance_loss(plan).expand(len(plan.prefix)), z_loss(plan)
    return losses


def router_losses(
    routes: dict[int, Route], plan: AnyPlan | None, segments: Segments, shares: Tensor | None
) -> dict[str, Tensor]:
    """Each loss, unweighted.

    `shares` is each document's part of all the targets in an optimizer step. Summing by it makes a loss linear in the
    documents, so that accumulation and world size do not change it. The balance loss cannot be made linear.
    """
    losses = {}
    for name, values in document_losses(routes, plan, segments).items():
        counts = segments.sizes() if name == "depth" or plan is None else plan.prefix > 0
        losses[name] = (values * (counts / counts.sum().clamp(min=1) if shares is None else shares)).sum()
    return losses


def weighted(config: BypathConfig, losses: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: getattr(config, f"{name}_loss_weight") * value for name, value in losses.items()}


def summed_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor, segments: Segments) -> Tensor:
    """`targets` and `weights` are [tokens]."""
    grid = segments.unflatten(targets, IGNORED)
    losses = F.cross_entropy(logits.flatten(0, 1).float(), grid.flatten(), ignore_index=IGNORED, reduction="none")
    return (segments.flatten(losses.view_as(grid)) * weights).sum()


class ChunkedCrossEntropy(torch.autograd.Function):
    """The head and the summed cross-entropy in one, holding only a chunk of the logits at a time.

    Each chunk's gradient is taken while its logits are at hand, so none is kept or computed twice.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        tokens = max(64, CHUNK_LOGITS.get(hidden.device.type, LARGE_CHUNK_LOGITS) // len(head))
        total = hidden.new_zeros((), dtype=torch.float32)
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
        matrix, inputs = head.to(dtype), hidden.to(dtype)
        scored, targets = ((targets != IGNORED) * weights)[:, None], targets.clamp(min=0)[:, None]
        # Transposed, so that no product has to transpose the logits, which are by far the largest operand.
        is_frozen = not ctx.needs_input_grad[1]
        hidden_grads, head_grad = [], head.new_zeros((0, 0) if is_frozen else head.shape[::-1], dtype=torch.float32)
        for rows, wanted, weight in zip(*(part.split(tokens) for part in (inputs, targets, scored))):
            probabilities = F.linear(rows, matrix).softmax(-1, dtype=torch.float32)
            right = probabilities.gather(1, wanted)
            total -= (right.clamp(min=LEAST_PROBABILITY).log() * weight).sum()
            errors = probabilities.scatter_(1, wanted, right - 1).to(dtype)
            hidden_grads.append(F.linear(errors, matrix.T) * weight)
            if not is_frozen:
                head_grad += F.linear((rows * weight).to(dtype).T, errors.T)
        ctx.save_for_backward(torch.cat(hidden_grads).to(hidden.dtype), head_grad.T.to(head.dtype).contiguous())
        return total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * grads[0], head_grad * grads[0] if ctx.needs_input_grad[1] else None, None, None
