"""Checkpoint format 4, in which a matrix may be stored as integer levels with a scale for each block of 32 columns.

    NAME          uint8    [..., rows, blocks, bits, 4]   level + 2 ** (bits - 1), as bit planes, the lowest first
    NAME_scales   float16  [..., rows, blocks]

A weight is its level times its block's scale. config.json's "quantised" is the name by which `weights` asks for them.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bypath.spec import QUANTISED_BLOCK

FORMAT_VERSION = 4
SCALES = "_scales"
BITS = (4, 5, 6, 8)


class Quantised(NamedTuple):
    levels: Tensor  # int8 [..., rows, blocks, 32], from -2 ** (bits - 1) to 2 ** (bits - 1) - 1
    scales: Tensor  # float16 [..., rows, blocks]
    bits: int

    @classmethod
    def from_stored(cls, planes: Tensor, scales: Tensor) -> Self:
        bits, stored = planes.shape[-2], np.zeros((*planes.shape[:-2], QUANTISED_BLOCK), np.uint8)
        for bit in range(bits):
            stored |= np.unpackbits(planes[..., bit, :].numpy(), axis=-1) << bit
        return cls(torch.from_numpy((stored - np.uint8(2 ** (bits - 1))).view(np.int8)), scales, bits)

    @classmethod
    def joined(cls, parts: Sequence[Self], dim: int = 0) -> Self:
        levels, scales, bits = zip(*parts)
        return cls(torch.cat(levels, dim), torch.cat(scales, dim), bits[0])

    def at(self, *index: int | slice) -> Self:
        """Some of its matrices or rows."""
        return self._replace(levels=self.levels[index], scales=self.scales[index])

    def stored(self, name: str) -> dict[str, Tensor]:
        """The two tensors of a file."""
        stored = self.levels.contiguous().numpy().view(np.uint8) + np.uint8(2 ** (self.bits - 1))
        planes = np.stack([np.packbits(stored >> bit & 1, axis=-1) for bit in range(self.bits)], -2)
        return {name: torch.from_numpy(planes), name + SCALES: self.scales.contiguous()}

    def weights(self, columns: int) -> Tensor:
        """float32 [..., rows, columns]"""
        return (self.levels * self.scales.float()[..., None]).flatten(-2)[..., :columns]


def stored_shapes(name: str, shape: list[int], bits: int) -> dict[str, list[int]]:
    blocks = [*shape[:-1], -(-shape[-1] // QUANTISED_BLOCK)]
    return {name: [*blocks, bits, QUANTISED_BLOCK // 8], name + SCALES: blocks}
