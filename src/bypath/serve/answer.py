"""One request's answer, whole or as server-sent events. If the client leaves, its choices are cancelled."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bypath.engine.request import Scoring
from bypath.engine.runtime import Runtime
from bypath.engine.text import Delta, TextGeneration
from bypath.serve.forms import Form, Json
from bypath.serve.jobs import Job, Jobs
from bypath.serve.metrics import Metrics
from bypath.serve.page import answer_routes
from bypath.serve.protocol import SamplingRequest
from bypath.serve.refusals import failure_of
from bypath.serve.sending import send_event, send_json

EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(eq=False, repr=False)
class Answer(Response):
    request: SamplingRequest
    choices: list[TextGeneration]
    form: Form
    runtime: Runtime
    jobs: Jobs
    metrics: Metrics
    scorings: Sequence[Scoring] = ()  # these run first, and the choices then find their prompts in the prefix cache

    def __post_init__(self) -> None:
        super().__init__()
        self.job = Job(self.choices, self.request.stream)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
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
                await (self._stream(send) if self.job.streams else self._whole(send))
            finally:
                self.metrics.record(self.choices, self.request.n, self._compute())

    async def _whole(self, send: Send) -> None:
        await self.job.finished()
        choices = (
            self._choice(index, choice.pop_deltas(), choice.finish_reason, first=True)
            for index, choice in enumerate(self.choices)
        )
        body = self.form.body(choices, streams=False) | {"usage": self._usage(), "compute": self._compute()}
        await send_json(send, body)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        async with aclosing(self._chunks()) as chunks:
            async for chunk in chunks:
                await send_event(send, chunk)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        counts = self.request.stream_options.include_usage

        def chunk(index: int, deltas: list[Delta], reason: str | None = None, first: bool = False) -> Json:
            body = self.form.body([self._choice(index, deltas, reason, first)], streams=True)
            return body | {"usage": None} if counts else body

        unfinished = dict(enumerate(self.choices))
        for index in unfinished:
            yield chunk(index, [], first=True)
        while unfinished:
            await self.job.news.wait()
            self.job.news.clear()
            for index, choice in list(unfinished.items()):
                reason = choice.finish_reason  # read first: the engine sets it after the last delta
                if deltas := choice.pop_deltas():
                    yield chunk(index, deltas)
                if choice.error:
                    yield failure_of(choice.error).body()
                    return
                if reason:
                    del unfinished[index]
                    yield chunk(index, [], reason) | ({} if unfinished else {"compute": self._compute()})
        if counts:
            yield self.form.body([], streams=True) | {"usage": self._usage(), "compute": self._compute()}

    def _choice(self, index: int, deltas: list[Delta], reason: str | None, first: bool) -> Json:
        choice = self.form.choice(index, deltas, reason, self.job.streams, first)
        if reason and self.choices[index].routes:
            choice["routing"] = answer_routes(self.runtime, self.choices[index])
        return choice

    def _usage(self) -> Json:
        firsts = self.choices[:: self.request.n]
        read, made = sum(len(choice.prompt) for choice in firsts), sum(choice.predicted for choice in self.choices)
        details = {"cached_tokens": sum(choice.cached_tokens for choice in firsts)}
        counts = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        return counts | {"prompt_tokens_details": details}

    def _compute(self) -> Json:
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
