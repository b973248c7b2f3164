"""What each neuron does on the calibration text, and how much the loss cares."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from bypath.convert.surgery import hooks
from bypath.convert.windows import prompt_length
from bypath.model.causal_lm import BypathForCausalLM


class Activity:
    """Of one FFN, on the tokens from `start` on: those that a plan would serve."""

    def __init__(self, width: int, hidden: int, start: int, device: torch.device) -> None:
        self.start, self.tokens = start, 0
        self.sums = torch.zeros(4, width, device=device)
        self.inputs = torch.zeros(hidden, device=device)
        self.sink = torch.zeros(width, device=device)  # the largest activation on a first token

    def means(self) -> Tensor:
        """[4, width] of z, z², g² and (z g)², for an activation z on which the loss has the gradient g."""
        return self.sums / max(self.tokens, 1)

    def add(self, x: Tensor, z: Tensor, positions: Tensor) -> None:
        later = positions >= self.start
        usual = z.detach()[later]
        self.tokens += len(usual)
        self.inputs += x.detach()[later].sum(0)
        self.sums[:2] += torch.stack([usual.sum(0), usual.square().sum(0)])
        self.sink = torch.cat([self.sink[None], z.detach()[positions == 0].abs()]).amax(0)
        z.register_hook(partial(self._add_gradient, usual, later))

    def _add_gradient(self, usual: Tensor, later: Tensor, gradient: Tensor) -> None:
        if len(usual):
            # Damped, or a few surprising tokens would decide everything. A hard clip starves the early layers.
            lengths = gradient[later].norm(dim=1, keepdim=True)
            damped = gradient[later] * (lengths.median() / lengths.clamp(min=1e-30)).clamp(max=1).sqrt()
            self.sums[2:] += torch.stack([damped.square().sum(0), (damped * usual).square().sum(0)])


def measure_activity(model: BypathForCausalLM, windows: Tensor) -> dict[int, Activity]:
    config = model.config
    layers = [layer for layer in range(config.num_hidden_layers) if not config.is_dropped(layer)]
    start = prompt_length(windows)
    found = {layer: Activity(config.intermediate_size, config.hidden_size, start, model.device) for layer in layers}
    with hooks() as handles, torch.enable_grad():
        for layer, activity in found.items():
            handles += watch_ffn(model.model.layers[layer], activity.add)
        for window in windows.to(model.device):
            embeds = model.model.embed_tokens(window[None, :-1]).requires_grad_()
            logits = model(inputs_embeds=embeds, use_cache=False, logits_to_keep=embeds.shape[1] - start).logits[0]
            F.cross_entropy(logits, window[start + 1 :], reduction="sum").backward()
    return found


def watch_ffn(block: Any, see: Callable[[Tensor, Tensor, Tensor], None]) -> list[RemovableHandle]:
    """Have `see` called with the FFN's inputs, its activations, and the positions of the tokens that ran."""
    held: dict[str, Tensor] = {}
    return [
        block.self_attn.register_forward_pre_hook(lambda _, given: held.update(positions=given[2].positions)),
        block.mlp.register_forward_pre_hook(lambda _, given: held.update(x=given[0])),
        block.mlp.down_proj.register_forward_pre_hook(lambda _, given: see(held.pop("x"), given[0], held["positions"])),
    ]
