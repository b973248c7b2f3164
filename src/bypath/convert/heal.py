"""Healing: distilling the dense model into the converted one's bypasses, routers and adapters.

The state that scored best on held-out windows is the one that stays, and the unhealed state is one of those scored.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bypath.convert.windows import Windows
from bypath.errors import log
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.layers import LowRank, Router
from bypath.model.tracking import TRACKING_RATE
from bypath.train.hardware import Hardware

ADAPTER_RANK = 16
RATE = 0.006  # a step, as a share of the size of what it changes
CHECKS_AT = (0.3, 0.6, 0.85)  # shares of the time; one more check comes at the end
WARM_UP_STEPS = 8
DECAY = 0.6  # the share of the time over which the rate falls to 0


class Adapter(nn.Module):
    """A low-rank change to a linear layer, kept beside it because the teacher shares the layer's weight."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        outputs, inputs = linear.weight.shape
        self.reads = nn.Parameter(torch.randn(ADAPTER_RANK, inputs, device=linear.weight.device) / math.sqrt(inputs))
        self.writes = nn.Parameter(linear.weight.new_zeros(outputs, ADAPTER_RANK))

    def adapt(self, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(inputs[0], self.reads), self.writes)


def heal(
    student: BypathForCausalLM, teacher: BypathForCausalLM, windows: Windows, minutes: float, hardware: Hardware
) -> dict[str, Any]:
    """Takes `minutes`, checks included. The adapters are merged at the end, which spoils `teacher`."""
    started, seconds = perf_counter(), 60 * minutes
    adapters = {each: Adapter(each) for each in student.model.layers.modules() if isinstance(each, nn.Linear)}
    groups = list(_parameter_groups(student, adapters))
    trained = [group["params"].requires_grad_() for group in groups]
    state = [*trained, *(each for router in student.model.depth_routers().values() for each in router.buffers())]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-12, fused=True)

    with ExitStack() as hooks:
        for linear, adapter in adapters.items():
            hooks.enter_context(linear.register_forward_hook(adapter.adapt))
        losses, best = [held_out_loss(student, windows.checks)], [each.detach().clone() for each in state]
        # Time is kept back for a check, and for a step, which costs about the same.
        reserve, steps = 2 * (perf_counter() - started), 0
        batches = _batches(windows.healing.to(student.device))
        for until in (*CHECKS_AT, 1):
            steps_before = steps
            while (spent := (perf_counter() - started + reserve) / seconds) < until:
                for group in optimizer.param_groups:
                    group["lr"] = RATE * group["size"] * min(1, (steps + 1) / WARM_UP_STEPS, (1 - spent) / DECAY)
                _distil(student, teacher, next(batches), hardware)
                if nn.utils.clip_grad_norm_(trained, 1.0).isfinite():
                    optimizer.step()
                optimizer.zero_grad()
                steps += 1
            if steps > steps_before:
                loss = held_out_loss(student, windows.checks)
                log.info(f"Healed for {steps:,} steps: held-out loss {losses[0]:.3f} -> {loss:.3f}.")
                if loss < min(losses):
                    best = [each.detach().clone() for each in state]
                losses.append(loss)
    if not steps:
        log.warning("The time allowed no step of healing. Raise --heal-minutes.")
    student.requires_grad_(False)
    with torch.no_grad():
        for tensor, value in zip(state, best):
            tensor.copy_(value)
        for linear, adapter in adapters.items():
            linear.weight += adapter.writes @ adapter.reads
    return {"steps": steps, "seconds": perf_counter() - started, "loss_before": losses[0], "loss": min(losses)}


def _parameter_groups(student: BypathForCausalLM, adapters: dict[nn.Linear, Adapter]) -> Iterator[dict[str, Any]]:
    """Layers differ in scale a hundredfold, so each tensor has a size that its rate follows."""

    def size(tensor: Tensor) -> float:
        return tensor.detach().square().mean().sqrt().item()

    for linear, adapter in adapters.items():
        yield {"params": adapter.reads, "size": size(adapter.reads)}
        yield {"params": adapter.writes, "size": size(linear.weight) / 2}
    for module in student.modules():
        if isinstance(module, LowRank | Router):
            yield from ({"params": each, "size": size(each)} for each in module.parameters())


def _batches(windows: Tensor) -> Iterator[Tensor]:
    while True:
        yield from windows[torch.randperm(len(windows))].split(1 if windows.device.type == "cpu" else 8)


def _distil(student: BypathForCausalLM, teacher: BypathForCausalLM, ids: Tensor, hardware: Hardware) -> None:
    """Backpropagate the divergence from the teacher, over all but each window's first token."""
    options = {"use_cache": False, "logits_to_keep": ids.shape[1] - 1}
    with hardware.autocast():
        with torch.no_grad():
            wanted = teacher(ids, **options).logits.float().softmax(-1)
        out = student(ids, **options)
    F.cross_entropy(out.logits.flatten(0, 1).float(), wanted.flatten(0, 1)).backward()
    for layer, router in student.model.depth_routers().items():
        router.track(out.routes[layer].scores.detach().flatten(), TRACKING_RATE)


@torch.no_grad()
def held_out_loss(model: BypathForCausalLM, windows: Tensor) -> float:
    rows = windows.to(model.device).split(1)
    return sum(model(ids, labels=ids).cross_entropy.item() for ids in rows) / len(rows)
