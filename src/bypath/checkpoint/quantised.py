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

from bypath.checkpoint.snapshot import Folder
from bypath.files import read_json
from bypath.spec import QUANTISED_BLOCK, UNEVEN_LEVELS

FORMAT_VERSION, UNEVEN_VERSION = 4, 6
SCALES = "_scales"
BITS = (4, 5, 6, 8)
LEAST_EXPONENT = -24  # float16 holds every byte times such a unit exactly


class Encoding(NamedTuple):
    bits: int
    is_uneven: bool = False

    def stored_shapes(self, name: str, shape: list[int]) -> dict[str, list[int]]:
        *rows, blocks = *shape[:-1], -(-shape[-1] // QUANTISED_BLOCK)
        return {name: [*rows, blocks, self.bits, QUANTISED_BLOCK // 8], name + SCALES: [*rows, blocks + self.is_uneven]}


class Quantised(NamedTuple):
    levels: np.ndarray  # int8 [..., rows, blocks, 32], from -2 ** (bits - 1) to 2 ** (bits - 1) - 1 unless uneven
    scales: np.ndarray  # float16 [..., rows, blocks]
    encoding: Encoding

    @classmethod
    def from_stored(cls, planes: np.ndarray, scales: np.ndarray) -> Self:
        bits, codes = planes.shape[-2], np.zeros((*planes.shape[:-2], QUANTISED_BLOCK), np.uint8)
        for bit in range(bits):
            codes |= np.unpackbits(planes[..., bit, :], axis=-1) << bit
        if scales.dtype == np.int8:
            levels = np.array(UNEVEN_LEVELS, np.int8)[codes]
            return cls(levels, from_units(scales[..., :-1], scales[..., -1:]), Encoding(bits, True))
        return cls((codes - np.uint8(2 ** (bits - 1))).view(np.int8), scales, Encoding(bits))

    @classmethod
    def joined(cls, parts: Sequence[Self], axis: int = 0) -> Self:
        levels, scales, encodings = zip(*parts)
        return cls(np.concatenate(levels, axis), np.concatenate(scales, axis), encodings[0])

    def at(self, *index: int | slice) -> Self:
        """Some of its matrices or rows."""
        return self._replace(levels=self.levels[index], scales=self.scales[index])

    def stored(self, name: str) -> dict[str, np.ndarray]:
        """The two tensors of a file."""
        bits, scales = self.encoding.bits, self.scales
        if self.encoding.is_uneven:
            codes, scales = uneven_codes(self.levels), np.concatenate(in_units(scales), -1)
        else:
            codes = self.levels.view(np.uint8) + np.uint8(2 ** (bits - 1))
        planes = np.stack([np.packbits(codes >> bit & 1, axis=-1) for bit in range(bits)], -2)
        return {name: planes, name + SCALES: scales}

    def weights(self, columns: int) -> np.ndarray:
        """float32 [..., rows, columns]"""
        blocks = self.levels * self.scales.astype(np.float32)[..., None]
        return blocks.reshape(*blocks.shape[:-2], -1)[..., :columns]


def uneven_codes(levels: np.ndarray) -> np.ndarray:
    """The index of each in UNEVEN_LEVELS."""
    codes = np.zeros(256, np.uint8)
    codes[list(UNEVEN_LEVELS)] = range(len(UNEVEN_LEVELS))
    return codes[levels.astype(np.int8, copy=False).view(np.uint8)]


@np.errstate(all="ignore")  # a row of zeros takes the least exponent
def in_units(scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[..., rows, blocks] -> the nearest bytes, and for each row the exponent of the finest unit that they can have."""
    scales = scales.astype(np.float32)
    exponents = np.ceil(np.log2(abs(scales).max(-1, keepdims=True) / 127)).clip(LEAST_EXPONENT, 127)
    return np.rint(scales / np.exp2(exponents)).astype(np.int8), exponents.astype(np.int8)


@np.errstate(all="ignore")  # callers refuse scales that are not finite
def from_units(counts: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    return np.ldexp(counts.astype(np.float32), exponents).astype(np.float16)


def stored_weights(folder: Folder) -> str | None:
    """The name that a quantised model gives its weights, such as "int4"; None for any other model."""
    name = read_json(folder / "config.json").get("quantised")
    return name if isinstance(name, str) else None
