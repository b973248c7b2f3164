"""Adapters in the form that kernels/adapters.py reads: bytes with a scale for each rank, or floats beside floats."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bypath.backends.cpu.kernels import structs
from bypath.backends.cpu.layout import AdapterNeeds, Layout
from bypath.backends.cpu.native import lazy_zeros
from bypath.backends.cpu.placement import Matrix
from bypath.backends.cpu.sizes import LANES, LINE, RANKS_AT_ONCE, padded, round_up
from bypath.backends.cpu.writer import Arrange, column_places, gain_left_out
from bypath.checkpoint.adapters.adapter import Adapter, AdapterLayout, Update
from bypath.checkpoint.tensor_source import TensorSource

LOADING_COPIES = 4  # of one matrix's update as floats, that are held while it is packed


class Target(NamedTuple):
    matrix: Matrix
    rows: Arrange = np.asarray
    columns: Arrange = np.asarray


class PackedAdapter(NamedTuple):
    address: int  # of its structs.Update for each matrix
    memory: list[np.ndarray]  # those, and all that they point to


def needs_of(adapters: Sequence[Adapter], layout: Layout) -> AdapterNeeds:
    shapes, matrices = {adapter.layout for adapter in adapters}, {each.name: each for each in layout.adaptable}
    sizes = [[_numbers(shape, matrices[name]) for name in shape.targets] for shape in shapes]
    rank = round_up(max(max(shape.ranks.values()) for shape in shapes), RANKS_AT_ONCE)
    nbytes = max(sum(_number_type(layout).itemsize * size + 3 * LINE for size in each) for each in sizes)
    return AdapterNeeds(len(adapters), rank, nbytes, LOADING_COPIES * 4 * max(map(max, sizes)))


def _numbers(shape: AdapterLayout, matrix: Matrix) -> int:
    """A scale counts as four."""
    tensor = shape.tensors[matrix.name]
    ranks = round_up(shape.ranks[matrix.name], RANKS_AT_ONCE) * (tensor.shape[0] if tensor.is_bank else 1)
    return ranks * (matrix.columns + matrix.tiles * LANES + 4)


def _number_type(layout: Layout) -> np.dtype:
    return np.dtype(np.int8 if layout.format.zero_point else np.float32)


class AdapterPacker:
    def __init__(self, layout: Layout, source: TensorSource | None) -> None:
        """`source` is the GGUF file, if the layout keeps its bytes as they are."""
        self._layout = layout
        self._targets = {matrix.name: Target(matrix) for matrix in layout.adaptable}
        if inputs := layout.layer_inputs:
            self._targets[inputs.map.name] = Target(inputs.map, inputs.pad_layers)
        for mixer in layout.mixers.values():
            for matrix, arrange in zip(mixer.into.matrices, mixer.arrange_inputs()):
                gain = gain_left_out(source, matrix) if source else 1.0
                self._targets[matrix.name] = Target(matrix, partial(_divided, arrange, gain))
            out = mixer.out.matrices[0]
            order = column_places(source, out).argsort() if source else slice(None)
            self._targets[out.name] = Target(out, columns=partial(_reordered, mixer.arrange_outputs, order))

    def empty(self) -> PackedAdapter:
        """For a request with none."""
        updates = np.zeros(len(self._layout.adaptable), structs.Update.dtype)
        return PackedAdapter(updates.ctypes.data, [updates])

    def pack(self, adapter: Adapter) -> PackedAdapter:
        packed, memory = self.empty(), lazy_zeros(self._layout.adapters.nbytes, np.uint8, huge_pages=True)
        updates, used = packed.memory[0], 0
        for name, update in adapter.updates():
            if not update.lora_a.size:  # it was never trained
                continue
            matrix = (target := self._targets[name]).matrix
            lora_a, lora_b, scales = self._encoded(target, update)
            entry = updates[matrix.number]
            entry["rank"], entry["is_float"] = scales.shape[1], lora_a.itemsize == 4
            entry["columns"], entry["tiles"] = matrix.columns, matrix.tiles
            for field, values in (("lora_a", lora_a), ("lora_b", lora_b), ("scales", scales)):
                memory[used : used + values.nbytes].view(values.dtype).reshape(values.shape)[:] = values
                entry[field], used = memory.ctypes.data + used, used + round_up(values.nbytes, LINE)
        return PackedAdapter(packed.address, [updates, memory])

    def _encoded(self, target: Target, update: Update) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Both halves pass through [its inputs or outputs, experts, rank]."""
        columns, tiles, halves, scales = target.matrix.columns, target.matrix.tiles, [], np.float32(1)
        experts, rank = len(update.lora_a), round_up(update.lora_a.shape[1], RANKS_AT_ONCE)
        arranged = target.columns(update.lora_a.transpose(2, 0, 1)), target.rows(update.lora_b.swapaxes(0, 1))
        for half, size in zip(arranged, (columns, tiles * LANES)):
            half = padded(padded(half, size, 0), RANKS_AT_ONCE)
            if _number_type(self._layout) == np.int8:
                steps = (abs(half).max(0) / 127).clip(min=1e-18)
                half, scales = np.rint(half / steps).astype(np.int8), scales * steps
            halves.append(half)
        lora_a = halves[0].reshape(columns // LANES, LANES, experts, rank // RANKS_AT_ONCE, RANKS_AT_ONCE)
        lora_b = halves[1].reshape(tiles, LANES, experts, rank)
        return lora_a.transpose(2, 3, 0, 4, 1), lora_b.transpose(2, 0, 3, 1), np.broadcast_to(scales, (experts, rank))


def _divided(arrange: Arrange, gain: float, rows: np.ndarray) -> np.ndarray:
    return arrange(rows) / np.float32(gain)


def _reordered(arrange: Arrange, order: np.ndarray | slice, columns: np.ndarray) -> np.ndarray:
    return arrange(columns[order])
