"""Ridge regression of low rank, from sums that do not grow with the number of tokens."""

import torch
from torch import Tensor


class Regression:
    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self.count = 0
        self._x, self._y = torch.zeros(inputs, device=device), torch.zeros(outputs, device=device)
        self._xx, self._xy = torch.zeros(inputs, inputs, device=device), torch.zeros(inputs, outputs, device=device)

    def add(self, x: Tensor, y: Tensor) -> None:
        self.count += len(x)
        self._x += x.sum(0)
        self._y += y.sum(0)
        self._xx.addmm_(x.T, x)
        self._xy.addmm_(x.T, y)

    def solve(self, rank: int, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
        """`reads` [rank, inputs], `writes` [rank, outputs] and a bias. `ridge` is a share of each input's variance."""
        x, y, xx, xy = (each.cpu().double() / max(self.count, 1) for each in (self._x, self._y, self._xx, self._xy))
        xx, xy = xx - x.outer(x), xy - x.outer(y)
        whole = torch.linalg.solve(xx + (ridge * xx.diag().abs() + 1e-8).diag(), xy)
        writes = torch.linalg.eigh(xy.T @ whole).eigenvectors.T[len(y) - rank :]
        reads = writes @ whole.T
        reads, writes, bias = (each.to(self._x).contiguous() for each in (reads, writes, y - reads @ x @ writes))
        return reads, writes, bias
