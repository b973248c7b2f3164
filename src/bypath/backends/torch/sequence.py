"""One request's state on the torch backend: its page tables and histories, its plan, and a record of its routes."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bypath.backends.torch.kv_cache import PagePool, PageTable
from bypath.checkpoint.adapters.adapter import Adapter
from bypath.engine.backend import CacheCost
from bypath.engine.drafts import MOST_DRAFT_TOKENS
from bypath.model.ffn.neuron_pool import NeuronPlan
from bypath.model.ffn.token_moe import StickyPlan
from bypath.model.mixer.base import History
from bypath.model.planning import AnyPlan
from bypath.spec import ModelSpec, RecurrentSpec


class Sequence:
    adapter: Adapter | None = None

    def __init__(
        self,
        spec: ModelSpec,
        cost: CacheCost,
        pools: list[PagePool],
        plan: AnyPlan | None,
        prompt_length: int,
        longest: int,
        stickiness: float,
    ) -> None:
        self.copies: deque[Callable[[], None]] = deque()  # a device copies by itself, so none is ever left
        self.spec, self.plan, self.prompt_length, self.stickiness = spec, plan, prompt_length, stickiness
        self._cost, self.computed, self.snapshots = cost, 0, frozenset[int]()
        self.tables = {pool: PageTable() for pool in pools}
        recurrent = (
            at for at, each in enumerate(spec.layers) if isinstance(each.mixer, RecurrentSpec) and not each.dropped
        )
        self.histories = dict.fromkeys(recurrent, History())
        # Where a layer has a router: each token's score and whether it ran, or its experts and their weights.
        self.depth = {layer: torch.zeros(longest, 2) for layer in spec.routed_layers}
        self.choices = {layer: torch.zeros(longest, 2 * ffn.top_k) for layer, ffn in spec.ffns("token_moe").items()}
        self.sticky_plans: dict[int, StickyPlan] = {}
        self._replay_sticky_plans()

    @property
    def nbytes(self) -> int:
        ran = np.zeros(len(self.spec.layers), np.int64)
        ran[list(self.histories)] = self.computed
        for pool, table in self.tables.items():
            ran[list(pool.stored)] = table.length
        return self._cost.of(ran) + self._cost.of_snapshots(self.snapshots, self.computed)

    def keep_snapshots(self, positions: Iterable[int]) -> None:
        self.snapshots = frozenset(at for at in positions if at > self.computed or at in self.snapshots)
        self.histories = {layer: history.keeping(self.snapshots) for layer, history in self.histories.items()}
        self.slide()

    def slide(self) -> None:
        """Free the pages that have left a window. A routed layer counts other tokens, and keeps them all."""
        recent = range(max(0, self.computed - MOST_DRAFT_TOKENS), self.computed + 1)
        for pool, table in self.tables.items():
            if min(pool.stored) not in self.depth:
                pool.slide(table, [*recent, *self.snapshots])

    def reachable(self, tokens: int) -> int:
        earlier = sorted((at for at in self.snapshots if at < tokens), reverse=True)
        return next(filter(self._can_resume, (tokens, *earlier)), 0)

    def ran(self, layer: int, tokens: int) -> int:
        """How many of the first `tokens` ran the layer."""
        if layer in self.depth:
            return int(self.depth[layer][:tokens, 1].sum())
        return 0 if self.spec.layers[layer].dropped else tokens

    def chosen(self, layer: int) -> tuple[Tensor, Tensor]:
        """[tokens, top_k] experts and weights."""
        experts, weights = self.choices[layer][: self.computed].chunk(2, 1)
        return experts.long(), weights

    def copy_prefix(self, source: Self, tokens: int) -> int:
        if source.stickiness or isinstance(source.plan, NeuronPlan):  # only its prompt ran under no plan
            tokens = min(tokens, source.prompt_length)
        elif self.plan and source.plan and not all(map(torch.equal, self.plan[:2], source.plan[:2])):
            return 0
        self._stand_at(source, tokens := source.reachable(tokens))
        for ours, theirs in ((self.depth, source.depth), (self.choices, source.choices)):
            for layer, record in ours.items():
                record[:tokens] = theirs[layer][:tokens]
        for pool, table in self.tables.items():
            pool.copy(source.tables[pool], table, self.ran(min(pool.stored), tokens))
        self._replay_sticky_plans()
        return tokens

    def truncate(self, tokens: int) -> None:
        planned = self.snapshots
        self._stand_at(self, self.reachable(min(tokens, self.computed)))
        self.keep_snapshots(planned)
        for pool, table in self.tables.items():
            pool.resize(table, self.ran(min(pool.stored), self.computed))
        self._replay_sticky_plans()

    def _can_resume(self, tokens: int) -> bool:
        windows = (pool.can_resume(table, self.ran(min(pool.stored), tokens)) for pool, table in self.tables.items())
        return all(windows) and all(history.can_resume(tokens) for history in self.histories.values())

    def _stand_at(self, source: Self, tokens: int) -> None:
        self.computed, self.snapshots = tokens, frozenset(at for at in source.snapshots if at <= tokens)
        self.histories = {layer: each.cut(tokens).keeping(self.snapshots) for layer, each in source.histories.items()}

    def _replay_sticky_plans(self) -> None:
        """A plan follows from the choices so far."""
        for layer, ffn in self.spec.ffns("token_moe").items() if self.stickiness else ():
            plan = StickyPlan(ffn, self.spec.plan_size(None), self.stickiness, self.prompt_length)
            self.sticky_plans[layer] = plan
            for experts, weights in zip(*self.chosen(layer)):
                plan.update(experts, weights)
