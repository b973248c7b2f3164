"""Instruction tuning: whole conversations packed into rows, with the loss on the assistant's turns only.

Positions restart with each conversation, which is how the model keeps them apart: in attention, capacity and plan.
"""

import math
import os
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.config import BypathConfig
from bypath.data.corpus import Corpus
from bypath.data.examples import bounds_of, marked
from bypath.errors import log
from bypath.model.losses import IGNORED
from bypath.train.batches import Batch
from bypath.train.recipes import TUNING_EPOCHS
from bypath.train.settings import BUDGETS, Settings

LEARNING_RATE = 3e-5  # at 1e-4, the second epoch raised the held-out loss
SHORTEST_ROW, LONGEST_ROW = 64, 2048
STEP_TOKENS, LEAST_STEPS_PER_EPOCH = 8192, 32
RISE = 0.02  # nats of held-out loss above its lowest


@dataclass(frozen=True)
class PackedBatch(Batch):
    """`prefixes` is [rows, row_length] here: a conversation's prompt length at its first token, and 0 elsewhere."""

    positions: Tensor | None = None

    def model_inputs(self, config: BypathConfig) -> dict[str, Any]:
        prompts = self.prefixes[self.prefixes > 0]
        return super().model_inputs(config) | {"position_ids": self.positions, "plan_tokens": prompts}


class PackedRows:
    def __init__(self, tokens: np.ndarray, row_length: int) -> None:
        self.tokens, self.row_length, self.bounds = tokens, row_length, bounds_of(tokens)
        self.members = pack(np.diff(self.bounds) - 1, row_length)  # an example's last token is only a target

    def __len__(self) -> int:
        return len(self.members)

    def batch(self, rows: Sequence[int]) -> PackedBatch:
        inputs, targets, prefixes, positions = torch.from_numpy(np.stack([self._row(row) for row in rows], 1))
        return PackedBatch(inputs, targets, prefixes, positions=positions)

    def _row(self, row: int) -> np.ndarray:
        """What room is left gets the same examples again, unscored. Padding would mislead the routers' statistics."""
        parts = [self._example(number) for number in self.members[row]]
        filled = sum(part.shape[1] for part in parts)
        whole = np.tile(np.concatenate(parts, 1), math.ceil(self.row_length / filled))[:, : self.row_length]
        whole[1, filled:] = IGNORED
        return whole

    def _example(self, number: int) -> np.ndarray:
        """Its inputs, targets, prefixes and positions. A plan reads the first prompt, as it will for a request."""
        example = self.tokens[self.bounds[number] : self.bounds[number + 1]]
        ids, trained = example["id"].astype(np.int64), example["trained"]
        positions = np.arange(len(ids) - 1)
        prefixes = np.where(positions == 0, max(1, int(trained.argmax())), 0)
        return np.stack([ids[:-1], np.where(trained[1:], ids[1:], IGNORED), prefixes, positions])


@dataclass(frozen=True)
class ConversationBatches:
    """Each epoch takes the rows in a new order. A batch depends on the seed and the step alone."""

    packed: PackedRows
    rows: int
    seed: int

    @property
    def row_length(self) -> int:
        return self.packed.row_length

    @property
    def steps_per_epoch(self) -> float:
        return len(self.packed) / self.rows

    def at(self, step: int) -> PackedBatch:
        count, numbers = len(self.packed), range(step * self.rows, (step + 1) * self.rows)
        return self.packed.batch([_order(self.seed, number // count, count)[number % count] for number in numbers])


def pack(lengths: np.ndarray, room: int) -> list[list[int]]:
    """The examples of each row. From the longest down, each goes into the fullest row that still takes it."""
    rows: list[list[int]] = []
    rows_by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # the keys of `rows_by_room` that have a row, in order
    for number in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[number])
        if (at := bisect_left(rooms, length)) == len(rooms):
            rows.append(row := [])
            left = room - length
        else:
            row, left = rows_by_room[rooms[at]].pop(), rooms[at] - length
            if not rows_by_room[rooms[at]]:
                del rooms[at]
        row.append(number)
        if not rows_by_room[left]:
            insort(rooms, left)
        rows_by_room[left].append(row)
    return rows


def longest_example(settings: Settings, config: BypathConfig) -> int:
    return 1 + (settings.row_length or min(config.max_position_embeddings, LONGEST_ROW))


def tuning_defaults(settings: Settings, config: BypathConfig, corpus: Corpus) -> Settings:
    """Rows just long enough for the longest conversation, and batches small enough that little data gets many steps."""
    longest = max(int(np.diff(bounds_of(tokens)).max()) for tokens in (corpus.train, corpus.held_out))
    needed = max(longest - 1, SHORTEST_ROW, config.plan_prefix + 1)
    row_length = settings.row_length or min(needed, config.max_position_embeddings)
    step_tokens = min(STEP_TOKENS, len(corpus.train) // LEAST_STEPS_PER_EPOCH)
    processes = int(os.environ.get("WORLD_SIZE", 1))
    defaults: dict[str, object] = {
        "row_length": row_length,
        "batch_rows": processes * max(1, step_tokens // (processes * row_length)),
        "compile": False,  # every row has other shapes
    }
    if settings.start_from and not settings.lora:
        defaults["learning_rate"] = LEARNING_RATE
        if all(getattr(settings, name) is None for name in BUDGETS):
            defaults["epochs"] = TUNING_EPOCHS
    return replace(settings, **{name: value for name, value in defaults.items() if getattr(settings, name) is None})  # type: ignore[arg-type]


def conversation_batches(settings: Settings, corpus: Corpus) -> tuple[ConversationBatches, PackedBatch]:
    """The training batches, and the one to validate on."""
    assert settings.row_length and settings.batch_rows
    train, held_out = (PackedRows(tokens, settings.row_length) for tokens in (corpus.train, corpus.held_out))
    shown = marked(corpus.train[: train.bounds[1]], read_tokenizer(corpus.tokenizer_folder))
    log.info(f"The first example, with what is trained on in [[brackets]]:\n\n{shown}\n")
    chosen = np.linspace(0, len(held_out) - 1, min(settings.validation_rows, len(held_out)), dtype=np.int64)
    return ConversationBatches(train, settings.batch_rows, settings.seed), held_out.batch(chosen.tolist())


def turn_end_id(corpus: Corpus) -> int:
    """The token with which the model learns to end its turns."""
    return int(corpus.train["id"][-1])


def overfitting_warning(losses: dict[int, float]) -> list[str]:
    """`losses` are the held-out ones, by step. It warns when the last has just risen well above the lowest."""
    best, (*_, before, last) = min(losses, key=losses.__getitem__), (0.0, *losses.values())
    if last <= losses[best] + RISE or before > losses[best] + RISE:
        return []
    return [
        f"The held-out loss has turned up, from {losses[best]:.3f} at step {best} to {last:.3f}: the model is "
        "learning its examples by heart. Train for fewer --epochs, or add examples."
    ]


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 2, epoch]).permutation(count)
