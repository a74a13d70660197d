"""OpenTelemetry's standard variables mean what its specification says."""

import os
import re

import pytest

from shoal.rpc.calls import CallInterceptor
from shoal.telemetry import tracing
from shoal.telemetry.metrics import Metrics
from shoal.telemetry.tracing import Tracing

TRACE = "1" * 32
HEADERS = {"traceparent": f"00-{TRACE}-{'f' * 16}-01"}


@pytest.fixture
def open_call(monkeypatch):
    """Sets variables, and opens a call that brings `HEADERS`. Its span is never ended, and so never sent."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    tracers = []

    def open_call(headers=HEADERS, **variables):
        for name, value in {"TRACES_EXPORTER": "console", **variables}.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        tracers.append(Tracing.from_environment("shoal-test"))
        return CallInterceptor("test", None, tracers[-1]).open("Call", headers, {}).span, tracers[-1]

    yield open_call
    for each in tracers:
        each.close()


def test_a_disabled_sdk_records_no_span_but_ids_and_metrics_stay(open_call):
    assert open_call()[0].is_recording()
    continued, _ = open_call(SDK_DISABLED="TRUE")
    assert (continued.is_recording(), tracing.trace_id(continued)) == (False, TRACE)
    assert len({tracing.trace_id(open_call({})[0]) for _ in range(2)} - {"0" * 32}) == 2
    metrics = Metrics("test")
    metrics.count_call("Call", None)
    assert b'shoal_calls_total{method="Call",status="OK"} 1.0' in metrics.render()
    assert os.environ["OTEL_SDK_DISABLED"] == "TRUE"


def test_without_an_exporter_a_trace_id_is_passed_on_unsampled_and_a_malformed_one_is_replaced(open_call):
    span, tracer = open_call(TRACES_EXPORTER="none")
    at_scheduler = tracer.start("schedule", {"traceparent": tracing.traceparent(span)})
    assert re.fullmatch(f"00-{TRACE}-[0-9a-f]{{16}}-00", tracing.traceparent(at_scheduler))
    assert tracing.trace_id(tracer.start("queue", at_scheduler)) == TRACE
    assert tracing.trace_id(open_call({"shoal-trace-id": TRACE}, TRACES_EXPORTER="none")[0]) == TRACE
    for malformed in ("", "00-xyz", f"00-{'0' * 32}-{'f' * 16}-01"):
        assert tracer.start("schedule", {"traceparent": malformed}).get_span_context().is_valid


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"RESOURCE_ATTRIBUTES": "team=a"}, "shoal-test"),
        ({"RESOURCE_ATTRIBUTES": "team=a,service.name=chat"}, "chat"),
        ({"RESOURCE_ATTRIBUTES": "team=a,service.name=chat", "SERVICE_NAME": "first"}, "first"),
    ],
)
def test_the_operators_service_name_comes_before_shoals(open_call, variables, name):
    attributes = open_call(**variables)[0].resource.attributes
    assert (attributes["service.name"], attributes["team"]) == (name, "a")
    assert f'service_name="{name}"' in Metrics("test").render().decode()


@pytest.mark.parametrize(
    ("names", "continues"),
    [("", True), ("baggage, TraceContext", True), ("misspelt", True), ("baggage", False), ("none", False)],
)
def test_propagators_choose_the_callers_headers_and_do_not_part_the_services(
    open_call, caplog, names, continues
):
    span, tracer = open_call(PROPAGATORS=names)
    assert (tracing.trace_id(span) == TRACE) == continues
    next_service = tracer.start("schedule", {"traceparent": tracing.traceparent(span)})
    assert tracing.trace_id(next_service) == tracing.trace_id(span)
    assert ("OTEL_PROPAGATORS: misspelt is left out" in caplog.text) == (names == "misspelt")
