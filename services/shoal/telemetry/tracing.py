"""A thin layer over OpenTelemetry. Parents are passed as arguments; no span is ever made current."""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

from shoal.common.errors import Code, RequestError, SetupError
from shoal.telemetry import otel_variables

FLUSH_SECONDS = 2.0
QUIET_SECONDS = 600.0

# Services pass a trace to each other in W3C's form, whatever form their callers use.
_PROPAGATOR = TraceContextTextMapPropagator()
# The SDK's `start_span` takes no trace id, so `start_call` hands one to the id generator through this.
_PROPOSED_TRACE_ID = ContextVar("proposed_trace_id", default="")
_TRACE_ID = re.compile("[0-9a-f]{32}")
_TRACE_ID_DIGITS = slice(3, 35)  # of a traceparent


class Tracing:
    """Without a provider nothing is recorded, but requests still get trace ids.

    Those spans bypass the SDK, whose sampler and propagator would add a tenth to a short request's cost.
    """

    def __init__(
        self, provider: TracerProvider | None, callers_propagator: TextMapPropagator = _PROPAGATOR
    ) -> None:
        self._provider, self._callers_propagator = provider, callers_propagator
        self._tracer = provider.get_tracer("shoal") if provider else None

    @classmethod
    def from_environment(cls, service: str) -> "Tracing":
        provider = None
        if not otel_variables.is_sdk_disabled() and (exporter := _exporter()):
            resource = otel_variables.resource(service)
            provider = TracerProvider(resource=resource, shutdown_on_exit=False, id_generator=_ProposedIds())
            provider.add_span_processor(BatchSpanProcessor(exporter))
            library = logging.getLogger("opentelemetry")
            library.propagate = False
            library.addHandler(_RateLimitedHandler())
        return cls(provider, otel_variables.propagator())

    def start_call(
        self, name: str, headers: Mapping[str, str], attributes: Attributes, proposed_trace_id: str
    ) -> Span:
        """The span of an incoming call, under the span that the caller's headers name.

        If they name none, a new trace begins with `proposed_trace_id`, if valid, and is sampled as usual.
        """
        context = self._callers_propagator.extract(headers, Context())
        if self._tracer is None:
            callers = trace.get_current_span(context).get_span_context().trace_id if context else 0
            return _unrecorded(callers or _read_trace_id(proposed_trace_id))
        proposal = _PROPOSED_TRACE_ID.set(proposed_trace_id)
        try:
            return self._tracer.start_span(name, context, SpanKind.SERVER, attributes)
        finally:
            _PROPOSED_TRACE_ID.reset(proposal)

    def start(
        self,
        name: str,
        parent: Span | Mapping[str, str] | None = None,
        *,
        kind: SpanKind = SpanKind.INTERNAL,
        attributes: Attributes = None,
        links: Iterable[Span] = (),
        at: float | None = None,
    ) -> Span:
        """`parent` may be W3C headers. `at` is a time.monotonic() of the past."""
        if self._tracer is None:
            if isinstance(parent, Span):
                return _unrecorded(parent.get_span_context().trace_id)
            return _unrecorded(_read_trace_id((parent or {}).get("traceparent", "")[_TRACE_ID_DIGITS]))
        if isinstance(parent, Span):
            context = trace.set_span_in_context(parent, Context())
        else:
            context = _PROPAGATOR.extract(parent or {}, Context())
        linked = [Link(span.get_span_context()) for span in links]
        start_time = None if at is None else wall_time(at)
        return self._tracer.start_span(name, context, kind, attributes, linked, start_time)

    @contextmanager
    def stage(self, name: str, parent: Span) -> Iterator[Span]:
        """A span around a block, with the block's outcome as its status."""
        recorded = parent.is_recording()
        span = self.start(name, parent) if recorded else NonRecordingSpan(parent.get_span_context())
        failure: Code | None = Code.CANCELLED
        try:
            yield span
            failure = None
        except Exception as error:
            failure = error.code if isinstance(error, RequestError) else Code.INTERNAL
            raise
        finally:
            end(span, failure)

    def close(self) -> None:
        """Sends what is left, but does not wait long for a collector that is down."""
        if self._provider:
            flush = threading.Thread(target=self._provider.shutdown, daemon=True)
            flush.start()
            flush.join(FLUSH_SECONDS)


def wall_time(monotonic: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic) * 1e9)


def trace_id(span: Span) -> str:
    return trace.format_trace_id(span.get_span_context().trace_id)


def ids(span: Span, request_id: str) -> dict[str, str]:
    """For the `extra` of a log line about a request."""
    return {"request_id": request_id, "trace_id": trace_id(span)}


def traceparent(span: Span) -> str:
    """W3C's header for a child of the span."""
    ids = span.get_span_context()
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}" if ids.is_valid else ""


def mark_failed(span: Span, failure: Code) -> None:
    """Records a failure's code alone, since its message may quote the request."""
    span.set_attribute("error.type", failure.name)
    span.set_status(StatusCode.ERROR)


def end(span: Span, failure: Code | None = None, at: float | None = None) -> None:
    """Success leaves the status unset, as OpenTelemetry asks: OK would override an earlier error."""
    if failure:
        mark_failed(span, failure)
    span.end(None if at is None else wall_time(at))


def _read_trace_id(text: str) -> int:
    """0 if it is malformed. As W3C asks, such an id gives way to a new one."""
    return int(text, 16) if _TRACE_ID.fullmatch(text) else 0


def _unrecorded(trace_number: int) -> Span:
    """A span of that trace or, given 0, of a new one."""
    span_number = random.getrandbits(64) or 1
    return NonRecordingSpan(SpanContext(trace_number or random.getrandbits(128), span_number, False))


def _exporter() -> SpanExporter | None:
    def otlp(name: str) -> str | None:
        return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")

    match os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if otlp("ENDPOINT") else "none"):
        case "none":
            return None
        case "console":
            return ConsoleSpanExporter()
        case "otlp":
            pass
        case other:
            raise SetupError(f"OTEL_TRACES_EXPORTER={other}: choose one of otlp, console, none")
    match otlp("PROTOCOL") or "grpc":
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter()
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter()
        case other:
            raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL={other}: choose one of grpc, http/protobuf")


class _ProposedIds(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        return _read_trace_id(_PROPOSED_TRACE_ID.get()) or super().generate_trace_id()


class _RateLimitedHandler(logging.Handler):
    """Logs at most one of the exporter's warnings in each QUIET_SECONDS."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + QUIET_SECONDS
            logging.getLogger(__name__).warning("traces are not being exported: %s", record.getMessage())
