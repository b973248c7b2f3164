"""What the server counts, for Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from bypath.engine.reply import Reply
from bypath.engine.scheduler import Scheduler


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "bypath", "registry": self.registry}
        self.responses = Counter("responses", "HTTP responses.", ["status"], **ours)
        self.replies = Counter("replies", "Choices that ended.", ["reason"], **ours)
        self.tokens = Counter("tokens", "Tokens: prompt, cached (a part of those) and generated.", ["kind"], **ours)
        self.flops = Counter("flops", "Of finished choices: as routed, and as dense.", ["kind"], **ours)
        self.first_token = Histogram("first_token_seconds", "From a request to its first token.", **ours)
        Gauge("requests_running", "Choices in the batch.", **ours).set_function(lambda: len(scheduler.running))
        Gauge("requests_waiting", "Choices in the queue.", **ours).set_function(lambda: len(scheduler.waiting))

    def count_response(self, status: int) -> None:
        self.responses.labels(status).inc()

    def record(self, replies: list[Reply], per_prompt: int, compute: dict[str, float]) -> None:
        for reply in replies:
            self.replies.labels(reply.finish_reason or "cancelled").inc()
            self.tokens.labels("generated").inc(reply.predicted)
            if reply.predicted:
                self.first_token.observe(reply.first_at - reply.created_at)
        for reply in replies[::per_prompt]:
            self.tokens.labels("prompt").inc(len(reply.prompt))
            self.tokens.labels("cached").inc(reply.reused)
        self.flops.labels("routed").inc(compute.get("flops", 0))
        self.flops.labels("dense").inc(compute.get("dense_flops", 0))
