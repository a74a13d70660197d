"""Metrics through the OpenTelemetry SDK, in Prometheus's format.

What a service already counts is read when Prometheus asks, so nothing is recorded per token or step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackT, Histogram, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import InfoMetricFamily
from prometheus_client.registry import Collector

from shoal.common.batcher import Batcher, BatchRecord
from shoal.common.errors import Code
from shoal.common.release import THIS_RELEASE
from shoal.telemetry import logs, otel_variables

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (*(round(step * 10**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)), 1_000)

# One value, or one for each value of a label.
Reading = Callable[[], float | Mapping[str, float]]
# The labels of each series of an info metric.
InfoLabels = Callable[[], Iterable[dict[str, str]]]


class Metrics:
    def __init__(self, service: str) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        with otel_variables.sdk_enabled():
            provider = MeterProvider(
                [PrometheusMetricReader(scope_info_enabled=False, registry=self._registry)],
                otel_variables.resource(f"shoal-{service}"),
                AlwaysOffExemplarFilter(),
                shutdown_on_exit=False,
            )
        self.meter = provider.get_meter("shoal")
        self._calls = self.meter.create_counter("shoal.calls", description="Calls, by how they ended.")
        self.total("shoal.log_lines_dropped", "Log lines that could not be written.", logs.dropped_lines)
        self.info("shoal_build", "This service's release.", lambda: [{"version": THIS_RELEASE.version}])

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_call(self, method: str, failure: Code | None) -> None:
        self._calls.add(1, {"method": method, "status": failure.name if failure else "OK"})

    def gauge(self, name: str, description: str, read: Reading, label: str = "") -> None:
        self.meter.create_observable_gauge(name, [_observer(read, label)], description=description)

    def total(self, name: str, description: str, read: Reading, label: str = "") -> None:
        self.meter.create_observable_counter(name, [_observer(read, label)], description=description)

    def info(self, name: str, description: str, read: InfoLabels) -> None:
        """Series named NAME_info with the value 1, whose labels are the facts."""
        self._registry.register(_InfoCollector(name, description, read))

    def histogram(self, name: str, description: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        unit = "s" if buckets is SECONDS else ""
        return self.meter.create_histogram(
            name, unit, description, explicit_bucket_boundaries_advisory=buckets
        )


@dataclass(eq=False)
class _InfoCollector(Collector):
    """Bypasses the SDK, which keeps every set of labels that it has ever seen in memory."""

    name: str
    description: str
    read: InfoLabels

    def collect(self) -> list[InfoMetricFamily]:
        family = InfoMetricFamily(self.name, self.description)
        for labels in self.read():
            family.add_metric([], labels)
        return [family]


def batch_recorder(
    metrics: Metrics, batchers: Callable[[], Iterable[Batcher[Any, Any]]]
) -> Callable[[BatchRecord], None]:
    """Returns a `Batcher.on_batch`. Batchers share series, so a worker that leaves leaves none behind."""
    metrics.gauge(
        "shoal.batcher.queue_length",
        "Items that are in no batch yet.",
        lambda: sum(batcher.waiting for batcher in batchers()),
    )
    metrics.gauge(
        "shoal.batcher.oldest_batch_seconds",
        "The age of the oldest running batch.",
        lambda: max((age for batcher in batchers() for age in batcher.running_ages()), default=0),
    )
    wait = metrics.histogram("shoal.batcher.wait", "How long an item waited for its batch.")
    execution = metrics.histogram("shoal.batcher.execution", "How long a batch held its slot.")
    size = metrics.histogram("shoal.batcher.batch_size", "Items in a batch.", [2**n for n in range(9)])
    utilization = metrics.histogram(
        "shoal.batcher.utilization_ratio", "How full a batch was.", (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1)
    )
    batches = metrics.meter.create_counter("shoal.batcher.batches", description="Batches processed.")

    def record(batch: BatchRecord) -> None:
        for seconds in batch.waits:
            wait.record(seconds)
        execution.record(batch.seconds)
        size.record(len(batch.waits))
        utilization.record(batch.fullness)
        batches.add(1)

    return record


def _observer(read: Reading, label: str) -> CallbackT:
    def observe(_: object) -> list[Observation]:
        if isinstance(value := read(), Mapping):
            return [Observation(each, {label: name}) for name, each in value.items()]
        return [Observation(value)]

    return observe
