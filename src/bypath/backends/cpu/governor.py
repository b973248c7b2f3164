"""Keeps the process within its limit while it runs, by giving the experts whatever memory is left over.

What is left is measured and not counted, so that a tokenizer, a server or the program around the engine counts too.
"""

import weakref
from collections.abc import Sequence as Items

from bypath.backends.cpu.budget import EXPERTS_SHARE, MARGIN_BYTES, Budget, state_slack
from bypath.backends.cpu.runner import Runner
from bypath.backends.cpu.sequence import Sequence, cache_cost, record_bytes
from bypath.backends.cpu.workspace import step_costs
from bypath.engine.backend import Chunk
from bypath.machine import resident_memory

SMALL_STEP_TOKENS = 64  # after a longer step, the first one within this gives back the working memory


class Governor:
    def __init__(self, budget: Budget, runner: Runner) -> None:
        layout, self._budget, self._runner = runner.model.layout, budget, runner
        self._token_work, self._prediction_work = step_costs(layout, runner.threads)
        self._token_state, self._slack = cache_cost(layout).per_token + record_bytes(layout), state_slack(layout)
        self._fixed_state = cache_cost(layout).fixed_bytes
        self._tokens = self._predictions = 0  # the most that the working memory has been touched for
        self._copying = weakref.WeakSet[Sequence]()
        self._is_new, self._unused = True, 0
        runner.model.touch()

    def before_step(self, chunks: Items[Chunk]) -> None:
        tokens, predictions = sum(len(chunk.ids) for chunk in chunks), sum(chunk.predictions for chunk in chunks)
        if self._is_new:  # what the budget gave the program and it has not taken, a first JSON schema may yet take
            self._is_new, self._unused = False, max(0, self._budget.fixed_bytes - MARGIN_BYTES - resident_memory())
        if tokens <= SMALL_STEP_TOKENS < self._tokens:
            self._runner.workspace.release()
            self._tokens = self._predictions = 0
        growth = tokens * self._token_state + len(chunks) * self._slack
        growth += self._fixed_state * sum(not chunk.state.computed for chunk in chunks)
        growth += max(0, tokens - self._tokens) * self._token_work
        growth += max(0, predictions - self._predictions) * self._prediction_work
        self._tokens, self._predictions = max(tokens, self._tokens), max(predictions, self._predictions)
        self._leave(growth)

    def before_copies(self, state: Sequence, tokens: int) -> None:
        """A copied prefix becomes memory between steps."""
        self._leave(tokens * self._token_state + self._slack + self._fixed_state)
        self._copying.add(state)

    def step_tokens(self) -> int:
        """The longest step that fits now. A prompt within one step reads each expert once."""
        spare = self._spare() + self._tokens * self._token_work - self._budget.step_predictions * self._prediction_work
        return int((1 - EXPERTS_SHARE) * spare) // (self._token_work + self._token_state)

    def _leave(self, growth: int) -> None:
        self._runner.experts.resize(min(self._budget.most_expert_bytes, self._spare() - growth))

    def _spare(self) -> int:
        """The bytes that the experts could have at this moment."""
        promised = self._unused + sum(state.nbytes for state in self._copying if state.copies)
        return self._budget.limit - MARGIN_BYTES - promised - resident_memory() + self._runner.experts.nbytes
