"""The answers of /v1/chat/completions and /v1/completions, which may have several choices."""

from collections.abc import Iterable, Iterator
from typing import Any

from bypath.engine.text import Delta
from bypath.serve.answer import Answer, Update
from bypath.serve.forms import Form, Json
from bypath.serve.page import answer_routes
from bypath.serve.refusals import Refusal


class CompletionsAnswer(Answer):
    names_events, ending = False, b"data: [DONE]\n\n"

    def __init__(self, form: Form, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.form = form

    def whole(self) -> Json:
        choices = (
            self._choice(index, choice.pop_deltas(), choice.finish_reason, first=True)
            for index, choice in enumerate(self.choices)
        )
        return self.form.body(choices, streams=False) | {"usage": self._usage(), "compute": self.compute()}

    def first_events(self) -> Iterable[Json]:
        return (self._chunk(index, [], first=True) for index in range(len(self.choices)))

    def events(self, update: Update, is_last: bool) -> Iterator[Json]:
        index, deltas, reason = update
        if deltas:
            yield self._chunk(index, deltas)
        if reason:
            yield self._chunk(index, [], reason) | ({"compute": self.compute()} if is_last else {})
        if is_last and self.request.stream_options.include_usage:
            yield self.form.body([], streams=True) | {"usage": self._usage(), "compute": self.compute()}

    def error_event(self, refusal: Refusal) -> Json:
        return refusal.body()

    def _chunk(self, index: int, deltas: list[Delta], reason: str | None = None, first: bool = False) -> Json:
        body = self.form.body([self._choice(index, deltas, reason, first)], streams=True)
        return body | {"usage": None} if self.request.stream_options.include_usage else body

    def _choice(self, index: int, deltas: list[Delta], reason: str | None, first: bool) -> Json:
        choice = self.form.choice(index, deltas, reason, self.job.streams, first)
        if (expert := self.choices[index].expert).is_planned:  # each prompt of a request may get another
            choice["expert"] = expert.name
        if reason and self.choices[index].routes:
            choice["routing"] = answer_routes(self.runtime, self.choices[index])
        return choice

    def _usage(self) -> Json:
        read, cached, made, reasoning = self.counts()
        return {
            **{"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made},
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
