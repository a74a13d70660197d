"""The client's exceptions, and how a gRPC status becomes one of them."""

from collections.abc import Iterable
from typing import Any

from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from shoal.client.results import Generation

TRACE_ID = "shoal-trace-id"


class ShoalError(Exception):
    """A call failed. `str(error)` gives the cause in words, and the client stays usable."""

    code: StatusCode = StatusCode.UNKNOWN
    reason: str = ""
    """The server's name for the cause, for programs to match."""
    trace_id: str = ""
    remote_traceback: str = ""
    """Sent by the admin port only."""
    partial: Generation | None = None
    """What had arrived, when the error ended a stream that had started."""
    _not_sent = False  # No connection could be made.
    _misconfigured = False  # A server answered, but not with the protocol or certificate that was expected.


class Timeout(ShoalError, TimeoutError):
    """The call's time ran out."""

    code = StatusCode.DEADLINE_EXCEEDED


class Cancelled(ShoalError):
    """The call was cancelled, or its client was closed."""

    code = StatusCode.CANCELLED


class InvalidRequest(ShoalError, ValueError):
    """The client or the server refused the request as it is."""

    code = StatusCode.INVALID_ARGUMENT


class Overloaded(ShoalError):
    """The queue is full. Try again in `retry_after` seconds."""

    code = StatusCode.RESOURCE_EXHAUSTED
    retry_after: float = 0.0


class Unavailable(ShoalError):
    """The cluster cannot be reached, has no worker, or is shutting down. Worth a retry."""

    code = StatusCode.UNAVAILABLE


class StreamBroken(ShoalError):
    """A stream started and did not reach its end. `partial.token_ids` can serve as `output_prefix`."""

    code = StatusCode.DATA_LOSS
    partial: Generation


_KINDS: dict[StatusCode, type[ShoalError]] = {
    StatusCode.DEADLINE_EXCEEDED: Timeout,
    StatusCode.CANCELLED: Cancelled,
    StatusCode.UNAVAILABLE: Unavailable,
    StatusCode.INVALID_ARGUMENT: InvalidRequest,
    StatusCode.NOT_FOUND: InvalidRequest,
    StatusCode.ALREADY_EXISTS: InvalidRequest,
    StatusCode.FAILED_PRECONDITION: InvalidRequest,
    # Without RetryInfo, this is a message that is too large.
    StatusCode.RESOURCE_EXHAUSTED: InvalidRequest,
}


def from_status(code: StatusCode, message: str, metadata: Iterable[tuple[str, Any]]) -> ShoalError:
    values = dict(metadata)
    info, debug = error_details_pb2.ErrorInfo(), error_details_pb2.DebugInfo()
    retry = error_details_pb2.RetryInfo()
    error = _KINDS.get(code, ShoalError)(message)
    for detail in status_pb2.Status.FromString(values.get("grpc-status-details-bin", b"")).details:
        detail.Unpack(info)
        detail.Unpack(debug)
        if detail.Unpack(retry) and code is StatusCode.RESOURCE_EXHAUSTED:
            error = Overloaded(message)
            error.retry_after = retry.retry_delay.ToNanoseconds() / 1e9
    error.code = code
    error.reason = info.reason
    error.trace_id = values.get(TRACE_ID, "")
    error.remote_traceback = "\n".join([*debug.stack_entries, debug.detail]).strip()
    return error
