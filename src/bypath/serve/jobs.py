"""The HTTP requests under way: a limit on their number, and waking each on the event loop when it has news."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from bypath.engine.background import Background
from bypath.engine.request import Request
from bypath.engine.runtime import Runtime
from bypath.engine.saved_prefixes import SavedPrefixes
from bypath.engine.text import TextGeneration
from bypath.serve.refusals import Refusal, failure_of


@dataclass(eq=False)
class Job:
    """The choices of one HTTP request."""

    choices: Sequence[Request]
    streams: bool
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def has_news(self) -> bool:
        if self.streams:
            has_text = any(isinstance(choice, TextGeneration) and choice.has_deltas for choice in self.choices)
            return has_text or any(choice.finish_reason for choice in self.choices)
        return all(choice.finish_reason for choice in self.choices)

    async def finished(self) -> None:
        """For a job that does not stream."""
        await self.news.wait()
        if error := next((choice.error for choice in self.choices if choice.error), None):
            raise failure_of(error)


class Jobs:
    def __init__(self, runtime: Runtime, most_queued: int, saved: SavedPrefixes | None = None) -> None:
        self.engine, self.most_queued = Background(runtime, saved), most_queued
        self._jobs: set[Job] = set()  # only the event loop changes it

    @contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()

        def announce() -> None:
            if jobs := [job for job in list(self._jobs) if job.has_news()]:
                loop.call_soon_threadsafe(_wake, jobs)

        with self.engine.running(announce):
            yield

    @contextmanager
    def submitted(self, job: Job) -> Iterator[None]:
        """Whatever is unfinished when the block ends is cancelled."""
        unfinished = sum(not choice.finish_reason for each in self._jobs for choice in each.choices)
        if unfinished + len(job.choices) > self.most_queued:
            raise Refusal(429, f"The queue of {self.most_queued} is full. Try again shortly.", code="queue_full")
        self._jobs.add(job)
        try:
            with self.engine.submitted(job.choices):
                yield
        finally:
            self._jobs.remove(job)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.news.set()
