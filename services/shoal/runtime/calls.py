"""What surrounds every incoming call: the key, the span, and turning errors into statuses."""

import asyncio
import hmac
import logging
import time
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.trace import Span, SpanKind

from shoal.runtime import tracing
from shoal.runtime.errors import Code, RequestError
from shoal.runtime.tracing import Tracing

Context = grpc.aio.ServicerContext[Any, Any]
log = logging.getLogger(__name__)

TRACE_ID = "shoal-trace-id"
_STATUSES = {status.value[0]: status for status in grpc.StatusCode}


@dataclass(frozen=True)
class Call:
    span: Span
    deadline: float | None  # on time.monotonic()

    def interruption(self) -> Code:
        """Why a caller is gone. Its own timer, which cancels the call, runs a little ahead of ours."""
        expired = self.deadline is not None and time.monotonic() > self.deadline - 0.05
        return Code.DEADLINE_EXCEEDED if expired else Code.CANCELLED


@dataclass(frozen=True)
class Door:
    """The way into one service."""

    service: str
    key: str | None
    tracing: Tracing
    shows_tracebacks: bool = False

    async def admit(self, context: Context) -> None:
        """For calls between services, which are traced per request and not per call."""
        if not self._has_key(_headers(context)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "--cluster-key is missing or wrong")

    @asynccontextmanager
    async def call(self, method: str, context: Context) -> AsyncIterator[Call]:
        name, headers = f"{self.service}/{method}", _headers(context)
        attributes = {"rpc.system.name": "grpc", "rpc.method": name}
        span = self.tracing.start(name, headers, kind=SpanKind.SERVER, attributes=attributes)
        trailers: tuple[tuple[str, str | bytes], ...] = ((TRACE_ID, tracing.trace_id(span)),)
        remaining = context.time_remaining()
        call = Call(span, None if remaining is None else time.monotonic() + remaining)
        failure: Code | None = None
        try:
            if not self._has_key(headers):
                raise RequestError(Code.UNAUTHENTICATED, "the key is missing or wrong")
            yield call
            context.set_trailing_metadata(trailers)
        except asyncio.CancelledError:
            failure = call.interruption()
            raise
        except grpc.aio.InternalError:  # A write learnt first that the caller is gone.
            failure = call.interruption()
            raise asyncio.CancelledError from None
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("%s failed, in trace %s", name, tracing.trace_id(span))
                error = RequestError(Code.INTERNAL, f"internal error: {type(error).__name__}")
            failure = error.code
            status = _status(error, traceback.format_exc() if self.shows_tracebacks else "")
            trailers += (("grpc-status-details-bin", status.SerializeToString()),)
            await context.abort(_STATUSES[error.code], status.message, trailers)
        finally:
            span.set_attribute("rpc.response.status_code", failure.name if failure else "OK")
            tracing.end(span, failure)

    def _has_key(self, headers: dict[str, str]) -> bool:
        scheme, _, shown = headers.get("authorization", "").partition(" ")
        return not self.key or (
            scheme.lower() == "bearer" and hmac.compare_digest(shown.encode(), self.key.encode())
        )


def _headers(context: Context) -> dict[str, str]:
    return {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}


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
