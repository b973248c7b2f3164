"""What the server counts, for Prometheus."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from bypath.engine.scheduler import Scheduler
from bypath.engine.text import TextGeneration


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "bypath", "registry": self.registry}
        self.responses = Counter("responses", "HTTP responses.", ["status"], **ours)
        self.choices = Counter("replies", "Choices that ended.", ["reason"], **ours)
        self.tokens = Counter("tokens", "Tokens: prompt, cached (a part of those) and generated.", ["kind"], **ours)
        self.flops = Counter(
            "flops", "Of finished choices: as routed, with nothing skipped (dense), and in the twin.", ["kind"], **ours
        )
        self.expert_loads = Counter("expert_loads", "Experts read from disk for finished choices.", **ours)
        self.expert_bytes = Counter("expert_bytes_read", "The bytes of those experts.", **ours)
        self.first_token = Histogram("first_token_seconds", "From a request to its first token.", **ours)
        Gauge("requests_running", "Choices in the batch.", **ours).set_function(lambda: len(scheduler.running))
        Gauge("requests_waiting", "Choices in the queue.", **ours).set_function(lambda: len(scheduler.waiting))

    def count_response(self, status: int) -> None:
        self.responses.labels(status).inc()

    def record(self, choices: list[TextGeneration], per_prompt: int, compute: dict[str, float]) -> None:
        for choice in choices:
            self.choices.labels(choice.finish_reason or "cancelled").inc()
            self.tokens.labels("generated").inc(choice.predicted)
            if choice.predicted:
                self.first_token.observe(choice.first_at - choice.created_at)
        for choice in choices[::per_prompt]:
            self.tokens.labels("prompt").inc(len(choice.prompt))
            self.tokens.labels("cached").inc(choice.cached_tokens)
        self.flops.labels("routed").inc(compute.get("flops", 0))
        self.flops.labels("dense").inc(compute.get("dense_flops", 0))
        self.flops.labels("twin").inc(compute.get("twin_flops", 0))
        self.expert_loads.inc(compute.get("expert_loads", 0))
        self.expert_bytes.inc(compute.get("expert_bytes_read", 0))
