"""One optimizer step. Its result does not depend on how the batch is split over micro-batches and processes."""

import math
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from bypath.errors import UsageError
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.ffn.sequence_moe import expert_counts
from bypath.model.losses import IGNORED
from bypath.model.tracking import Seen, advance, count_choices
from bypath.train.batches import Batch
from bypath.train.hardware import Hardware, spread
from bypath.train.optimizer import build_optimizers
from bypath.train.products import USES_ONEDNN, OneDnnLinears
from bypath.train.settings import Settings
from bypath.train.sharding import whole
from bypath.train.whole_experts import trains_by_plan

CPU_MICRO_ACTIVATIONS = 2**21  # tokens x hidden x layers in a micro-batch
BYTES_PER_ACTIVATION = 160  # about what a backward pass keeps for each of those, with room to spare
BYTES_PER_PARAMETER = 16  # the weight, its gradient and the optimizer's state


class StepFigures(NamedTuple):
    """For metrics.jsonl. They stay tensors until they are logged, so that no step waits for them."""

    gradient_norm: Tensor  # before clipping
    router_losses: dict[str, Tensor]  # before their weights
    seen: Seen


class Stepper:
    last: StepFigures

    def __init__(self, model: BypathForCausalLM, settings: Settings, hardware: Hardware) -> None:
        self.model, self.settings, self.hardware = model, settings, hardware
        if trains_by_plan(settings):  # they follow the shared matrices' gradients
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(not name.endswith("differences"))
        self.caller: Any = spread(model.to(hardware.device).train(), hardware, settings.parallel)
        self.parameters = [each for each in model.parameters() if each.requires_grad]
        self.optimizers = build_optimizers(model, settings, hardware.dtype)
        # Checkpointing computes a block again outside the forward pass, and must find the same operations there.
        is_plain = hardware.device.type == "cpu" and hardware.dtype == torch.float32 and not settings.checkpointing
        self._uses_onednn = USES_ONEDNN and is_plain
        self.compiled = False
        self.branched = True  # until then, experts that come from clusters are all alike

    def step(self, batch: Batch, rate_factor: float) -> float:
        """Return the cross-entropy. If it or the gradient is not finite, change nothing and return NaN."""
        cross_entropy, seen = self.backward(batch)
        total = torch.nn.utils.get_total_norm([each.grad for each in self.parameters if each.grad is not None])
        norm = whole(total)
        self.last = StepFigures(norm, self._router_losses, seen)
        loss = cross_entropy.item() if norm.isfinite() else math.nan
        if math.isfinite(loss):
            if norm > self.settings.clip_norm:  # most steps are spared a pass over every gradient
                torch.nn.utils.clip_grads_with_norm_(self.parameters, self.settings.clip_norm, total)
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    waits = group.get("waits_for_branch") and not self.branched
                    group["lr"] = 0.0 if waits else group["peak_lr"] * rate_factor
                    group |= {"branched": self.branched, "expert": batch.expert}
                optimizer.step()
            advance(self.model.model, seen)
        self.model.zero_grad()
        return loss

    def backward(self, batch: Batch) -> tuple[Tensor, Seen]:
        """Leave the whole batch's gradients. Return its cross-entropy, and what the routers saw."""
        try:
            with torch.compiler.set_stance("default" if self.compiled else "force_eager"):
                return self._backward(batch)
        except torch.OutOfMemoryError as error:
            rows = len(self._micro_batches(batch)[0].inputs)
            fewer = f"--set micro_rows={rows // 2}" if rows > 1 else "a shorter row_length"
            raise UsageError(
                f"{self.hardware.device} ran out of memory at micro_rows={rows}. "
                f"Try {fewer}, --set checkpointing=true, or a smaller --size."
            ) from error

    def _backward(self, batch: Batch) -> tuple[Tensor, Seen]:
        hardware = self.hardware
        # The processes' gradients are averaged, so each divides by its share of the targets.
        targets = (batch.targets != IGNORED).sum().clamp(min=1).to(hardware.device) / hardware.world
        loss = torch.zeros((), device=hardware.device)
        counts = torch.zeros(self.model.config.num_experts, device=hardware.device)
        scores: dict[int, list[Tensor]] = {layer: [] for layer in self.model.config.depth_layers or ()}
        token_counts = dict.fromkeys(self.model.model.token_routers(), loss.clone())
        parts, router_losses = self._micro_batches(batch), dict[str, Tensor]()
        for part in parts:
            # A sharded model reduces after every micro-batch, or it would have to hold whole gradients.
            waits = part is not parts[-1] and isinstance(self.caller, DistributedDataParallel)
            with self.caller.no_sync() if waits else nullcontext():
                with hardware.autocast(), OneDnnLinears() if self._uses_onednn else nullcontext():
                    out = self.caller(
                        **part.model_inputs(self.model.config),
                        num_items_in_batch=targets,
                        # A frozen router cannot follow the adapter, which therefore trains as it will be served.
                        depth_rule="threshold" if self.settings.lora else None,
                        return_logits=False,
                        track=False,  # `step` does it, also for compiled and skipped steps
                    )
                out.loss.backward()
            loss += out.cross_entropy.detach() / hardware.world
            for name, value in out.router_losses.items():
                router_losses[name] = router_losses.get(name, 0) + value.detach() / hardware.world
            for layer, route in out.routes.items():
                scores[layer].append(route.scores.detach().flatten())
            if self.model.config.num_experts:
                counts += expert_counts(out.plan)
            for layer, choices in (out.token_experts or {}).items():
                chosen = count_choices(choices.experts, self.model.config.num_token_experts)
                token_counts[layer] = token_counts[layer] + chosen
        self._router_losses = {name: hardware.total(value) for name, value in router_losses.items()}
        joined = {layer: hardware.joined(torch.cat(found)) for layer, found in scores.items()}
        by_layer = {layer: hardware.total(found) for layer, found in token_counts.items()}
        return hardware.total(loss), Seen(joined, hardware.total(counts) if len(counts) else None, by_layer)

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        hardware, config = self.hardware, self.model.config
        rows, uneven = divmod(len(batch.inputs), hardware.world)
        if uneven:
            raise UsageError(f"batch_rows, {len(batch.inputs)}, must be a multiple of the {hardware.world} processes.")
        activations = batch.inputs.shape[1] * config.hidden_size * config.num_hidden_layers
        most = self.settings.micro_rows or self._micro_activations // activations
        # Equal parts, so that one compiled graph serves them all.
        size = max(size for size in range(1, max(most, 1) + 1) if rows % size == 0)
        starts = range(hardware.rank * rows, (hardware.rank + 1) * rows, size)
        return [batch.part(slice(start, start + size), hardware.device) for start in starts]

    @cached_property
    def _micro_activations(self) -> int:
        """A CPU is quickest with what fits its caches, and any other device with what fills its memory."""
        if self.hardware.device.type == "cpu":
            return CPU_MICRO_ACTIVATIONS
        shards = self.hardware.world if self.settings.parallel == "fsdp" else 1
        is_frozen = bool(self.settings.lora)
        sizes = (
            each.nbytes if is_frozen and not each.requires_grad else BYTES_PER_PARAMETER * each.numel()
            for each in self.model.parameters()
        )
        left = self.hardware.memory() - sum(sizes) // shards
        return left // BYTES_PER_ACTIVATION

    def release(self) -> None:
        """After a forward with no backward, a sharded model still holds its root's weights whole."""
        if isinstance(self.model, FSDPModule):
            self.model.reshard()
