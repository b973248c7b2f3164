"""Adds each token's own adapter to the products of the torch model, so that one step serves several."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from bypath.checkpoint.adapters.adapter import Adapter
from bypath.engine.adapters import AdapterCache
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.devices import to_device
from bypath.model.ffn.base import ExpertBank, grouped_linear
from bypath.model.layers import Router


class AdaptedModel:
    def __init__(self, model: BypathForCausalLM, adapters: Sequence[Adapter], slots: int) -> None:
        self._device, self._dtype, self._cache = model.device, model.dtype, AdapterCache(self._load, slots)
        self._documents: Sequence[Adapter | None] = ()
        self._tokens: dict[Adapter, tuple[Tensor, Tensor]] = {}  # their indices, on the host and on the device
        self._lengths: Sequence[int] = ()
        modules = {name.rpartition(".")[0] for shape in {each.layout for each in adapters} for name in shape.targets}
        for name, module in ((name, model.get_submodule(name)) for name in modules):
            if isinstance(module, ExpertBank):
                module.update = partial(self._update_bank, name)
            elif isinstance(module, Router):
                module.update = partial(self._updated, f"{name}.weight")
            else:
                module.register_forward_hook(partial(self._after_linear, f"{name}.weight"))
        # A routed block runs only some of the tokens, and its mixer is the first to see which.
        for block in (each for each in model.model.layers if adapters and not each.is_dropped):
            getattr(block, str(block.mixer_name)).register_forward_pre_hook(
                lambda _, given: self._split(given[1].segments.lengths)
            )

    def use(self, documents: Sequence[Adapter | None], lengths: Sequence[int]) -> None:
        """For the next forward pass."""
        self._cache.hold({each for each in documents if each})
        self._documents, self._lengths = documents, ()
        self._split(lengths)

    def _split(self, lengths: Sequence[int]) -> None:
        if lengths == self._lengths:
            return
        owned: dict[Adapter, list[int]] = {}
        for adapter, length, end in zip(self._documents, lengths, accumulate(lengths)):
            if adapter and length:
                owned.setdefault(adapter, []).extend(range(end - length, end))
        on_host = {adapter: torch.tensor(tokens) for adapter, tokens in owned.items()}
        self._lengths, self._tokens = lengths, {key: (at, to_device(at, self._device)) for key, at in on_host.items()}

    def _load(self, adapter: Adapter) -> dict[str, list[Tensor]]:
        return {
            name: [torch.tensor(half, dtype=self._dtype, device=self._device) for half in update]
            for name, update in adapter.updates()
        }

    def _after_linear(self, name: str, module: nn.Module, inputs: tuple[Any, ...], outputs: Tensor) -> Tensor:
        return self._updated(name, inputs[0], outputs)

    def _updated(self, name: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        for adapter, (_, tokens) in self._tokens.items() if len(inputs) else ():
            if found := self._cache.loaded[adapter].get(name):
                lora_a, lora_b = (half[0].to(outputs.dtype) for half in found)
                outputs.index_add_(0, tokens, inputs[tokens].to(outputs.dtype) @ lora_a.T @ lora_b.T)
        return outputs

    def _update_bank(
        self, bank: str, name: str, inputs: Tensor, outputs: Tensor, experts: Tensor, tokens: Tensor
    ) -> Tensor:
        for adapter, (own_tokens, _) in self._tokens.items() if len(inputs) else ():
            if found := self._cache.loaded[adapter].get(f"{bank}.{name}"):
                own = torch.isin(tokens, own_tokens).nonzero()[:, 0]
                rows, counts = to_device(own, self._device), experts[own].bincount(minlength=len(found[0])).tolist()
                outputs.index_add_(
                    0, rows, grouped_linear(grouped_linear(inputs[rows], found[0], counts), found[1], counts)
                )
        return outputs
