"""Checkpoint formats 4 and 6, in which a matrix may be integer levels with a scale for each block of 32 columns.

    NAME          uint8    [..., rows, blocks, bits, 4]   level + 2 ** (bits - 1), as bit planes, the lowest first
    NAME_scales   float16  [..., rows, blocks]

Format 6 adds matrices of uneven levels:

    NAME          uint8    [..., rows, blocks, 4, 4]      the level's index in spec.UNEVEN_LEVELS, as bit planes
    NAME_scales   int8     [..., rows, blocks + 1]        the scales in the row's unit, then log2 of that unit

A weight is its level times its block's scale. config.json's "quantised" is the name by which `weights` asks for them.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bypath.spec import QUANTISED_BLOCK, UNEVEN_LEVELS

FORMAT_VERSION, UNEVEN_VERSION = 4, 6
SCALES = "_scales"
BITS = (4, 5, 6, 8)
LEAST_EXPONENT = -24  # float16 holds every byte times such a unit exactly


class Quantised(NamedTuple):
    levels: Tensor  # int8 [..., rows, blocks, 32], from -2 ** (bits - 1) to 2 ** (bits - 1) - 1 unless uneven
    scales: Tensor  # float16 [..., rows, blocks]
    bits: int
    is_uneven: bool = False

    @classmethod
    def from_stored(cls, planes: Tensor, scales: Tensor) -> Self:
        bits, stored = planes.shape[-2], np.zeros((*planes.shape[:-2], QUANTISED_BLOCK), np.uint8)
        for bit in range(bits):
            stored |= np.unpackbits(planes[..., bit, :].numpy(), axis=-1) << bit
        if scales.dtype == torch.int8:
            levels = torch.from_numpy(np.array(UNEVEN_LEVELS, np.int8)[stored])
            return cls(levels, (scales[..., :-1] * scales[..., -1:].float().exp2()).half(), bits, True)
        return cls(torch.from_numpy((stored - np.uint8(2 ** (bits - 1))).view(np.int8)), scales, bits)

    @classmethod
    def joined(cls, parts: Sequence[Self], dim: int = 0) -> Self:
        levels, scales, *_ = zip(*parts)
        return parts[0]._replace(levels=torch.cat(levels, dim), scales=torch.cat(scales, dim))

    def at(self, *index: int | slice) -> Self:
        """Some of its matrices or rows."""
        return self._replace(levels=self.levels[index], scales=self.scales[index])

    def stored(self, name: str) -> dict[str, Tensor]:
        """The two tensors of a file."""
        if self.is_uneven:
            codes, scales = uneven_codes(self.levels).numpy(), torch.cat(in_units(self.scales), -1)
        else:
            codes = self.levels.contiguous().numpy().view(np.uint8) + np.uint8(2 ** (self.bits - 1))
            scales = self.scales.contiguous()
        planes = np.stack([np.packbits(codes >> bit & 1, axis=-1) for bit in range(self.bits)], -2)
        return {name: torch.from_numpy(planes), name + SCALES: scales}

    def weights(self, columns: int) -> Tensor:
        """float32 [..., rows, columns]"""
        return (self.levels * self.scales.float()[..., None]).flatten(-2)[..., :columns]


def uneven_codes(levels: Tensor) -> Tensor:
    """The index of each in UNEVEN_LEVELS."""
    codes = np.zeros(256, np.uint8)
    codes[list(UNEVEN_LEVELS)] = range(len(UNEVEN_LEVELS))
    return torch.from_numpy(codes[levels.char().numpy().view(np.uint8)])


def in_units(scales: Tensor) -> tuple[Tensor, Tensor]:
    """[..., rows, blocks] -> the nearest bytes, and for each row the exponent of the finest unit that they can have."""
    exponents = (scales.float().abs().amax(-1, keepdim=True) / 127).log2().ceil().clamp(LEAST_EXPONENT, 127)
    return (scales.float() / exponents.exp2()).round().char(), exponents.char()


def stored_shapes(name: str, shape: list[int], bits: int, is_uneven: bool) -> dict[str, list[int]]:
    *rows, blocks = *shape[:-1], -(-shape[-1] // QUANTISED_BLOCK)
    return {name: [*rows, blocks, bits, QUANTISED_BLOCK // 8], name + SCALES: [*rows, blocks + is_uneven]}
