"""From a float matrix to the bytes of its tiles, or of its rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.engine.formats import BLOCK, F32, HALF_BLOCK_LENGTH, INT4_OFFSET, INT8, INT8_OFFSET, LANES, ROW_HEADER_BYTES

# What a block's largest weight may map to, in place of -8. Clipping it a little buys a finer step for the others.
INT4_EXTREMES = [-6.6 - 0.2 * trial for trial in range(14)]


def tiles_of(matrix: Tensor, kind: int, gain: Tensor | None = None) -> Tensor:
    """[rows, columns] -> [tiles, bytes]. `gain` is that of the norm that makes the matrix's input, if one does."""
    rows, columns = matrix.shape
    tiles = F.pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % LANES)).unflatten(0, (-1, LANES))
    if kind == F32:
        return _bytes(tiles.mT)
    if kind == INT8:
        return _int8(tiles)
    # An error costs most on a large weight, and in a column whose inputs are large.
    inputs = 1 if gain is None else F.pad(gain.float(), (0, -columns % BLOCK)).square() + 1e-8
    return _int4(tiles, tiles.abs() * inputs)


def rows_of(matrix: Tensor, kind: int) -> Tensor:
    """[rows, columns] -> [rows, bytes]"""
    rows = F.pad(matrix.float(), (0, -matrix.shape[1] % BLOCK))
    scales = torch.ones(len(rows), 1)
    if kind == F32:
        body = _bytes(rows)
    elif kind == INT8:
        scales = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=1e-20)
        body = _bytes((rows / scales).round().to(torch.int8))
    else:
        stored, block_scales = (each[0] for each in _int4_levels(rows[None], rows[None].abs()))
        low, high = stored.chunk(2, 2)
        body = _bytes(torch.cat([low | high << 4, block_scales.float().view(torch.uint8)], 2))
    return torch.cat([F.pad(_bytes(scales), (0, ROW_HEADER_BYTES - 4)), body], 1)


def _int8(tiles: Tensor) -> Tensor:
    """One scale for each row."""
    half_blocks = tiles.unflatten(2, (-1, BLOCK // 4, 2, 2)).square().sum((3, 5)).sqrt()
    scales = torch.maximum(tiles.abs().amax(2) / 127, half_blocks.amax((2, 3)) / HALF_BLOCK_LENGTH).clamp(min=1e-20)
    stored = ((tiles / scales[..., None]).round() + INT8_OFFSET).to(torch.uint8)
    return torch.cat([_bytes(scales), _bytes(stored.unflatten(2, (-1, 4)).transpose(1, 2))], 1)


def _int4(tiles: Tensor, importance: Tensor) -> Tensor:
    levels, scales = _int4_levels(tiles, importance)
    stored = levels.unflatten(3, (-1, 2, 4))
    nibbles = (stored[..., 0, :] | stored[..., 1, :] << 4).permute(0, 2, 3, 1, 4)  # [tiles, blocks, lines, lanes, 4]
    return _bytes(torch.cat([nibbles.flatten(2), scales[..., 0].mT.contiguous().view(torch.uint8)], 2))


def _int4_levels(tiles: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """One signed float16 scale for each row and block: of several tried, the one with the least weighted error."""
    blocks, importance = (each.unflatten(2, (-1, BLOCK)) for each in (tiles, importance))  # [tiles, lanes, blocks, 32]
    extremes = blocks.gather(3, blocks.abs().argmax(3, keepdim=True))

    def levels(scales: Tensor) -> Tensor:
        return (blocks * scales.reciprocal().nan_to_num(0, 0, 0)).round_().clamp_(-INT4_OFFSET, INT4_OFFSET - 1)

    best, best_fit = torch.zeros_like(extremes), torch.zeros_like(extremes)
    for extreme in INT4_EXTREMES:
        trial = levels(extremes / extreme)
        weighted = trial * importance
        overlap = (weighted * blocks).sum(3, keepdim=True)
        scales = overlap / (weighted * trial).sum(3, keepdim=True).clamp(min=1e-30)
        fit = overlap * scales  # the squared length that these levels explain
        best, best_fit = torch.where(fit > best_fit, scales, best), torch.maximum(fit, best_fit)

    scales = best.half()
    return (levels(scales.float()) + INT4_OFFSET).to(torch.uint8), scales


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).contiguous().view(torch.uint8)
