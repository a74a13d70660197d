import pytest

from shoal.common.errors import SetupError
from shoal.telemetry.tracing import Tracing


def test_an_unknown_trace_exporter_is_refused(monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    with pytest.raises(SetupError, match="OTEL_TRACES_EXPORTER=zipkin"):
        Tracing.from_environment("shoal-test")
