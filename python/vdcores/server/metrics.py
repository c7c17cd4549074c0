"""Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vdcores._core import Engine
from vdcores.outputs import RequestOutput

_SECONDS = [round(step * 10.0**power, 4) for power in range(-4, 2) for step in (1, 2, 3, 5, 7)]


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._first = self._histogram("time_to_first_token", "From queueing to the first token")
        self._next = self._histogram("time_per_output_token", "A reply's mean time a token")
        self._tokens = self._counter("tokens", "Tokens of ended requests", "kind")
        self._drafted = self._counter("drafted_tokens", "Drafts that were verified")
        self._accepted = self._counter("accepted_tokens", "Drafts that were right")
        self._replies = self._counter("replies", "Ended replies", "finish_reason")
        self.refusals = self._counter("refusals", "Requests answered with an error", "status")

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"vdcores_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"vdcores_{name}", text, labels, registry=self.registry)

    def record(self, result: RequestOutput) -> None:
        self._tokens.labels("prompt").inc(len(result.prompt_token_ids))
        self._tokens.labels("cached").inc(result.num_cached_tokens)
        for output in result.outputs:
            reason = output.finish_reason or ("error" if result.error else "cancelled")
            self._replies.labels(reason).inc()
            self._tokens.labels("generated").inc(len(output.token_ids))
            self._drafted.inc(output.drafted_tokens)
            self._accepted.inc(output.accepted_tokens)
            if output.token_ids:
                self._first.observe(output.ttft_ms / 1000)
            if len(output.token_ids) > 1:
                self._next.observe(output.tpot_ms / 1000)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield GaugeMetricFamily("vdcores_sequences_running", "In the batch", stats.running)
        yield GaugeMetricFamily("vdcores_sequences_waiting", "In the queue", stats.waiting)
        yield GaugeMetricFamily("vdcores_kv_pages_used", "Held by sequences", stats.pages_used)
        yield GaugeMetricFamily("vdcores_kv_pages", "The size of the KV pool", stats.pages_total)
        yield CounterMetricFamily("vdcores_preemptions", "Sequences put back", stats.preemptions)
        yield CounterMetricFamily("vdcores_device_faults", "Failed steps", stats.device_faults)
