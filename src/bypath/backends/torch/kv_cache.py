"""A paged KV cache. Each layer has a pool of pages, and a sequence has a page table in it.

Layers that every token runs have the same lengths, so they share one table and the index tensors made from it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bypath.model.devices import to_device
from bypath.model.mixer.attention import Attention, KeysValues
from bypath.model.segments import Segments

PAGE_SLOTS = 16
GROWTH = 1.25
GONE = -1  # in a page table, for a page that a window has left behind


class PageTable:
    def __init__(self) -> None:
        self.pages: list[int] = []
        self.length = 0  # in slots


class PagePool:
    """The keys and values of the layers that share page tables."""

    def __init__(self, layers: list[int], like: Tensor, window: int | None = None) -> None:
        """`like` is an empty [2, 0, kv_heads, head_dim], of the right type and on the right device."""
        self.stored = dict.fromkeys(layers, like)  # by layer: [keys | values, slots, kv_heads, head_dim]
        self.device, self.window, self._pages = like.device, window, 0
        self._free: list[int] = []

    def resize(self, table: PageTable, length: int) -> None:
        pages = -(-length // PAGE_SLOTS)
        table.pages, spare, table.length = table.pages[:pages], table.pages[pages:], length
        self._free += [page for page in spare if page != GONE]
        table.pages += self._take(pages - len(table.pages))

    def can_resume(self, table: PageTable, length: int) -> bool:
        return all(table.pages[index] != GONE for index in self._window_pages(length))

    def slide(self, table: PageTable, lengths: Iterable[int]) -> None:
        """Keep only the pages that a window needs, to go on from any of these lengths."""
        if self.window:
            needed = {index for length in lengths for index in self._window_pages(length)}
            for index, page in enumerate(table.pages):
                if page != GONE and index not in needed:
                    self._free.append(page)
                    table.pages[index] = GONE

    def slots(self, tables: Sequence[PageTable]) -> Tensor:
        """[tables, the longest's length], on the host. Past its own length, a row repeats its last slot."""
        width = max(len(table.pages) for table in tables)
        pages = torch.tensor([table.pages + [0] * (width - len(table.pages)) for table in tables], dtype=torch.int64)
        lengths = torch.tensor([table.length for table in tables])
        places = torch.arange(int(lengths.max())).minimum(lengths[:, None] - 1)
        return pages.gather(1, places // PAGE_SLOTS) * PAGE_SLOTS + places % PAGE_SLOTS

    def copy(self, source: PageTable, target: PageTable, length: int) -> None:
        """`target` must be empty."""
        pages = source.pages[: -(-length // PAGE_SLOTS)]
        taken = self._take(len(held := [page for page in pages if page != GONE]))
        copies = dict(zip(held, taken))
        target.pages, target.length = [copies.get(page, GONE) for page in pages], length
        theirs, ours = torch.tensor([held, taken], dtype=torch.int64, device=self.device)
        for stored in self.stored.values():
            paged = stored.unflatten(1, (self._pages, PAGE_SLOTS))
            paged[:, ours] = paged[:, theirs]

    def _window_pages(self, length: int) -> range:
        """Those of a table that the token after this many reads."""
        first = max(0, length - self.window + 1) if self.window else length
        return range(first // PAGE_SLOTS, -(-length // PAGE_SLOTS))

    def _take(self, count: int) -> list[int]:
        if (missing := count - len(self._free)) > 0:
            self._grow(max(self._pages + missing, int(self._pages * GROWTH)))
        return [self._free.pop() for _ in range(count)]

    def _grow(self, pages: int) -> None:
        for layer, stored in self.stored.items():  # one at a time, so that memory never holds all of them twice
            self.stored[layer] = F.pad(stored, (0, 0, 0, 0, 0, max(0, pages * PAGE_SLOTS - stored.shape[1])))
        self._pages, before = pages, self._pages
        self._free += range(before, pages)


class _Indices(NamedTuple):
    written: Tensor  # [tokens] the slot of each new token
    decoding: Tensor | None  # the tokens that are alone in their chunk
    decoding_slots: Tensor | None  # [those, longest]
    visible: Tensor | None  # the same shape; None if all are equally long
    prefills: list[tuple[slice, Tensor]]  # each longer chunk's tokens, and the slots that they see


class StepCache:
    """A pool as one step sees it. The first layer to use it extends the tables, for all the layers that share them."""

    def __init__(self, pool: PagePool, tables: list[PageTable]) -> None:
        self.pool, self._tables = pool, tables
        self._indices: _Indices | None = None

    def indices(self, lengths: list[int]) -> _Indices:
        if self._indices is None:
            self._indices = self._extend(lengths)
        return self._indices

    def _extend(self, lengths: list[int]) -> _Indices:
        def on_device(tensor: Tensor) -> Tensor:
            return to_device(tensor, self.pool.device)

        counts, tables = zip(*((count, table) for count, table in zip(lengths, self._tables) if count))
        for count, table in zip(counts, tables):
            self.pool.resize(table, table.length + count)
        slots, ends = self.pool.slots(tables), torch.tensor(counts).cumsum(0)
        written = torch.cat(
            [row[table.length - count : table.length] for row, table, count in zip(slots, tables, counts)]
        )
        window = self.pool.window or slots.shape[1]
        prefills = [
            (slice(end - count, end), on_device(row[max(0, table.length - count - window + 1) : table.length]))
            for row, table, count, end in zip(slots, tables, counts, ends.tolist())
            if count > 1
        ]
        if not (rows := [row for row, count in enumerate(counts) if count == 1]):
            return _Indices(on_device(written), None, None, None, prefills)
        held = torch.tensor([tables[row].length for row in rows])
        places = (held - window).clamp(min=0)[:, None] + torch.arange(min(window, int(held.max())))
        visible = places < held[:, None]
        decoding = (on_device(ends[rows] - 1), on_device(slots[rows].gather(1, places)))
        return _Indices(on_device(written), *decoding, None if visible.all() else on_device(visible), prefills)


class LayerCache(NamedTuple):
    """The model's `KvCache`, for one layer and one step."""

    step: StepCache
    layer: int

    def attend(self, q: Tensor, new: KeysValues | None, segments: Segments, attention: Attention) -> Tensor:
        indices = self.step.indices(segments.lengths)
        stored = self.step.pool.stored[self.layer]
        if new:
            stored[:, indices.written] = torch.stack(new)
        mixed = torch.empty_like(q)
        for tokens, slots in indices.prefills:
            mixed[tokens] = attention.attend(q[None, tokens], *stored[:, None, slots])[0]
        if indices.decoding is not None:  # all decoding requests in one call
            keys, values = stored[:, indices.decoding_slots]
            mixed[indices.decoding] = attention.decode(q[indices.decoding], keys, values, indices.visible)
        return mixed
