"""A chat that remembers its turns, for as long as the context holds them."""

from bisect import bisect_left
from collections.abc import Generator
from dataclasses import replace
from functools import cache, partial

from bypath.checkpoint.messages import Message
from bypath.engine.encoder import ContextError
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams
from bypath.engine.text import Delta, TextGeneration
from bypath.errors import log


class Conversation:
    def __init__(
        self, runtime: Runtime, params: SamplingParams, system: str | None = None, think: bool | None = None
    ) -> None:
        self.runtime, self.params, self.system, self.think = runtime, params, system, think
        self.turns: list[tuple[str, str]] = []  # each question with its answer
        self._planned: str | None = None

    def request(self, question: str) -> TextGeneration:
        """Old turns may leave to make room for the answer. A question that is refused changes nothing."""
        context = self.runtime.longest_request
        room = context - min(self.params.max_new_tokens, context // 2)
        prompt = cache(partial(self._prompt, question))

        def fits(dropped: int, tokens: int) -> bool:
            try:
                return len(prompt(dropped)) <= tokens
            except ContextError:
                return False

        dropped = 0
        if self.turns and not fits(0, room):
            # Any drop makes the prefix cache useless, so half goes at once and the next turns need none.
            dropped = bisect_left(range(len(self.turns)), True, key=lambda count: fits(count, room // 2))
        if len(ids := prompt(dropped)) >= context:
            raise ContextError(f"The message has {len(ids):,} tokens, and the context holds {context:,}. Shorten it.")
        params = replace(self.params, expert=self._planned) if self.turns and self._planned else self.params
        (request,) = self.runtime.text_generations(ids, params.cut_to(context - len(ids)), None, True)
        if request.expert.is_planned:  # it stays, even once the first turn is forgotten
            self._planned = request.expert.name
        if dropped:
            log.info(f"The context is full, so the oldest {dropped} of {len(self.turns)} turns are forgotten.")
            del self.turns[:dropped]
        return request

    def answer(self, question: str, request: TextGeneration) -> Generator[Delta, None, None]:
        """An answer that is stopped early is remembered as far as it went. Its reasoning is not."""
        answer = ""
        try:
            with self.runtime.submitted([request]):
                for delta in self.runtime.deltas(request):
                    answer += delta.text
                    yield delta
        finally:
            if answer or request.usage:
                self.turns.append((question, answer))

    def _prompt(self, question: str, dropped: int) -> list[int]:
        messages: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        for asked, answered in self.turns[dropped:]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return self.runtime.encoder.chat([*messages, {"role": "user", "content": question}], think=self.think)
