"""One request's answer, whole or as server-sent events. If the client leaves, its replies are cancelled."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from bypath.engine.reply import Delta, Reply
from bypath.engine.runtime import Runtime
from bypath.serve.driver import FAILED, Driver, Job
from bypath.serve.forms import Form, Json
from bypath.serve.metrics import Metrics
from bypath.serve.protocol import Asked
from bypath.serve.refusals import failure, json_response

EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answer(Response):
    def __init__(
        self, asked: Asked, replies: list[Reply], form: Form, runtime: Runtime, driver: Driver, metrics: Metrics
    ) -> None:
        super().__init__()
        self.asked, self.job, self.form = asked, Job(replies, asked.stream), form
        self.runtime, self.driver, self.metrics = runtime, driver, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.driver.submitted(self.job):
            answering = asyncio.create_task(
                self._stream(send) if self.job.streams else self._whole(scope, receive, send)
            )
            leaving = asyncio.create_task(_disconnect(receive))
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    answering.result()
            finally:
                answering.cancel()
                leaving.cancel()
                self.metrics.record(self.job.replies, self.asked.n, self._compute())

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.job.news.wait()
        replies = self.job.replies
        if any(reply.finish_reason == FAILED for reply in replies):
            return await failure().response()(scope, receive, send)
        choices = [
            self.form.choice(index, _taken(reply), reply.finish_reason, streams=False, first=True)
            for index, reply in enumerate(replies)
        ]
        body = self.form.body(choices, streams=False) | {"usage": self._usage(), "compute": self._compute()}
        await json_response(body)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        async with aclosing(self._chunks()) as chunks:
            async for chunk in chunks:
                event = f"data: {json.dumps(chunk)}\n\n".encode()
                await send({"type": "http.response.body", "body": event, "more_body": True})
                await asyncio.sleep(0)  # so that a lost connection is noticed before the next write
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _chunks(self) -> AsyncGenerator[Json, None]:
        counts = self.asked.stream_options.include_usage

        def chunk(index: int, deltas: list[Delta], reason: str | None = None, first: bool = False) -> Json:
            body = self.form.body([self.form.choice(index, deltas, reason, True, first)], streams=True)
            return body | {"usage": None} if counts else body

        unfinished = dict(enumerate(self.job.replies))
        for index in unfinished:
            yield chunk(index, [], first=True)
        while unfinished:
            await self.job.news.wait()
            self.job.news.clear()
            for index, reply in list(unfinished.items()):
                reason = reply.finish_reason  # read first: the engine sets it after the last delta
                if deltas := _taken(reply):
                    yield chunk(index, deltas)
                if reason == FAILED:
                    yield failure().body()
                    return
                if reason:
                    del unfinished[index]
                    yield chunk(index, [], reason) | ({} if unfinished else {"compute": self._compute()})
        if counts:
            yield self.form.body([], streams=True) | {"usage": self._usage(), "compute": self._compute()}

    def _usage(self) -> Json:
        firsts = self.job.replies[:: self.asked.n]
        read, made = sum(len(reply.prompt) for reply in firsts), sum(reply.predicted for reply in self.job.replies)
        details = {"cached_tokens": sum(reply.reused for reply in firsts)}
        counts = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        return counts | {"prompt_tokens_details": details}

    def _compute(self) -> Json:
        """Of the replies that ran to their end."""
        sums = Counter[str]()
        for reply in self.job.replies:
            if reply.ran:
                sums.update(self.runtime.usage(reply))
        return {**sums, "skipped_share": 1 - sums["flops"] / sums["dense_flops"]} if sums else {}


def _taken(reply: Reply) -> list[Delta]:
    return [reply.deltas.popleft() for _ in range(len(reply.deltas))]


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
