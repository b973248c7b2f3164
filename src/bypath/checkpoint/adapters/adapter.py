"""An adapter that has been checked against a base, and its updates to that base's matrices."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from safetensors import SafetensorError, safe_open

from bypath.checkpoint.adapters.base import Base
from bypath.checkpoint.adapters.folder import AdapterFolder
from bypath.checkpoint.adapters.targets import LAYER_NUMBER, Factors, Targets, find_targets
from bypath.checkpoint.arch.base import Architecture
from bypath.checkpoint.safetensors_source import FLOAT_TYPES
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.tensor_source import bfloat16
from bypath.errors import UsageError
from bypath.spec import ModelSpec
from bypath.tensors import Tensors, model_tensors

MOST_HEADER_BYTES = 10**8  # safetensors' own limit
LAYOUT_SETTINGS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


class Update(NamedTuple):
    """It adds `lora_b @ lora_a` to a matrix. One that is no bank has one expert."""

    lora_a: np.ndarray  # [experts, rank, inputs]
    lora_b: np.ndarray  # [experts, outputs, rank]


class AdapterLayout:
    """What an adapter updates, and by which tensors. Those of one recipe share it, so a hundred start quickly."""

    def __init__(self, targets: Targets, stock: Architecture | None, spec: ModelSpec, tensors: Tensors) -> None:
        self.targets, self.stock, self.tensors = targets, stock, tensors
        self.ranks = {name: max(each.rank for each in found if each) for name, found in targets.items()}
        self.layer_weights = [0] * len(spec.layers)  # that a token runs in each layer
        for name, rank in self.ranks.items():
            layer, tensor = int(found[0]) if (found := LAYER_NUMBER.search(name)) else 0, tensors[name]
            uses = max(ffn.top_k for ffn in spec.layers[layer].ffns) if tensor.is_bank else 1
            self.layer_weights[layer] += uses * rank * sum(tensor.shape[-2:])


class Adapter:
    def __init__(self, folder: AdapterFolder, layout: AdapterLayout) -> None:
        self.path, self.key, self.layout, self._file = folder.path, folder.key, layout, folder.file
        self.stop_ids = folder.stop_ids

    def updates(self, names: list[str] | None = None) -> Iterator[tuple[str, Update]]:
        """In float32, and scaled and reordered as the base's weights were when they became ours."""
        with self._file.reading() as path, safe_open(path, "np", backend="pread") as file:
            for name in self.layout.targets if names is None else names:
                found = self.layout.targets[name]
                parts = [_read(file, each) if each else None for each in found]
                lora_a, lora_b = _stacked(parts, self.layout.ranks[name]) if len(parts) > 1 else cast(Update, parts[0])
                if self.layout.stock:
                    lora_b = self.layout.stock.to_ours(name, lora_b.swapaxes(0, 1)).swapaxes(0, 1)
                if not (np.isfinite(lora_a).all() and np.isfinite(lora_b).all()):
                    raise UsageError(f"The adapter {self.path} holds values that are not finite, so it cannot run.")
                # Where the stock model fuses two of our matrices, each may use only its own ranks.
                used = lora_b.any((0, 1))
                yield name, Update(lora_a, lora_b) if used.all() else Update(lora_a[:, used], lora_b[..., used])


class AdapterLoader:
    """Opens adapters for one base."""

    def __init__(self, folder: Snapshot) -> None:
        self.base = Base(folder)
        self._spec = self.base.config.spec()
        self._tensors, self._layouts = model_tensors(self._spec), dict[object, AdapterLayout]()

    def open(self, path: Path, is_named: bool) -> Adapter:
        """`is_named` if the user chose the base, and not the adapter's own record."""
        self.base.check(folder := AdapterFolder(path), is_named)
        stock = None if folder.is_for_bypath_class else self.base.stock
        settings = [folder.settings.get(name) for name in LAYOUT_SETTINGS]
        parameters = sorted(folder.settings.get("target_parameters") or ())
        key = _header_digest(folder), str([settings, parameters, folder.picks_layers, stock is None])
        if key not in self._layouts:
            try:
                targets = find_targets(folder, _tensor_shapes(folder), stock, self._tensors)
            except UsageError as error:
                raise UsageError(f"The adapter {path} cannot run on {self.base.folder}. {error}") from error
            self._layouts[key] = AdapterLayout(targets, stock, self._spec, self._tensors)
        return Adapter(folder, self._layouts[key])


def _header_digest(folder: AdapterFolder) -> tuple[int, bytes]:
    folder.file.read_into(memoryview(length := bytearray(8)), 0)
    size = folder.file.state.st_size
    folder.file.read_into(
        memoryview(header := bytearray(min(int.from_bytes(length, "little"), size, MOST_HEADER_BYTES))), 8
    )
    return size, hashlib.sha256(header).digest()


def _tensor_shapes(folder: AdapterFolder) -> dict[str, list[int]]:
    try:
        with folder.file.reading() as path, safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            if odd := [name for name, each in slices.items() if each.get_dtype() not in FLOAT_TYPES]:
                raise UsageError(f"Its {odd[0][:120]} holds no floats.")
            if any(each.get_dtype() == "BF16" for each in slices.values()):
                bfloat16()
            return {name: each.get_shape() for name, each in slices.items()}
    except SafetensorError as error:
        raise UsageError(f"Its weights are truncated or damaged ({error}). Copy them again.") from error


def _read(file: Any, factors: Factors) -> Update:
    """PEFT keeps a bank's A by expert and then rank, and its B by rank and then expert."""
    a, b = (file.get_tensor(f"{factors.module}.lora_{side}.weight").astype(np.float32, copy=False) for side in "AB")
    lora_b = b[factors.place.rows] * np.float32(factors.scale)
    return Update(
        a.reshape(-1, factors.rank, a.shape[1]), lora_b.reshape(len(lora_b), factors.rank, -1).transpose(2, 0, 1)
    )


def _stacked(experts: list[Update | None], rank: int) -> Update:
    """Of experts that are a module each. One with no update, or a lower rank, gets zeros."""
    first = next(filter(None, experts))
    lora_a = np.zeros((len(experts), rank, first.lora_a.shape[2]), np.float32)
    lora_b = np.zeros((len(experts), first.lora_b.shape[1], rank), np.float32)
    for expert, own in enumerate(experts):
        if own:
            lora_a[expert, : own.lora_a.shape[1]], lora_b[expert, :, : own.lora_a.shape[1]] = (
                own.lora_a[0],
                own.lora_b[0],
            )
    return Update(lora_a, lora_b)
