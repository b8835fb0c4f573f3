"""The server's figures, for Prometheus."""

from collections.abc import Iterator, Mapping
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [float(f"{step}e{power}") for power in range(-4, 2) for step in (1, 2.5, 5)]
_ROWS = [2**power for power in range(11)]


class Metrics:
    def __init__(self, labels: Mapping[str, str]) -> None:
        """`labels` go on every series."""
        self._labels, self._registry = labels, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        counter = partial(Counter, namespace="ilc", registry=self._registry)
        gauge = partial(Gauge, namespace="ilc", registry=self._registry)
        histogram = partial(Histogram, namespace="ilc", registry=self._registry, buckets=_SECONDS)
        self.requests = counter("requests", "Requests that have ended.", ["model", "route", "status"])
        self.in_flight = gauge("requests_in_flight", "Requests that were accepted and have not ended.")
        self.queued = gauge("requests_queued", "Requests that wait for a batch, or for their first token.", ["model"])
        self.generating = gauge("requests_generating", "Texts that a decoder is continuing at once.", ["model"])
        self.kv_bytes = gauge("kv_cache_bytes", "What running requests hold of the KV cache.", ["model"])
        self.tokens = counter("tokens", "Tokens that a decoder has read and written.", ["model", "kind"])
        self.batch_rows = histogram("batch_rows", "Rows in one call of the model.", ["model"], buckets=_ROWS)
        self.latency = histogram("request_seconds", "From acceptance to the last byte.", ["model", "route"])
        self.stages = histogram("stage_seconds", "A request's time in each stage.", ["model", "stage"])
        self.first_token = histogram("time_to_first_token_seconds", "TTFT, from acceptance.", ["model"])
        self.next_token = histogram("time_per_output_token_seconds", "TPOT, as the mean of each text.", ["model"])
        self.series = cache(lambda family, *labels: family.labels(*labels))  # five times as fast

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            kept = (each for each in family.samples if not each.name.endswith("_created"))
            family.samples = [each._replace(labels={**each.labels, **self._labels}) for each in kept]
            yield family

    def text(self) -> bytes:
        return generate_latest(self)
