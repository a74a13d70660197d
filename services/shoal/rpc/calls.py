"""What surrounds every incoming call: the key, the span, and turning errors into statuses."""

import asyncio
import hmac
import logging
import math
import time
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.trace import Span

from shoal.common.errors import Code, RequestError
from shoal.telemetry import logs, tracing
from shoal.telemetry.tracing import Tracing

Context = grpc.aio.ServicerContext[Any, Any]
log = logging.getLogger(__name__)

TRACE_ID = "shoal-trace-id"
ERROR_REASON = "shoal-error-reason"
# By OpenTelemetry's conventions, only these make a server's span an error. Over HTTP they are the 5xx.
_SERVER_FAULTS = (Code.DEADLINE_EXCEEDED, Code.INTERNAL, Code.UNAVAILABLE)


@dataclass(eq=False)
class IncomingCall:
    name: str
    span: Span
    deadline: float | None  # on time.monotonic()
    peer: str = ""  # the caller's address, as HOST:PORT; behind a proxy, the proxy's
    failure_logged: bool = False  # The handler has logged the failure, so the interceptor need not.

    def interruption(self) -> Code:
        """The status of a cancelled call. The caller's deadline fires a little before our copy of it."""
        expired = self.deadline is not None and time.monotonic() > self.deadline - 0.05
        return Code.DEADLINE_EXCEEDED if expired else Code.CANCELLED

    def explain(self, error: Exception) -> RequestError:
        """The error that the caller gets. An unexpected exception is logged, and becomes INTERNAL."""
        if isinstance(error, RequestError):
            return error
        log.error("%s failed", self.name, exc_info=error, extra={"trace_id": tracing.trace_id(self.span)})
        return RequestError(Code.INTERNAL, f"internal error: {type(error).__name__}")


@dataclass(frozen=True)
class CallInterceptor:
    """Wraps each call to one service: checks its key, traces it, and logs and counts its outcome."""

    service: str
    key: str | None  # one or more, as `has_valid_key` takes them
    tracing: Tracing
    shows_tracebacks: bool = False
    on_close: Callable[[str, Code | None], None] | None = None

    def __post_init__(self) -> None:
        # A passphrase in an environment variable splits at spaces into several keys, each of them weak.
        if self.key and (count := len(self.key.splitlines())) > 1:
            log.info("%s accepts %d keys", self.service, count)

    def open(
        self,
        name: str,
        headers: Mapping[str, str],
        attributes: dict[str, str],
        seconds: float | None = None,
        peer: str = "",
    ) -> IncomingCall:
        span = self.tracing.start_call(name, headers, attributes, headers.get(TRACE_ID, ""))
        return IncomingCall(name, span, None if seconds is None else time.monotonic() + seconds, peer)

    def check_key(self, headers: Mapping[str, str]) -> None:
        if not has_valid_key(headers, self.key):
            raise RequestError(Code.UNAUTHENTICATED, "the key is missing or wrong")

    def note_failure(self, call: IncomingCall, error: RequestError) -> None:
        """Tells the operator why a call is about to be answered with an error."""
        call.span.set_attribute("shoal.error.reason", error.reason)
        if not call.failure_logged:
            fields = {"method": call.name, "status": error.code.name, **logs.error_fields(error)}
            log.info("call", extra=fields | {"peer": call.peer, "trace_id": tracing.trace_id(call.span)})

    def close(self, call: IncomingCall, failure: Code | None, broke_off: bool = False) -> None:
        """`broke_off` says that an HTTP reply began as a success, so its status code hides the failure."""
        tracing.end(call.span, failure if broke_off or failure in _SERVER_FAULTS else None)
        if self.on_close:
            self.on_close(call.name, failure)

    async def admit(self, context: Context) -> None:
        """Checks only the key. Streams between services are traced per request, and not per call."""
        if not has_valid_key(headers_of(context), self.key):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "--cluster-key is missing or wrong")

    @asynccontextmanager
    async def call(self, method: str, context: Context) -> AsyncIterator[IncomingCall]:
        name, headers = f"{self.service}/{method}", headers_of(context)
        attributes = {"rpc.system.name": "grpc", "rpc.method": name}
        call = self.open(name, headers, attributes, context.time_remaining(), peer_of(context))
        trailers: tuple[tuple[str, str | bytes], ...] = ((TRACE_ID, tracing.trace_id(call.span)),)
        failure: Code | None = None
        try:
            self.check_key(headers)
            yield call
            context.set_trailing_metadata(trailers)
        except asyncio.CancelledError as cancelled:
            failure = call.interruption()
            drop_tracebacks(cancelled)
            raise
        except grpc.aio.InternalError:  # A write found the caller gone before gRPC cancelled us.
            failure = call.interruption()
            raise asyncio.CancelledError from None
        except Exception as error:
            error = call.explain(error)
            failure = error.code
            self.note_failure(call, error)
            status = _status(error, traceback.format_exc() if self.shows_tracebacks else "")
            trailers += (*_plain_trailers(error), ("grpc-status-details-bin", status.SerializeToString()))
            try:
                await context.abort(grpc.StatusCode[error.code.name], status.message, trailers)
            except grpc.aio.AbortError as abort:
                drop_tracebacks(abort)
                raise
            except grpc.aio.InternalError:  # The caller has left, or gRPC refused its message.
                drop_tracebacks(error)
                raise asyncio.CancelledError from None
        finally:
            call.span.set_attribute("rpc.response.status_code", failure.name if failure else "OK")
            self.close(call, failure)


