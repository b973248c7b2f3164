"""What recurrent mixers share: their projections, and a history from which a sequence can go back."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from bypath.config import BypathConfig
from bypath.model.context import Context
from bypath.spec import RecurrentSpec

RECENT_TOKENS = 64  # a sequence can always go back by this many
Scan = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # see RecurrentMixer.scan


class History(NamedTuple):
    """One sequence's, in one layer. It is never changed in place, so beams and cached prefixes may share it."""

    length: int = 0
    state: Tensor | None = None  # after all its tokens; None until it is worked out again from a snapshot
    # The states after some numbers of tokens: the `wanted` ones, and the last two multiples of RECENT_TOKENS.
    snapshots: Mapping[int, Tensor] = {}
    recent: tuple[Tensor, ...] = ()  # the scan's input for each of the latest tokens
    wanted: frozenset[int] = frozenset()

    def can_resume(self, tokens: int) -> bool:
        return tokens == self.length or self._base(tokens) >= min(tokens, self.length - len(self.recent))

    def cut(self, tokens: int) -> Self:
        """It must be able to resume there."""
        recent = self.recent[: max(0, len(self.recent) - self.length + tokens)]
        snapshots = {at: state for at, state in self.snapshots.items() if at <= tokens}
        return self if tokens == self.length else type(self)(tokens, None, snapshots, recent, self.wanted)

    def keeping(self, wanted: frozenset[int]) -> Self:
        own = (self._base(self.length), _oldest_recent(self.length), self.length - self.length % RECENT_TOKENS)
        snapshots = {at: state for at, state in self.snapshots.items() if at in wanted or at in own}
        return self._replace(snapshots=snapshots, wanted=wanted)

    def extended(self, inputs: Tensor, scan: Scan, start: Tensor) -> tuple[Tensor, Self]:
        """The scan's outputs for further inputs, and the history after them. `start` is the state before any token."""
        length, snapshots, state, outputs = self.length, dict(self.snapshots), self.state, []
        if state is None:
            base = self._base(length)
            state, since = snapshots.get(base, start), self.recent[len(self.recent) - (length - base) :]
            state = scan(torch.stack(since), state)[1] if since else state
        end = length + len(inputs)
        stops = {*self.wanted, _oldest_recent(end), end - end % RECENT_TOKENS}
        for stop in sorted(each for each in {*stops, end} if length < each <= end):
            output, state = scan(inputs[length - self.length : stop - self.length], state)
            outputs.append(output)
            length, snapshots = stop, snapshots | ({stop: state} if stop in stops else {})
        kept = end - _oldest_recent(end)
        recent = (*self.recent, *inputs[-kept:].clone())[-kept:]
        return torch.cat(outputs), type(self)(end, state, snapshots, recent).keeping(self.wanted)

    def _base(self, tokens: int) -> int:
        """The last snapshot up to there."""
        return max((at for at in self.snapshots if at <= tokens), default=0)


def _oldest_recent(length: int) -> int:
    return max(0, length - length % RECENT_TOKENS - RECENT_TOKENS)


class RecurrentMixer(nn.Module):
    """Its part of a cache has `histories`: a list with one for each document, in which it replaces them."""

    def __init__(self, config: BypathConfig, spec: RecurrentSpec) -> None:
        super().__init__()
        self.spec = spec
        for name, rows in spec.projections.items():
            setattr(self, name, nn.Linear(config.hidden_size, rows, spec.bias))
        self.out_proj = nn.Linear(spec.outputs, config.hidden_size, spec.bias)

    def scan(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From one document's next [tokens, inputs] and its [state_size], to [tokens, outputs] and the state after."""
        raise NotImplementedError

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected, cache = torch.cat([getattr(self, name)(x) for name in self.spec.projections], 1), context.cache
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
