"""A chat that remembers its turns, for as long as the context holds them."""

import logging
from bisect import bisect_left
from collections.abc import Generator

from bypath.checkpoint.messages import Message
from bypath.engine.encoder import ContextError
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams
from bypath.engine.text import TextGeneration

log = logging.getLogger("bypath")


class Conversation:
    def __init__(self, runtime: Runtime, params: SamplingParams, system: str | None = None) -> None:
        self.runtime, self.params, self.system = runtime, params, system
        self.turns: list[tuple[str, str]] = []  # each question with its answer

    def request(self, question: str) -> TextGeneration:
        """Old turns may leave to make room for the answer. A question that is refused changes nothing."""
        context = self.runtime.longest_request
        room = context - min(self.params.max_new_tokens, context // 2)
        dropped = 0
        if self.turns and self._length(question, 0) > room:
            # Any drop makes the prefix cache useless, so half goes at once and the next turns need none.
            fitting = range(len(self.turns))
            dropped = bisect_left(fitting, True, key=lambda count: self._length(question, count) <= room // 2)
        prompt = self._prompt(question, dropped)
        if len(prompt) >= context:
            raise ContextError(
                f"The message has {len(prompt):,} tokens, and the context holds {context:,}. Shorten it."
            )
        (request,) = self.runtime.text_generations(prompt, self.params.cut_to(context - len(prompt)))
        if dropped:
            log.info(f"The context is full, so the oldest {dropped} of {len(self.turns)} turns are forgotten.")
            del self.turns[:dropped]
        return request

    def answer(self, question: str, request: TextGeneration) -> Generator[str, None, None]:
        """An answer that is stopped early is remembered as far as it went."""
        answer = ""
        try:
            with self.runtime.submitted([request]):
                for delta in self.runtime.deltas(request):
                    answer += delta.text
                    yield delta.text
        finally:
            if answer or request.usage:
                self.turns.append((question, answer))

    def _prompt(self, question: str, dropped: int) -> list[int]:
        messages: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        for asked, answered in self.turns[dropped:]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return self.runtime.encoder.chat([*messages, {"role": "user", "content": question}])

    def _length(self, question: str, dropped: int) -> int:
        try:
            return len(self._prompt(question, dropped))
        except ContextError:
            return self.runtime.context
