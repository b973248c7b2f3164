"""From a padded or packed batch to documents.

Inside the decoder the valid tokens lie in one flat run, document after document, so padding is never computed.
With no mask and no positions, each row is one document, and nothing is read back from the device.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bypath.model.devices import to_device

FIRST, PROMPT, RESPONSE = range(3)


@dataclass(frozen=True)
class Segments:
    rows: int
    columns: int
    lengths: list[int]  # tokens in each document; a row that is all padding is one empty document
    places: Tensor | None  # [tokens] row * columns + column; None when the batch is whole
    positions: Tensor  # [tokens] for the rotation
    roles: Tensor | None = None  # [tokens] FIRST, PROMPT or RESPONSE, on the host; only a converted model asks

    @classmethod
    def of_batch(
        cls, embeds: Tensor, valid: Tensor | None, position_ids: Tensor | None, cached: Tensor | None = None
    ) -> Self:
        """`cached` counts each row's earlier tokens. A position that does not rise starts a new document."""
        rows, columns, _ = embeds.shape
        if position_ids is not None:
            positions = position_ids.expand(rows, columns)
        else:
            ranks = torch.arange(columns, device=embeds.device) if valid is None else valid.cumsum(1) - 1
            positions = ranks.expand(rows, columns) + (0 if cached is None else cached[:, None])
        if valid is None and position_ids is None:
            return cls(rows, columns, [columns] * rows, None, positions.flatten())

        kept = positions if valid is None else positions[valid].split(valid.sum(1).tolist())
        lengths = [length for row in kept for length in _document_lengths(row)]
        places = None if valid is None else valid.flatten().nonzero()[:, 0]
        return cls(rows, columns, lengths, places, torch.cat(list(kept)))

    @property
    def is_packed(self) -> bool:
        return len(self.lengths) > self.rows

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Accelerate calls this for a block that a device_map has put on another device."""
        places = None if self.places is None else self.places.to(device)
        return replace(self, places=places, positions=self.positions.to(device))

    def flatten(self, grid: Tensor) -> Tensor:
        """[rows, columns, ...] -> [tokens, ...]"""
        flat = grid.flatten(0, 1)
        return flat if self.places is None else flat[self.places]

    def unflatten(self, flat: Tensor, fill: int = 0) -> Tensor:
        """[tokens, ...] -> [rows, columns, ...], with `fill` at the padding."""
        if self.places is not None:
            flat = flat.new_full((self.rows * self.columns, *flat.shape[1:]), fill).index_copy(0, self.places, flat)
        return flat.unflatten(0, (self.rows, self.columns))

    def select(self, kept: Tensor, lengths: list[int]) -> Self:
        """Only the tokens numbered in `kept`, which rises, and has `lengths` tokens in each document."""
        roles = None if self.roles is None else self.roles[kept.cpu()]
        kept = to_device(kept, self.positions.device)
        places = kept if self.places is None else self.places[kept]
        return replace(self, lengths=lengths, places=places, positions=self.positions[kept], roles=roles)

    def with_prompts(self, prefix: Tensor, cached: Tensor | None) -> Self:
        """Each document's prompt is its first `prefix` tokens, of which `cached` came in earlier calls."""
        documents = self.documents()
        ranks = self.ranks() + (0 if cached is None else cached[documents])
        return replace(self, roles=torch.where(ranks < prefix[documents], ranks.clamp(max=PROMPT), RESPONSE).cpu())

    def token_columns(self) -> Tensor:
        places = torch.arange(len(self.positions), device=self.positions.device) if self.places is None else self.places
        return places % self.columns

    def sizes(self) -> Tensor:
        return torch.tensor(self.lengths, device=self.positions.device)

    def documents(self) -> Tensor:
        """[tokens] the number of each token's document."""
        return owners(self.lengths, self.positions.device)

    def ranks(self) -> Tensor:
        """[tokens] how many tokens of its document come before each."""
        sizes = self.sizes()
        return torch.arange(len(self.positions), device=sizes.device) - (sizes.cumsum(0) - sizes)[self.documents()]

    def sum_by_document(self, values: Tensor) -> Tensor:
        """[tokens, ...] -> [documents, ...]"""
        if is_uniform(self.lengths):
            return values.unflatten(0, (len(self.lengths), self.lengths[0])).sum(1)
        return torch.stack([document.sum(0) for document in values.split(self.lengths)])


def is_uniform(lengths: list[int]) -> bool:
    """Whether a flat run can be viewed as equal rows."""
    return min(lengths) == max(lengths) > 0


def owners(lengths: list[int], device: torch.device) -> Tensor:
    """For each token of a flat run, the number of the span that holds it."""
    if is_uniform(lengths):
        return torch.arange(sum(lengths), device=device) // lengths[0]
    return torch.repeat_interleave(torch.tensor(lengths, device=device), output_size=sum(lengths))


def _document_lengths(positions: Tensor) -> list[int]:
    starts = ((positions.diff() <= 0).nonzero()[:, 0] + 1).tolist()
    return [end - start for start, end in zip([0, *starts], [*starts, len(positions)])]
