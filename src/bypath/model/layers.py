"""The plain parts of a block: norm, rotation and a low-rank map, and the base of the routers."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * unit_rms(x, self.eps).to(x.dtype)


def unit_rms(x: Tensor, eps: float) -> Tensor:
    """In float32."""
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else (logits / cap).tanh() * cap


class LowRank(nn.Module):
    def __init__(self, rank: int, hidden: int) -> None:
        super().__init__()
        self.reads = nn.Parameter(torch.empty(rank, hidden))
        self.writes = nn.Parameter(torch.empty(rank, hidden))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.reads) @ self.writes


class ExactBuffers(nn.Module):
    """Keeps its buffers in float32 when the model is cast."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, applied in self.named_buffers(recurse=False):
            if applied.dtype != torch.float32:
                self._buffers[name] = exact[name].to(applied.device)
        return self


class Router(ExactBuffers):
    """Scores in float32.

    The weight is a bare parameter, so that an adapter for "all linear layers" does not wrap it.
    """

    update: Callable[[Tensor, Tensor], Tensor] | None = (
        None  # an adapter's: from the inputs and the scores to new scores
    )

    def __init__(self, choices: int, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(choices, hidden))

    def forward(self, x: Tensor) -> Any:
        return self.score(x)

    def score(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(x.float(), self.weight.float())
            return scores if self.update is None else self.update(x, scores)


def rotation_at(positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
    """[tokens, 2, features] cosines, and sines with the sign that `rotate` needs."""
    angles = positions[:, None].float() * frequencies.to(positions.device)
    cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)], 1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn the pairs (j, j + features / 2) among the first features of x [tokens, heads, head_dim]."""
    if (features := rotation.shape[-1]) < x.shape[-1]:
        return torch.cat([rotate(x[..., :features], rotation), x[..., features:]], -1)
    cos, sin = rotation.to(x.dtype).split(1, 1)
    return x * cos + x.roll(x.shape[-1] // 2, -1) * sin
