"""What `/metrics` tells Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kilnlm.engine import Engine

SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5)]
# By the field of the engine's load.
COUNTERS = {
    "prompt_tokens": "Tokens of the prompts that have been started",
    "cached_tokens": "Prompt tokens that were found in the cache",
    "generated_tokens": "Tokens that have been drawn",
    "preemptions": "Times that a sequence gave its pages up to an older one",
    "drafted_tokens": "Tokens that were guessed ahead",
    "accepted_tokens": "Guessed tokens that were right",
}
GAUGES = {
    "running": ("requests_running", "Sequences in the batch"),
    "waiting": ("requests_waiting", "Sequences that wait for a place in the batch"),
    "pages": ("cache_pages", "The size of the cache"),
    "pages_in_use": ("cache_pages_in_use", "Pages that running sequences hold"),
    "pages_cached": ("cache_pages_filled", "Pages with tokens that a later prompt can share"),
}


class Metrics(Collector):
    """The engine is asked at each scrape, so a token costs nothing here."""

    def __init__(self, engine: Engine, queue_length: Callable[[], int]) -> None:
        self._engine = engine
        registry = self.registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        Gauge("kilnlm_queue_length", "Choices taken on and not yet sent", registry=registry).set_function(queue_length)
        self._requests = Counter("kilnlm_requests", "Finished requests", ["endpoint", "status"], registry=registry)
        self._duration = self._timer("request", "From arrival to the last byte, of requests that succeed")
        self.first_token = self._timer("first_token", "From arrival to a choice's first token")
        self.later_token = self._timer("later_token", "A choice's mean time between tokens")

    def count_request(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(f"/v1{path}", status).inc()
        if status == 200:
            self._duration.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load()
        for field, meaning in COUNTERS.items():
            yield CounterMetricFamily(f"kilnlm_{field}", meaning, getattr(load, field))
        for field, (name, meaning) in GAUGES.items():
            yield GaugeMetricFamily(f"kilnlm_{name}", meaning, getattr(load, field))

    def _timer(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"kilnlm_{name}_seconds", meaning, buckets=SECONDS, registry=self.registry)