def drop_tracebacks(error: BaseException) -> None:
    """Frees a failed call's request at once, and not at the next full collection, which may be hours away.

    A traceback holds the variables of every frame that the error passed, and one of those holds the error.
    It grows until the error has left the handler, so it is dropped in the event loop's next turn.
    """

    def drop(error: BaseException | None) -> None:
        while error is not None:
            error.__traceback__, error = None, error.__context__

    asyncio.get_running_loop().call_soon(drop, error)


def has_valid_key(headers: Mapping[str, str], keys: str | None) -> bool:
    """Whether the headers carry one of `keys`, which has one on each line. With no keys, all calls pass."""
    if not keys:
        return True
    scheme, _, token = headers.get("authorization", "").partition(" ")
    shown = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))  # for Anthropic's API
    return any(
        hmac.compare_digest(each, key)
        for each in shown
        if each and each.isascii()
        for key in keys.splitlines()
    )


def headers_of(context: Context) -> dict[str, str]:
    return {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}


def peer_of(context: Context) -> str:
    """gRPC writes an address as a URI, such as ipv6:%5B::1%5D:50051."""
    return unquote(context.peer()).removeprefix("ipv4:").removeprefix("ipv6:")


def _plain_trailers(error: RequestError) -> list[tuple[str, str]]:
    """For stubs that do not decode a status's details. gRPC's own `retryPolicy` obeys the pushback."""
    trailers = [(ERROR_REASON, error.reason)]
    if error.retry_after:
        trailers.append(("grpc-retry-pushback-ms", str(math.ceil(1000 * error.retry_after))))
    elif error.code is Code.RESOURCE_EXHAUSTED:
        # -1 forbids a retry, which would fail again. A retry policy sees the status but not the reason.
        trailers.append(("grpc-retry-pushback-ms", "-1"))
    return trailers


def _status(error: RequestError, stack: str) -> status_pb2.Status:
    """Clients drop trailers over 8 KiB, so the parts are cut to fit."""
    message = str(error).encode(errors="replace")[:1000].decode(errors="ignore")
    status = status_pb2.Status(code=error.code, message=message)
    details: list[Message] = [error_details_pb2.ErrorInfo(domain="shoal", reason=error.reason)]
    if error.retry_after:
        details.append(error_details_pb2.RetryInfo(retry_delay=timedelta(seconds=error.retry_after)))
    if stack:
        tail = stack.encode(errors="replace")[-2000:].decode(errors="ignore")
        details.append(error_details_pb2.DebugInfo(stack_entries=tail.splitlines()))
    for detail in details:
        status.details.add().Pack(detail)
    return status
