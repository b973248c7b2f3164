"""Keys and values of exactly the tokens that each layer ran, row by row, and the plan they were made under.

Lengths and crops count source columns, padding and skipped tokens included, as `generate` expects.
Stored tensors are never changed in place, so beams may share them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from bypath.config import BypathConfig
from bypath.errors import UsageError
from bypath.model.mixer.attention import Attention, KeysValues
from bypath.model.mixer.base import RECENT_TOKENS, History
from bypath.model.planning import AnyPlan
from bypath.model.segments import Segments


class Slots(NamedTuple):
    keys: Tensor  # [slots, kv_heads, head_dim], after norm and rotation
    values: Tensor
    columns: Tensor  # [slots] where each came from


class LayerCache(CacheLayerMixin):
    is_croppable = True
    is_sliding = False
    supports_early_init = False

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.rows: list[Slots] = []  # empty until the layer first runs
        self.histories: list[History] = []  # a recurrent layer has these instead
        self.seen = 0
        self.least_columns = 0  # that a crop can leave, now that a window has moved on

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        """Rows are made by the first update."""

    def update(self, keys: Tensor, values: Tensor, segments: Segments) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Append a flat run of keys and values, and return each row's whole history."""
        parts = (keys, values, segments.token_columns() + self.seen)
        new = [Slots(*row) for row in zip(*(part.split(segments.lengths) for part in parts))]
        if self.rows:
            new = [Slots(*map(torch.cat, zip(old, row))) if len(row.keys) else old for old, row in zip(self.rows, new)]
        self.rows = new
        return [row.keys for row in new], [row.values for row in new]

    def attend(self, q: Tensor, new: KeysValues | None, segments: Segments, attention: Attention) -> Tensor:
        if new and attention.spec.window:
            self._slide(attention.spec.window)
        if new:
            self.update(*new, segments)
        keys, values, _ = zip(*self.rows)
        return attention.attend_by_document(q.split(segments.lengths), keys, values)

    def _slide(self, window: int) -> None:
        kept = window + RECENT_TOKENS
        for index, row in enumerate(self.rows):
            if len(row.keys) > kept + RECENT_TOKENS:  # not at every token, since this waits for the device
                self.rows[index] = Slots(*(part[-kept:] for part in row))
                self.least_columns = max(self.least_columns, int(row.columns[-RECENT_TOKENS]))

    def keep_columns(self, columns: int, tokens: list[int]) -> None:
        """`tokens` is how many of those columns are no padding, in each row."""
        self.seen, self.histories = columns, [history.cut(count) for history, count in zip(self.histories, tokens)]
        self.rows = [Slots(*(part[: int((row.columns < columns).sum())] for part in row)) for row in self.rows]

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.seen + query_length, 0


class BypathCache(Cache):
    def __init__(self, config: BypathConfig) -> None:
        super().__init__(layers=[LayerCache() for _ in range(config.num_hidden_layers)])
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.valid: Tensor | None = None  # [rows, columns] the mask so far
        self.plan: AnyPlan | None = None

    @property
    def batch_size(self) -> int:
        return -1 if self.valid is None else len(self.valid)

    def token_counts(self) -> Tensor | None:
        """[rows] how many real tokens each has seen."""
        return None if self.valid is None else self.valid.sum(1)

    def slot_counts(self) -> list[list[int]]:
        """For each layer, how many tokens of each row it holds."""
        return [[len(row.keys) for row in layer.rows] or [0] * self.batch_size for layer in self.layers]

    def advance(self, valid: Tensor, plan: AnyPlan | None) -> None:
        """Record a finished forward over the columns of `valid`."""
        self.valid = valid if self.valid is None else torch.cat([self.valid, valid], 1)
        self.plan = plan
        for layer in self.layers:
            layer.seen += valid.shape[1]

    def crop(self, tokens_to_remove: int) -> None:
        """`crop(-n)` forgets the last n columns, and with them a plan that read any."""
        if tokens_to_remove > 0:
            raise UsageError(f"crop takes a negative count, such as crop(-{tokens_to_remove}).")
        columns = self.get_seq_length() + int(tokens_to_remove)
        if self.valid is None or columns <= 0:
            self.reset()
        elif tokens_to_remove:
            tokens = self.valid[:, :columns].sum(1).tolist()
            cuts = (pair for layer in self.layers for pair in zip(layer.histories, tokens))
            is_behind_window = any(columns < layer.least_columns for layer in self.layers)
            if is_behind_window or not all(history.can_resume(count) for history, count in cuts):
                raise UsageError(
                    f"Recurrent and windowed layers can go back only {RECENT_TOKENS} tokens. Reset the cache instead."
                )
            self.valid = self.valid[:, :columns]
            for layer in self.layers:
                layer.keep_columns(columns, tokens)
            if self.plan is not None and (self.valid.sum(1) < self.plan.prefix).any():
                self.plan = None

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.valid is None:
            return
        chosen = torch.arange(len(self.valid))[torch.as_tensor(indices).cpu()]
        self.valid = self.valid[chosen]
        self.plan = None if self.plan is None else self.plan.take(chosen)
        for layer in self.layers:
            layer.rows = [layer.rows[row] for row in chosen.tolist()] if layer.rows else []
            layer.histories = [layer.histories[row] for row in chosen.tolist()] if layer.histories else []

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))
