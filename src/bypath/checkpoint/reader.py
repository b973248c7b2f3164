"""A tensor source as torch sees it: a config, tensors, and the model that they make."""

import copy
from collections.abc import Container
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from bypath.checkpoint.adapters.adapter import Adapter, AdapterLoader
from bypath.checkpoint.adapters.folder import expert_folders
from bypath.checkpoint.adapters.merged import MergedSource
from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.snapshot import Folder, Snapshot
from bypath.checkpoint.source import generation_settings, open_source, open_tensors, stop_ids
from bypath.checkpoint.tensor_source import ALL, dense_sources
from bypath.config import BypathConfig
from bypath.errors import UsageError
from bypath.model.causal_lm import BypathForCausalLM
from bypath.tensors import EMBEDDING, HEAD, Tensors


class Checkpoint:
    def __init__(self, folder: Folder, merges: bool = True) -> None:
        """With `merges`, an adapter's folder gives its base with the adapter added in."""
        self._folder = open_source(folder)
        self.source, self.architecture = open_tensors(self._folder), folder_architecture(self._folder)
        if self._folder.adapter and merges:
            self.source = MergedSource(self.source, lone_adapter(self._folder, self._folder.adapter))
        fields = self.architecture.fields() | self.architecture.stock_fields()
        self.config = BypathConfig(**fields | {"tie_word_embeddings": self.source.spec.tied})

    @property
    def tensors(self) -> Tensors:
        return self.source.tensors

    def configured(self, config: BypathConfig) -> Self:
        """The same weights under another config, which must imply the same tensors."""
        other = copy.copy(self)
        other.config = config
        return other

    def dense_parts(self) -> list[Self]:
        """A checkpoint with no whole experts for each of them, or else just this one."""
        if not self.source.spec.whole_experts:
            return [self]
        parts = [copy.copy(self) for _ in range(self.config.num_experts)]
        for part, source in zip(parts, dense_sources(self.source)):
            part.source = source
            part.config = BypathConfig(**self.config.to_dict() | {"num_experts": 0, "format_version": 1})
        return parts

    def empty_model(self) -> BypathForCausalLM:
        with torch.device("meta"):
            return BypathForCausalLM(self.config)

    def model(
        self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", narrow: Container[str] = ()
    ) -> BypathForCausalLM:
        """The tensors in `narrow` are bfloat16, whatever the others are."""
        model = self.empty_model()
        state = {
            name: self.read(name).to(
                device, torch.float32 if tensor.is_exact else torch.bfloat16 if name in narrow else dtype
            )
            for name, tensor in self.tensors.items()
        }
        model.load_state_dict({HEAD: state[EMBEDDING]} | state, assign=True)
        model.tie_weights()
        model.config.dtype = dtype
        if defaults := generation_settings(self._folder):
            model.generation_config = GenerationConfig.from_dict(defaults)
        model.generation_config.eos_token_id = stop_ids(self._folder) or None
        return model

    def read(self, name: str, rows: slice = ALL) -> Tensor:
        values = np.require(self.source.read(name, rows=rows), requirements=["C", "W"])
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)


def lone_adapter(folder: Snapshot, path: Path) -> Adapter:
    if experts := expert_folders(path):
        raise UsageError(
            f"{path} holds {len(experts)} experts, and this needs one. Name it, as in {min(experts.values())}. "
            "To add an expert, train with --lora, --routing experts and --expert-column."
        )
    return AdapterLoader(folder).open(path, folder.is_named)
