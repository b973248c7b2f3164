"""Rounding a matrix so that its outputs on real inputs change least: GPTQ (arXiv:2210.17323), in its LDL form.

Columns are rounded one by one, the most used first, and each takes up the errors of those before it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.backends.cpu.formats.base import BlockFormat
from bypath.backends.cpu.sizes import BLOCK
from bypath.checkpoint.quantised import Quantised
from bypath.train.products import product

# The calibration text leaves some columns and directions nearly idle that other text uses, so each gains this share of
# the median column's use. A mean would follow the few columns with massive activations.
DAMPING, LEAST_DAMPING = 0.7, 1e-3  # the second is of the mean, and keeps the factoring stable
SHRINKAGE = 0.5  # towards the diagonal, times the columns a token; so thin statistics end as plain rounding
PANEL = 128  # columns whose errors reach the later ones in one product
HESSIAN_TOKENS = 2048  # that are transposed at once


def hessian_of(inputs: Tensor) -> Tensor:
    """[tokens, columns] -> [columns, columns], in float32. Only half of it is computed, since it is symmetric."""
    hessian = torch.zeros(inputs.shape[1], inputs.shape[1])
    panels = [slice(start, start + 4 * PANEL) for start in range(0, len(hessian), 4 * PANEL)]
    for part in inputs.split(HESSIAN_TOKENS):
        columns = part.float().T.contiguous()
        for panel in panels:
            hessian[panel, panel.start :] += product(columns[panel], columns[panel.start :].T)
    for panel in panels:
        hessian[panel.stop :, panel] = hessian[panel, panel.stop :].T
    return hessian


def steady(hessians: Tensor, tokens: Tensor, columns: int) -> Tensor:
    """Raise their diagonals, in place, so that what is fitted to these tokens holds for others."""
    diagonals = hessians.diagonal(dim1=1, dim2=2)
    floors = DAMPING * diagonals[:, :columns].median(1, True).values + LEAST_DAMPING * diagonals.mean(1, True) + 1e-20
    diagonals += diagonals * (SHRINKAGE * columns / tokens.clamp(min=1))[:, None] + floors
    return hessians


def fit(weights: Tensor, hessians: Tensor, tokens: Tensor, target: BlockFormat) -> Quantised:
    """`weights` is [matrices, rows, columns], with a Hessian for each, and the number of tokens behind that."""
    columns, padding = weights.shape[2], -weights.shape[2] % BLOCK
    weights, hessians = F.pad(weights.float(), (0, padding)), F.pad(hessians, (0, padding, 0, padding))
    diagonals = steady(hessians, tokens, columns).diagonal(dim1=1, dim2=2)

    # The factor of the Hessian in rising order of use, flipped, is an upper triangle in the order of rounding.
    rising = diagonals.argsort(1)
    lower = torch.linalg.cholesky(_rows_in(rising, hessians).gather(2, rising[:, None].expand_as(hessians)))
    pivots = lower.diagonal(dim1=1, dim2=2).clone()
    order, feedback = rising.flip(1), lower.div_(pivots[:, None]).flip(1, 2)
    del lower

    # A column's error costs what the later columns cannot take up.
    costs = pivots.square().gather(1, rising.argsort(1))
    found = target.quantise(weights.flatten(0, 1).numpy(), costs[:, None].expand_as(weights).flatten(0, 1).numpy())
    scales = torch.from_numpy(found.scales).float().unflatten(0, weights.shape[:2])
    steps = _rows_in(order // BLOCK, scales.mT)
    levels = _round_in_order(_rows_in(order, weights.mT), steps, feedback, target)
    levels = _rows_in(order.argsort(1), levels).mT.unflatten(2, (-1, BLOCK))
    scales = _refit_scales(weights, levels, scales, hessians)
    return Quantised(levels.char().contiguous().numpy(), target.storable(scales.numpy()), target.encoding)


def _rows_in(order: Tensor, matrices: Tensor) -> Tensor:
    starts = torch.arange(len(matrices))[:, None] * matrices.shape[1]
    return matrices.contiguous().flatten(0, 1).index_select(0, (order + starts).flatten()).unflatten(0, order.shape)


def _round_in_order(weights: Tensor, steps: Tensor, feedback: Tensor, target: BlockFormat) -> Tensor:
    """`weights` and `steps` are [matrices, columns, rows], so that a column is one run of memory."""
    levels, errors = torch.empty_like(weights), torch.empty_like(weights)
    inverses = steps.reciprocal().nan_to_num(0, 0, 0)
    for start in range(0, weights.shape[1], PANEL):
        panel = slice(start, start + PANEL)
        wanted = weights[:, panel] + product(feedback[:, :start, panel].mT, errors[:, :start])
        within = feedback[:, panel, panel].mT.contiguous()
        for at in range(wanted.shape[1]):
            column = start + at
            value = wanted[:, at : at + 1].baddbmm(within[:, at : at + 1, :at], errors[:, start:column])[:, 0]
            levels[:, column] = level = torch.from_numpy(target.nearest(value.mul_(inverses[:, column]).numpy()))
            errors[:, column] = weights[:, column] - level * steps[:, column]
    return levels


def _refit_scales(weights: Tensor, levels: Tensor, scales: Tensor, hessians: Tensor) -> Tensor:
    """With the levels fixed, move each block's scale in turn to where the error in the outputs is least."""
    errors = weights - (levels * scales[..., None]).flatten(2)
    for start in range(0, weights.shape[2], 2 * PANEL):
        panel = slice(start, start + 2 * PANEL)
        pulls, within = product(errors, hessians[:, panel].mT), hessians[:, panel, panel]
        for at in range(0, within.shape[1], BLOCK):
            own, block = slice(at, at + BLOCK), (start + at) // BLOCK
            block_levels = levels[:, :, block]
            effects = block_levels @ within[:, own]
            slope, curvature = ((each[..., own] * block_levels).sum(2) for each in (pulls, effects))
            change = (slope / curvature.clamp(min=1e-30))[..., None]
            scales[..., block] += change[..., 0]
            errors[..., panel][..., own] -= change * block_levels
            pulls.addcmul_(change, effects, value=-1)
    return scales
