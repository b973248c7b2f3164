"""Keeps the process within its limit while it runs, by giving the experts whatever memory is left over.

What is left is measured and not counted, so that a tokenizer, a server or the program around the engine counts too.
"""

import weakref
from collections.abc import Sequence as Items
from dataclasses import replace

from bypath.backends.cpu.budget import EXPERTS_SHARE, MARGIN_BYTES, Budget, state_slack
from bypath.backends.cpu.runner import Runner
from bypath.backends.cpu.sequence import Sequence, cache_cost, record_bytes
from bypath.backends.cpu.workspace import step_costs
from bypath.engine.backend import Chunk
from bypath.engine.snapshots import CACHED_SHARE
from bypath.machine import resident_memory

SMALL_STEP_TOKENS = 64  # after a longer step, the first one within this gives back the working memory


class Governor:
    def __init__(self, budget: Budget, runner: Runner) -> None:
        layout, self._budget, self._runner = runner.model.layout, budget, runner
        self._token_work, self._prediction_work = step_costs(layout, runner.threads)
        self._cost, self._slack = cache_cost(layout), state_slack(layout)
        # A step's work counts what its tokens add within windows, but unlike the rest of it, that is new at every step.
        self._token_work -= self._cost.window_token_bytes
        self._token_state, self._records = self._cost.per_token + record_bytes(layout), record_bytes(layout)
        self._tokens = self._predictions = 0  # the most that the working memory has been touched for
        self._copying = weakref.WeakSet[Sequence]()
        self._is_new, self._unused = True, 0
        runner.model.touch()

    def before_step(self, chunks: Items[Chunk]) -> None:
        tokens, predictions = sum(len(chunk.ids) for chunk in chunks), sum(chunk.predictions for chunk in chunks)
        if self._is_new:  # what the budget gave the program and it has not taken, a first JSON schema may yet take
            self._is_new, self._unused = False, max(0, self._budget.fixed_bytes - MARGIN_BYTES - resident_memory())
        # As a long prompt's KV cache grows, its steps shorten, and the first one's working memory no longer fits.
        is_shorter = max(tokens, SMALL_STEP_TOKENS) < self._tokens
        if is_shorter and (tokens <= SMALL_STEP_TOKENS or self._tokens > self.step_tokens()):
            self._runner.workspace.release()
            self._tokens = self._predictions = 0
        growth = tokens * self._token_state + len(chunks) * self._slack
        for state, ids, _ in chunks:
            growth += self._cost.fixed_bytes * (not state.computed)
            growth += self._cost.state_bytes * len(state.snapshots_before(state.computed + len(ids)))
        growth += max(0, tokens - self._tokens) * self._token_work
        growth += max(0, predictions - self._predictions) * self._prediction_work
        self._tokens, self._predictions = max(tokens, self._tokens), max(predictions, self._predictions)
        self._leave(growth)

    def before_copies(self, source: Sequence, state: Sequence, tokens: int) -> None:
        """A copied prefix becomes memory between steps."""
        snapshots = [at for at in source.snapshots if at <= tokens]
        windows = replace(self._cost, state_bytes=0).of_snapshots(snapshots, tokens)  # the rest of them is shared
        self._leave(self._cost.most(tokens) + windows + tokens * self._records + self._slack)
        self._copying.add(state)

    def before_take_over(self, tokens: int) -> None:
        """The KV cache changes hands, but the recurrent states and the tokens' routes are still copied."""
        self._leave(self._cost.fixed_bytes + tokens * self._records + self._slack)

    def step_tokens(self) -> int:
        """The longest step that fits now. A prompt within one step reads each expert once."""
        spare = self._spare() + self._tokens * self._token_work - self._budget.step_predictions * self._prediction_work
        spare -= int(CACHED_SHARE * self._budget.cache_bytes) * bool(self._cost.state_bytes)  # for the step's snapshots
        return int((1 - EXPERTS_SHARE) * spare) // (self._token_work + self._token_state)

    def _leave(self, growth: int) -> None:
        self._runner.experts.resize(min(self._budget.most_expert_bytes, self._spare() - growth))

    def _spare(self) -> int:
        """The bytes that the experts could have at this moment."""
        promised = self._unused + sum(state.nbytes for state in self._copying if state.copies)
        return self._budget.limit - MARGIN_BYTES - promised - resident_memory() + self._runner.experts.nbytes
