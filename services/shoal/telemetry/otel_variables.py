"""OpenTelemetry's standard environment variables, where Shoal must read them differently from the SDK."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shoal.common.release import THIS_RELEASE

log = logging.getLogger(__name__)

_DISABLED = "OTEL_SDK_DISABLED"


def is_sdk_disabled() -> bool:
    value = os.environ.get(_DISABLED, "").strip().lower()
    if value not in ("", "true", "false"):
        log.warning("%s=%s is taken as false; only true disables tracing", _DISABLED, value)
    return value == "true"


@contextmanager
def sdk_enabled() -> Iterator[None]:
    """A provider that is made in this block works in spite of OTEL_SDK_DISABLED.

    That variable stops the export of traces. But the SDK also counts for /metrics, on which an autoscaler
    may depend. Its providers take no argument for this.
    """
    if value := os.environ.get(_DISABLED):
        os.environ[_DISABLED] = "false"
    try:
        yield
    finally:
        if value:
            os.environ[_DISABLED] = value


def resource(service: str) -> Resource:
    """OTEL_SERVICE_NAME comes before OTEL_RESOURCE_ATTRIBUTES, which comes before Shoal's own values."""
    defaults = Resource.create({"service.name": service, "service.version": THIS_RELEASE.version})
    return defaults.merge(OTELResourceDetector().detect())


def propagator() -> TextMapPropagator:
    """Reads a caller's trace from the headers that OTEL_PROPAGATORS names.

    The specification asks for a warning about an unknown name. The library's own loader raises.
    """
    names = [each.strip().lower() for each in os.environ.get("OTEL_PROPAGATORS", "").split(",")]
    if "none" in names:
        return CompositePropagator([])
    chosen = []
    for name in dict.fromkeys(filter(None, names)):
        installed = entry_points(group="opentelemetry_propagator")
        if name in installed.names:
            chosen.append(installed[name].load()())
        else:
            log.warning(
                "OTEL_PROPAGATORS: %s is left out; install its package, or choose from %s",
                name,
                ", ".join(sorted(installed.names)),
            )
    return CompositePropagator(chosen) if chosen else TraceContextTextMapPropagator()
