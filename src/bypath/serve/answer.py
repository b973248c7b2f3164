"""One request's answer, whole or as server-sent events. If the client leaves, its choices are cancelled."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bypath.engine.chat import ChatGeneration
from bypath.engine.request import Scoring
from bypath.engine.runtime import Runtime
from bypath.engine.text import Delta, TextGeneration
from bypath.serve.forms import Json
from bypath.serve.jobs import Job, Jobs
from bypath.serve.metrics import Metrics
from bypath.serve.protocol import SamplingRequest
from bypath.serve.refusals import Refusal, failure_of
from bypath.serve.sending import send_event, send_json

EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
KEEP_ALIVE_SECONDS = 5  # clients and proxies give up on a stream that is silent for long
Update = tuple[int, list[Delta], str | None]  # a choice's index, its new deltas, and its reason to finish


class Counts(NamedTuple):
    """Of tokens. The second is a part of the first, and the last of the third."""

    prompt: int
    cached: int
    generated: int
    reasoning: int


class Services(NamedTuple):
    model: str
    runtime: Runtime
    jobs: Jobs
    metrics: Metrics

    def model_of(self, choices: Sequence[TextGeneration]) -> str:
        """The adapter that runs them, if the server lists it and all have the same."""
        names = {choice.expert.name for choice in choices}
        return str(names.pop()) if len(names) == 1 and names <= {*self.runtime.adapters.names} else self.model


class Answer(Response):
    """A subclass has one API's bodies and events."""

    names_events = True  # by their type
    ending = b""

    def __init__(
        self,
        services: Services,
        request: SamplingRequest,
        choices: list[TextGeneration],
        scorings: Sequence[Scoring] = (),
    ) -> None:
        """The `scorings` run first, and the choices then find their prompts in the prefix cache."""
        super().__init__()
        (_, self.runtime, self.jobs, self.metrics), self.request = services, request
        self.model = services.model_of(choices)
        self.choices, self.scorings, self.job = choices, scorings, Job(choices, request.stream)

    def whole(self) -> Json:
        raise NotImplementedError

    def first_events(self) -> Iterable[Json]:
        raise NotImplementedError

    def events(self, update: Update, is_last: bool) -> Iterable[Json]:
        raise NotImplementedError

    def error_event(self, refusal: Refusal) -> Json:
        raise NotImplementedError

    def keep_alive(self) -> Json | None:
        """None for a comment."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["counts"] = self.counts  # for the log
        answering = asyncio.create_task(self._answer(send))
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, send: Send) -> None:
        if self.scorings:
            with self.jobs.submitted(scoring := Job(self.scorings, streams=False)):
                await scoring.finished()
        with self.jobs.submitted(self.job):
            try:
                if self.job.streams:
                    await self._stream(send)
                else:
                    await self.job.finished()
                    await send_json(send, self.whole())
            finally:
                self.metrics.record(self.choices, self.request.n, self.compute())

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        async with aclosing(self._all_events()) as events:
            async for event in events:
                if event is None:
                    await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
                else:
                    await send_event(send, event, event["type"] if self.names_events else "")
        await send({"type": "http.response.body", "body": self.ending})

    async def _all_events(self) -> AsyncGenerator[Json | None, None]:
        unfinished, sent_at = dict(enumerate(self.choices)), time.monotonic()
        for event in self.first_events():
            yield event
        while unfinished:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.job.news.wait(), KEEP_ALIVE_SECONDS)
            self.job.news.clear()
            for index, choice in list(unfinished.items()):
                reason = choice.finish_reason  # read first: the engine sets it after the last delta
                deltas = choice.pop_deltas()
                if reason:
                    del unfinished[index]
                for event in self.events(
                    (index, deltas, None if choice.error else reason), not unfinished and not choice.error
                ):
                    sent_at = time.monotonic()
                    yield event
                if choice.error:
                    yield self.error_event(failure_of(choice.error))
                    return
            if unfinished and time.monotonic() - sent_at >= KEEP_ALIVE_SECONDS:
                sent_at = time.monotonic()
                yield self.keep_alive()

    def counts(self) -> Counts:
        firsts = self.choices[:: self.request.n]
        return Counts(
            prompt=sum(len(choice.prompt) for choice in firsts),
            cached=sum(choice.cached_tokens for choice in firsts),
            generated=sum(choice.predicted for choice in self.choices),
            reasoning=sum(choice.reasoning_tokens for choice in self.choices if isinstance(choice, ChatGeneration)),
        )

    def compute(self) -> Json:
        """Of the choices that ran to their end."""
        sums = Counter[str]()
        for choice in self.choices:
            if choice.usage:
                sums.update(self.runtime.usage(choice))
        if not sums:
            return {}
        shares = {"skipped_share": sums["dense_flops"], "saved_share": sums["twin_flops"]}
        return {**sums, **{name: 1 - sums["flops"] / flops for name, flops in shares.items()}}


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
