"""Prometheus metrics."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from einquery_server.api.admission import Gate
from einquery_server.engine import Engine

BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 300)


class Metrics:
    def __init__(self, engine: Engine, gate: Gate) -> None:
        self._registry = registry = CollectorRegistry()
        labels = ["protocol", "operation"]
        self._requests = Counter("einquery_requests", "Requests that ended", [*labels, "status"], registry=registry)
        self._latency = Histogram(
            "einquery_request_seconds", "From arrival to the last byte", labels, buckets=BUCKETS_S, registry=registry
        )
        self._count_of, self._latency_of = cache(self._requests.labels), cache(self._latency.labels)
        ProcessCollector(registry=registry)
        registry.register(_State(engine, gate))

    def count_request(self, protocol: str, operation: str, status: int, seconds: float) -> None:
        self._count_of(protocol, operation, status).inc()
        self._latency_of(protocol, operation).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class _State(Collector):
    """What is read when metrics are asked for."""

    def __init__(self, engine: Engine, gate: Gate) -> None:
        self._engine, self._gate = engine, gate

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("einquery_requests_running", "Requests that hold a worker", self._gate.running)
        yield GaugeMetricFamily("einquery_requests_queued", "Requests that wait for a worker", self._gate.queued)
        for name, value in self._engine.counters().items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family("einquery_" + re.sub(r"\W", "_", name), name.replace("_", " "), value)
        devices = self._engine.devices()
        for key in sorted({key for device in devices for key in device if key.startswith("memory_")}):
            gauge = GaugeMetricFamily(f"einquery_device_{key}_bytes", key.replace("_", " "), labels=["device"])
            for name, size in {device["name"]: device.get(key) for device in devices}.items():
                if size is not None:
                    gauge.add_metric([name], size)
            yield gauge
