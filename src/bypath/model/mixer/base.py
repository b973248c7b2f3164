"""What recurrent mixers share: their projections, and a history from which a sequence can go back."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Context
from bypath.spec import SNAPSHOT_TOKENS, RecurrentSpec

Scan = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # see RecurrentMixer.scan


class History(NamedTuple):
    """One sequence's, in one layer. It is never changed in place, so beams and cached prefixes may share it."""

    length: int = 0
    state: Tensor | None = None  # after all its tokens; None until it is worked out again from a snapshot
    snapshots: tuple[Tensor, ...] = ()  # the states after 0, SNAPSHOT_TOKENS, twice as many tokens, and so on
    recent: tuple[Tensor, ...] = ()  # the scan's input for each of the latest tokens, from a snapshot on

    def reachable(self, tokens: int) -> int:
        """The most tokens, up to these, that it can go back to."""
        return tokens if tokens >= self.length - len(self.recent) else tokens - tokens % SNAPSHOT_TOKENS

    def cut(self, tokens: int) -> Self:
        """`tokens` must be reachable."""
        recent = self.recent[: max(0, len(self.recent) - self.length + tokens)]
        snapshots = self.snapshots[: tokens // SNAPSHOT_TOKENS + 1]
        return self if tokens == self.length else type(self)(tokens, None, snapshots, recent)

    def extended(self, inputs: Tensor, scan: Scan, start: Tensor) -> tuple[Tensor, Self]:
        """The scan's outputs for further inputs, and the history after them. `start` is the state before any token."""
        length, snapshots, state, outputs = self.length, self.snapshots or (start,), self.state, []
        if state is None:
            since = self.recent[len(self.recent) - length % SNAPSHOT_TOKENS :]
            state = scan(torch.stack(since), snapshots[-1])[1] if since else snapshots[-1]
        cuts = range(SNAPSHOT_TOKENS - length % SNAPSHOT_TOKENS, len(inputs), SNAPSHOT_TOKENS)
        for part in inputs.tensor_split(list(cuts)):
            output, state = scan(part, state)
            outputs.append(output)
            length += len(part)
            snapshots += () if length % SNAPSHOT_TOKENS else (state,)
        kept = SNAPSHOT_TOKENS + length % SNAPSHOT_TOKENS
        recent = (*self.recent, *inputs[-kept:].clone())[-kept:]
        return torch.cat(outputs), type(self)(length, state, snapshots, recent)


class RecurrentMixer(nn.Module):
    """Its part of a cache has `histories`: a list with one for each document, in which it replaces them."""

    def __init__(self, config: BypathConfig, spec: RecurrentSpec) -> None:
        super().__init__()
        self.spec = spec
        self.in_proj = nn.Linear(config.hidden_size, spec.inputs, spec.bias)
        self.out_proj = nn.Linear(spec.outputs, config.hidden_size, spec.bias)

    def scan(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From one document's next [tokens, inputs] and its [state_size], to [tokens, outputs] and the state after."""
        raise NotImplementedError

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected, cache = self.in_proj(x), context.cache
        start, outputs = projected.new_zeros(self.spec.state_size), []
        if not len(x):  # every weight must still get the gradient that other ranks wait for
            outputs.append(self.scan(projected.sum(0, keepdim=True), start)[0][:0])
        if cache is not None and not cache.histories:
            cache.histories += [History()] * len(context.segments.lengths)
        for document, inputs in enumerate(projected.split(context.segments.lengths)):
            if len(inputs) and cache is None:
                outputs.append(self.scan(inputs, start)[0])
            elif len(inputs):
                output, cache.histories[document] = cache.histories[document].extended(inputs, self.scan, start)
                outputs.append(output)
        return self.out_proj(torch.cat(outputs))
