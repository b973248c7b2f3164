"""The one thread that steps the engine, and the hand-over between it and the event loop."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bypath.engine.reply import Reply
from bypath.engine.scheduler import Scheduler
from bypath.serve.refusals import Refusal, log_failure

FAILED = "failed"


@dataclass(eq=False)
class Job:
    """The replies of one HTTP request."""

    replies: list[Reply]
    streams: bool
    news: asyncio.Event = field(default_factory=asyncio.Event)

    def has_news(self) -> bool:
        if self.streams:
            return any(reply.deltas or reply.finish_reason for reply in self.replies)
        return all(reply.finish_reason for reply in self.replies)


class Driver:
    def __init__(self, scheduler: Scheduler, most_queued: int) -> None:
        self.scheduler, self.most_queued = scheduler, most_queued
        self._jobs: set[Job] = set()  # only the event loop changes it
        self._work, self._stopped = threading.Event(), False

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._drive, args=(asyncio.get_running_loop(),), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopped = True
            self._work.set()
            thread.join()

    @contextmanager
    def submitted(self, job: Job) -> Iterator[None]:
        """Whatever is unfinished when the block ends is cancelled."""
        if self.unfinished() + len(job.replies) > self.most_queued:
            raise Refusal(429, f"The queue of {self.most_queued} is full. Try again shortly.", code="queue_full")
        self._jobs.add(job)
        self.scheduler.waiting.extend(job.replies)
        self._work.set()
        try:
            yield
        finally:
            self._jobs.remove(job)
            for reply in job.replies:
                reply.finish_reason = reply.finish_reason or "cancelled"

    def unfinished(self) -> int:
        return sum(not reply.finish_reason for job in list(self._jobs) for reply in job.replies)

    def _drive(self, loop: asyncio.AbstractEventLoop) -> None:
        scheduler = self.scheduler
        while self._work.wait() and not self._stopped:
            self._work.clear()
            while (scheduler.running or scheduler.waiting) and not self._stopped:
                try:
                    scheduler.step()
                except Exception as error:
                    log_failure(error)
                    for request in [scheduler.in_hand] if scheduler.in_hand else scheduler.running:
                        request.finish_reason = FAILED
                    scheduler.restart()  # the others are computed again, with the same result
                if jobs := [job for job in list(self._jobs) if job.has_news()]:
                    loop.call_soon_threadsafe(_wake, jobs)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.news.set()
