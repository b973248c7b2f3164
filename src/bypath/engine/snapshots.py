"""Where a sequence takes snapshots, so that a later prompt which starts alike can go on from there.

A recurrent layer cannot go back to an earlier token, and a sliding window lets old tokens go. The next turn of a chat
must go back all the same, since templates rewrite the last answer.
"""

from collections.abc import Collection

import numpy as np

from bypath.engine.backend import CacheCost
from bypath.engine.drafts import MOST_DRAFT_TOKENS
from bypath.engine.request import Request

CACHED_SHARE = 0.25  # of the budget: for the prefix cache's entries, and for one request's snapshots
SHORTEST_INTERVAL, LONGEST_INTERVAL = 64, 512  # in tokens, while there is memory to spare
GENERATION_PROMPT_TOKENS = 32  # a turn that ends this near a prompt's end is followed only by the assistant's opening
TURN_WEIGHT = 4  # prompts part at a turn's end far more often than elsewhere


class SnapshotPlanner:
    def __init__(self, cost: CacheCost) -> None:
        self.cost, self.interval = cost, SHORTEST_INTERVAL
        self.turn_end_ids: Collection[int] = ()
        # Snapshots should not outweigh the KV cache by more than they must.
        while self.interval < LONGEST_INTERVAL and cost.state_bytes > self.interval * cost.per_token:
            self.interval *= 2

    def most_bytes(self, tokens: int, cache_bytes: int) -> int:
        """Of the snapshots of one sequence with no turns."""
        wanted = self.cost.of_snapshots([*range(self.interval, tokens, self.interval), tokens - 1], tokens)
        return min(wanted, max(int(CACHED_SHARE * cache_bytes), self.cost.snapshot_bytes))

    def is_due(self, request: Request) -> bool:
        """At its start, and whenever its next step may pass the end of an interval."""
        return bool(self.cost.snapshot_bytes) and request.planned_intervals != self._horizon(request) // self.interval

    def plan(self, request: Request, room: int) -> None:
        """Choose its snapshots within `room` bytes. With too little, the intervals widen."""
        state, horizon = request.state, self._horizon(request)
        assert state is not None
        request.planned_intervals = horizon // self.interval
        turns, last = self._turn_ends(request.prompt), self.next_turns_start(request.prompt)
        later = {at for at in (*range(self.interval, horizon + 1, self.interval), *turns, last) if at > state.computed}
        state.keep_snapshots(self.thinned({*state.snapshots, *later}, request.prompt, horizon, room))

    def thinned(
        self, positions: Collection[int], prompt: list[int], length: int, room: int, least: int = 0
    ) -> list[int]:
        """The one whose loss leaves the shortest gap goes first, and the next turn's start goes last."""
        kept = np.array(sorted(positions), np.int64)
        weights = np.where(np.isin(kept, self._turn_ends(prompt)), TURN_WEIGHT, 1.0)
        weights[kept == self.next_turns_start(prompt)] = np.inf
        while len(kept) > least and self.cost.of_snapshots(kept.tolist(), length) > room:
            ends = np.concatenate([[0], kept, [length + 1]])
            weakest = ((ends[2:] - ends[:-2]) * weights).argmin()
            kept, weights = np.delete(kept, weakest), np.delete(weights, weakest)
        return kept.tolist()

    def next_turns_start(self, prompt: list[int] | np.ndarray) -> int:
        """Just before a chat's generation prompt; otherwise before the last token, which a repeat must run again."""
        ends = range(len(prompt) - 1, max(0, len(prompt) - GENERATION_PROMPT_TOKENS), -1)
        return next((end for end in ends if prompt[end - 1] in self.turn_end_ids), len(prompt) - 1)

    def _turn_ends(self, prompt: list[int]) -> list[int]:
        """Of several close together, only the last."""
        ends = np.flatnonzero(np.isin(prompt[:-1], list(self.turn_end_ids))) + 1
        return ends[np.diff(ends // (self.interval // TURN_WEIGHT), append=-1) != 0].tolist()

    def _horizon(self, request: Request) -> int:
        return min(len(request.tokens) + MOST_DRAFT_TOKENS, request.longest)
