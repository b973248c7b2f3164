"""Which tokens each step trains on. A batch depends on the seed and the step alone, so a resumed run needs no state."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bypath.config import BypathConfig
from bypath.errors import UsageError
from bypath.model.ffn.sequence_moe import Plan
from bypath.model.losses import IGNORED


@dataclass(frozen=True)
class Batch:
    inputs: Tensor  # [rows, row_length]
    targets: Tensor  # the next token of each input, or IGNORED
    prefixes: Tensor  # [rows] how many tokens each row's plan reads
    leads: Tensor | None = None  # [rows, prefix] the text before each row, if the plans read that and not the row
    expert: int | None = None  # the plan of every row, if they were sorted by it

    def part(self, rows: slice, device: torch.device) -> Self:
        tensors: dict[str, Any] = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **{name: tensor[rows].to(device) for name, tensor in tensors.items()})

    def model_inputs(self, config: BypathConfig) -> dict[str, Any]:
        inputs = {"input_ids": self.inputs, "shift_labels": self.targets}
        if self.expert is None:
            return inputs | {"plan_tokens": self.prefixes, "lead_ids": self.leads}
        ones = self.inputs.new_ones(1, 1)
        logits = torch.zeros(1, config.num_experts, device=ones.device)
        return inputs | {"plan": Plan(ones * self.expert, ones.float(), logits, prefix=ones[0])}


@dataclass(frozen=True)
class Batches:
    tokens: np.ndarray
    rows: int
    row_length: int
    seed: int
    prefix: int  # the most that a plan reads; 1 for a model without experts
    short_prefix_share: float
    plan_from_lead: bool

    def __post_init__(self) -> None:
        if len(self.tokens) <= self.rows * self.row_length:
            raise UsageError(
                f"The text gives {len(self.tokens):,} training tokens, and one batch needs more than "
                f"{self.rows * self.row_length:,}. Add text, or lower batch_rows or row_length with --set."
            )

    @property
    def steps_per_epoch(self) -> float:
        return self._rows_per_epoch / self.rows

    @property
    def _rows_per_epoch(self) -> int:
        return max(1, (len(self.tokens) - 1) // self.row_length - 1)

    def starts(self, step: int) -> np.ndarray:
        """Each epoch cuts the stream into rows at a new offset, and takes them in a new order."""
        count = self._rows_per_epoch
        slack = len(self.tokens) - count * self.row_length
        starts = np.empty(self.rows, np.int64)
        for row, number in enumerate(range(step * self.rows, (step + 1) * self.rows)):
            order, shift = _epoch(self.seed, number // count, count, slack)
            starts[row] = order[number % count] * self.row_length + shift
        return starts

    def leads(self, starts: np.ndarray) -> np.ndarray:
        """The first row's wraps round to the end."""
        return self.tokens[starts[:, None] + np.arange(-self.prefix, 0)].astype(np.int64)

    def at(self, step: int, starts: np.ndarray | None = None) -> Batch:
        starts, prefixes = self.starts(step) if starts is None else starts, self._prefixes(step)
        if not self.plan_from_lead:
            return cut_rows(self.tokens, starts, self.row_length, prefixes)
        whole = cut_rows(self.tokens, starts, self.row_length, torch.ones_like(prefixes))
        return replace(whole, prefixes=prefixes, leads=torch.from_numpy(self.leads(starts)))

    def _prefixes(self, step: int) -> Tensor:
        """A short one is drawn evenly in the logarithm, from 1 to the whole prefix."""
        chances, powers = np.random.default_rng([self.seed, 1, step]).random((2, self.rows))
        lengths = self.prefix ** np.where(chances < self.short_prefix_share, powers, 1)
        return torch.tensor(lengths.round(), dtype=torch.long)


def cut_rows(tokens: np.ndarray, starts: np.ndarray, length: int, prefixes: Tensor) -> Batch:
    """Targets that a plan reads are ignored here, and not only in the model, so that they are not counted either."""
    window = torch.from_numpy(tokens[starts[:, None] + np.arange(length + 1)].astype(np.int64))
    targets = window[:, 1:].masked_fill(torch.arange(length) < prefixes[:, None] - 1, IGNORED)
    return Batch(window[:, :-1].contiguous(), targets, prefixes)


@lru_cache(maxsize=2)
def _epoch(seed: int, epoch: int, count: int, slack: int) -> tuple[np.ndarray, int]:
    generator = np.random.default_rng([seed, 0, epoch])
    return generator.permutation(count), int(generator.integers(slack))
