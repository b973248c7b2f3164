"""Training one LoRA adapter on a frozen base, and saving it as PEFT would have on the stock model."""

import math
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bypath.checkpoint.adapters.adapter import Adapter
from bypath.checkpoint.adapters.base import Base
from bypath.checkpoint.adapters.folder import RECORD, WEIGHTS
from bypath.checkpoint.adapters.targets import BANK_PARAMETERS, PEFT_PREFIX, Place, is_adaptable, places
from bypath.errors import UsageError
from bypath.files import read_json, write_json
from bypath.model.causal_lm import BypathForCausalLM
from bypath.model.ffn.base import ExpertBank, grouped_linear
from bypath.tensors import PROJECTIONS, Tensors, model_tensors

SCALE = 2  # lora_alpha over the rank


class BankLora(nn.Module):
    """PEFT would add its update into a copy of every expert at each pass, and take the gradient of all of that."""

    def __init__(self, bank: ExpertBank, rank: int, scales: dict[str, float]) -> None:
        super().__init__()
        self.lora_A, self.lora_B, self.scales = nn.ParameterDict(), nn.ParameterDict(), scales
        for name in PROJECTIONS:
            experts, outputs, inputs = getattr(bank, name).shape
            self.lora_A[name] = torch.empty(experts, rank, inputs).uniform_(-1, 1) / math.sqrt(inputs)  # as in PEFT
            self.lora_B[name] = torch.zeros(experts, outputs, rank)

    def update(self, name: str, inputs: Tensor, outputs: Tensor, experts: Tensor, tokens: Tensor) -> Tensor:
        a, b = self.lora_A[name].to(outputs.dtype), self.lora_B[name].to(outputs.dtype)
        counts = experts.bincount(minlength=len(a)).tolist()
        return outputs + grouped_linear(grouped_linear(inputs, a, counts) * self.scales[name], b, counts)


class Lora:
    """It updates every matrix within the layers. The routers stay as they are."""

    def __init__(self, base: Base, source: str, rank: int, start: Adapter | None = None) -> None:
        """`source` names the base. Training goes on from the adapter `start`."""
        self.base, self.source, self.rank, self.start = base, source, rank, start
        tensors = model_tensors(base.config.spec())
        self.tensors: Tensors = {name: each for name, each in tensors.items() if each.role and is_adaptable(name, each)}

    def add_to(self, model: BypathForCausalLM) -> None:
        linear = [name.removesuffix(".weight") for name, tensor in self.tensors.items() if not tensor.is_bank]
        inject_adapter_in_model(LoraConfig(r=self.rank, lora_alpha=SCALE * self.rank, target_modules=linear), model)
        for name, module in [*model.named_modules()]:
            if isinstance(module, LoraLayer):
                module.scale_layer(self._gain(f"{name}.weight"))
                module.cast_input_dtype_enabled = False  # autocast would only cast it back
                module.lora_A.float()
                module.lora_B.float()
            elif isinstance(module, ExpertBank):
                scales = {each: SCALE * self._gain(f"{name}.{each}") for each in PROJECTIONS}
                module.lora = BankLora(module, self.rank, scales)
                module.update = module.lora.update
        if self.start:
            self._start_from(self.start, model.state_dict())

    def write(self, weights: dict[str, Tensor], folder: Path) -> None:
        """`weights` are the trained ones."""
        parts = defaultdict[str, list[tuple[Place, Tensor, Tensor]]](list)
        for name, tensor in self.tensors.items():
            (place,) = places(self.base.stock, name, tensor)
            parts[self._wrapped(place.name)].append((place, *self._factors(weights, name)))
        tensors, ranks = dict[str, Tensor](), dict[str, int]()
        modules, parameters = set[str](), set[str]()
        for name, own in parts.items():
            module, _, parameter = name.rpartition(".")
            target = f"{module.rpartition('.')[2]}.{parameter}" if own[0][0].experts else module.rpartition(".")[2]
            (parameters if own[0][0].experts else modules).add(target)
            later = BANK_PARAMETERS[BANK_PARAMETERS.index(parameter) + 1 :] if own[0][0].experts else ()
            start = PEFT_PREFIX + module + ".base_layer" * sum(f"{module}.{each}" in parts for each in later)
            tensors[f"{start}.lora_A.weight"], tensors[f"{start}.lora_B.weight"] = _fused(own)
            ranks |= {target: self.rank * len(own)} if len(own) > 1 else {}
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
        write_json(folder / RECORD, self.base.record())
        LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=self.source,
            revision=self.base.revision,
            inference_mode=True,
            r=self.rank,
            lora_alpha=SCALE * self.rank,
            rank_pattern=ranks,
            alpha_pattern={target: SCALE * rank for target, rank in ranks.items()},
            # A wrapper's other parts have modules of the same names.
            target_modules=rf".*language_model\..*\.({'|'.join(sorted(modules))})"
            if self._is_wrapped
            else sorted(modules),
            target_parameters=sorted(parameters) or None,
        ).save_pretrained(str(folder))

    def _gain(self, name: str) -> float:
        """The multiplier that was folded into the matrix. With it, A and B are those of the stock model."""
        return self.base.stock.to_ours(name, np.ones((1, 1), np.float32)).item() if self.base.stock else 1.0

    def _factors(self, weights: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
        """[experts, rank, inputs] and [experts, outputs, rank]"""
        module, _, last = name.rpartition(".")
        if self.tensors[name].is_bank:
            return weights[f"{module}.lora.lora_A.{last}"], weights[f"{module}.lora.lora_B.{last}"]
        return weights[f"{module}.lora_A.default.weight"][None], weights[f"{module}.lora_B.default.weight"][None]

    def _start_from(self, adapter: Adapter, weights: dict[str, Tensor]) -> None:
        for name, (lora_a, lora_b) in adapter.updates():
            if name not in self.tensors:
                raise UsageError(
                    f"{adapter.path} updates {name}, which --lora does not train. Export it, and start from that."
                )
            if (rank := lora_a.shape[1]) > self.rank:
                raise UsageError(f"{adapter.path} has a rank of {rank}, so --lora must be at least that.")
            a, b = self._factors(weights, name)
            a[:, :rank], b[..., :rank] = torch.tensor(lora_a), torch.tensor(lora_b) / (SCALE * self._gain(name))

    @cached_property
    def _is_wrapped(self) -> bool:
        """Whether `AutoModelForCausalLM` gives the text model within one for images."""
        kind = read_json(self.base.folder / "config.json")["model_type"]
        return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind, "").endswith("ForConditionalGeneration")

    def _wrapped(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1) if self._is_wrapped else name


def _fused(parts: list[tuple[Place, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """A and B for a stock matrix that holds several of ours. Each keeps its own ranks, which write only its rows."""
    a, lora_b = torch.cat([lora_a for _, lora_a, _ in parts], 1), []
    for place, _, own in parts:
        lora_b.append(own.new_zeros(len(own), place.all_rows, own.shape[2]))
        lora_b[-1][:, place.rows] = own
    return a.flatten(0, 1), torch.cat(lora_b, 2).permute(1, 2, 0).flatten(1).contiguous()
