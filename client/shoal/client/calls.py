"""What blocking and asynchronous calls share: the address, the deadline, metadata and failures."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shoal.client.arguments import LONGEST_SECONDS, refuse, seconds, text
from shoal.client.errors import Cancelled, InvalidRequest, ShoalError, Timeout, from_status
from shoal.client.tls import Tls, explain

R = TypeVar("R")

DEFAULT_TIMEOUT = 600.0
_PROPAGATOR = TraceContextTextMapPropagator()
_TARGET = re.compile(
    r"(\[[\w:.%]+\]|[\w.-]+):(?P<port>\d{1,5})|(dns|unix|unix-abstract|ipv4|ipv6):\S+", re.ASCII
)
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 1 << 20),  # Room for a remote traceback.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # Despite its name, the time allowed for connecting.
    ("grpc.use_local_subchannel_pool", 1),  # A new client does not inherit another's backoff.
)


@dataclass(frozen=True, slots=True)
class Call(Generic[R]):
    """A request, and how to read its reply. Without a timeout, it takes its client's."""

    path: str
    request: Message
    reply: type[Message]
    read: Callable[[Any], R]
    timeout: float | None


class Endpoint:
    """Where a client's calls go, and what they carry unless told otherwise."""

    def __init__(self, address: str, key: str | None, timeout: float | None, tls: Tls | None) -> None:
        match = _TARGET.fullmatch(text(address, "address"))
        if not match or int(match["port"] or 0) > 65535:
            refuse("address", "HOST:PORT, such as 127.0.0.1:50051", address)
        if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
            raise InvalidRequest("a key must be printable ASCII without spaces")
        self.address = address
        self.tls = tls
        self.timeout = float("inf") if timeout is None else seconds(timeout, "timeout")
        self.closed = False
        self._authorization = {"authorization": f"Bearer {key}"} if key else {}
        # gRPC would send even a loopback call to the proxy in http_proxy.
        local = address.startswith(("localhost:", "127.", "[::1]:"))
        self._options: list[tuple[str, int | str]] = [
            *_CHANNEL_OPTIONS,
            ("grpc.enable_http_proxy", int(not local)),
        ]
        if tls and tls.name:
            self._options.append(("grpc.ssl_target_name_override", tls.name))

    @classmethod
    def for_inference(
        cls, address: str | None, key: str | None, timeout: float | None, tls: Tls | None
    ) -> "Endpoint":
        default = os.environ.get("SHOAL_ADDRESS") or "127.0.0.1:50051"
        return cls(default if address is None else address, key or _first_key("SHOAL_API_KEY"), timeout, tls)

    @classmethod
    def for_admin(
        cls, address: str | None, key: str | None, timeout: float | None, tls: Tls | None
    ) -> "Endpoint":
        default = os.environ.get("SHOAL_ADMIN_ADDRESS") or "127.0.0.1:50052"
        return cls(
            default if address is None else address, key or _first_key("SHOAL_ADMIN_KEY"), timeout, tls
        )

    def open(self, api: Any) -> Any:
        """A channel of `grpc`, or of `grpc.aio`."""
        if self.tls:
            return api.secure_channel(self.address, self.tls.credentials(), self._options)
        return api.insecure_channel(self.address, self._options)

    def prepare(self, build: Callable[..., Call[R]], /, *args: Any, **kwargs: Any) -> "Prepared[R]":
        """Starts the clock and takes the trace context now, however late the call is sent."""
        created = time.monotonic()
        call = build(*args, **kwargs)
        timeout = self.timeout if call.timeout is None else seconds(call.timeout, "timeout")
        metadata = dict(self._authorization)
        _PROPAGATOR.inject(metadata)
        return Prepared(self, call, tuple(metadata.items()), created, timeout)


@dataclass(frozen=True, slots=True)
class Prepared(Generic[R]):
    endpoint: Endpoint
    call: Call[R]
    metadata: tuple[tuple[str, str], ...]
    created: float
    timeout: float

    def send(self, start: Callable[..., Any]) -> Any:
        """Gives the request to one of gRPC's callables, unless it is too late for that."""
        if self.endpoint.closed:
            raise self.cancelled()
        remaining = self.created + self.timeout - time.monotonic()
        if remaining <= 0:
            raise Timeout(f"the timeout of {self.timeout:g} s passed before the call was sent")
        limit = remaining if remaining <= LONGEST_SECONDS else None
        return start(self.call.request.SerializeToString(), timeout=limit, metadata=self.metadata)

    def cancelled(self) -> Cancelled:
        return Cancelled("the client was closed" if self.endpoint.closed else "the call was cancelled")

    def failure(self, status: Any) -> ShoalError:
        """From a failed call of either kind of channel."""
        code, message = status.code(), status.details() or ""
        if code is grpc.StatusCode.CANCELLED and self.endpoint.closed:
            return self.cancelled()
        metadata = [*(status.initial_metadata() or ()), *(status.trailing_metadata() or ())]
        if not any(key == "grpc-status-details-bin" for key, _ in metadata):
            message = self._explain(code, message)
        error = from_status(code, message or code.name, metadata)
        if not error.trace_id and (parent := dict(self.metadata).get("traceparent")):
            error.trace_id = parent.split("-")[1]
        return error

    def _explain(self, code: grpc.StatusCode, message: str) -> str:
        """Rewords what gRPC itself, not a service, had to say."""
        address = self.endpoint.address
        if code is grpc.StatusCode.DEADLINE_EXCEEDED and self.timeout <= LONGEST_SECONDS:
            return f"{address} did not finish within the timeout of {self.timeout:g} s"
        if code is grpc.StatusCode.UNAVAILABLE:
            refused = "Connection refused" in message
            return f"cannot reach {address}: " + (
                "connection refused; is Shoal running?" if refused else explain(message, self.endpoint.tls)
            )
        if code is grpc.StatusCode.UNIMPLEMENTED and message in ("", "Method not found!"):
            return f"{address} does not serve {self.call.path[1:]}; is that the right port?"
        return message


def _first_key(variable: str) -> str | None:
    """The variable may hold several keys, for a service that is started from the same shell."""
    return next(iter(os.getenv(variable, "").split()), None)
