"""What blocking and asynchronous calls share: the address, the deadline, metadata and failures."""

import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import grpc
from google.protobuf.message import Message
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shoal.client import forks
from shoal.client.arguments import LONGEST_SECONDS, integer, refuse, seconds, text
from shoal.client.channel_settings import ChannelOptions, Metadata, check_channel_options, check_metadata
from shoal.client.errors import TRACE_ID, Cancelled, InvalidRequest, ShoalError, Timeout, from_status
from shoal.client.retries import RetryPolicy, was_not_sent
from shoal.client.tls import Tls, explain, is_misconfigured
from shoal.v1 import inference_pb2 as pb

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

    def unary_method(self, channel: Any) -> Any:
        return channel.unary_unary(self.path, None, self.reply.FromString)

    def future_method(self, channel: Any) -> Any:
        return self.unary_method(channel).future


class Endpoint:
    """Where a client's calls go, and the timeout and metadata that they have by default."""

    def __init__(
        self,
        address: str,
        key: str | None,
        timeout: float | None,
        tls: Tls | None,
        metadata: Metadata | None = None,
        channel_options: ChannelOptions | None = None,
        retries: int = 0,
    ) -> None:
        match = _TARGET.fullmatch(text(address, "address"))
        if not match or int(match["port"] or 0) > 65535:
            refuse("address", "HOST:PORT, such as 127.0.0.1:50051", address)
        if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
            raise InvalidRequest("a key must be printable ASCII without spaces")
        if integer(retries, "retries") < 0:
            refuse("retries", "0 or more", retries)
        self.address = address
        self.retries = int(retries)
        self.tls = tls
        self.timeout = float("inf") if timeout is None else seconds(timeout, "timeout")
        self.closed = False
        self.metadata = check_metadata(metadata, has_key=bool(key))
        if key:
            self.metadata += (("authorization", f"Bearer {key}"),)
        # gRPC would send even a loopback call to the proxy in http_proxy.
        local = address.startswith(("localhost:", "127.", "[::1]:", "ipv4:127.", "ipv6:[::1]:"))
        options: dict[str, int | str] = {**dict(_CHANNEL_OPTIONS), "grpc.enable_http_proxy": int(not local)}
        if tls and tls.name:
            options["grpc.ssl_target_name_override"] = tls.name
        self._options = list((options | check_channel_options(channel_options)).items())
        self._abort_flags: WeakValueDictionary[str, threading.Event] = WeakValueDictionary()  # by request id

    def open(self, api: Any) -> Any:
        """Opens a channel. `api` is the module `grpc` or `grpc.aio`."""
        forks.check_before_opening(for_asyncio=api is grpc.aio)
        if self.tls:
            return api.secure_channel(
                self.address, grpc.ssl_channel_credentials(self.tls.roots), self._options
            )
        return api.insecure_channel(self.address, self._options)

    def abort_flag(self, request_id: str) -> threading.Event:
        """Set by this client's next `abort` of that id: between two attempts, the cluster has no request."""
        return self._abort_flags.setdefault(request_id, threading.Event())

    def prepare_for_retries(self, request: Message) -> threading.Event | None:
        if isinstance(request, pb.AbortRequest) and (flag := self._abort_flags.pop(request.request_id, None)):
            flag.set()
        if isinstance(request, pb.GenerateRequest):
            _fix_seed(request)
        elif not isinstance(request, pb.EmbedRequest | pb.RerankRequest):
            return None
        return self.abort_flag(request.request_id) if request.request_id else None


def _fix_seed(request: pb.GenerateRequest) -> None:
    # Without n or temperature, the model's default may be greedy, and a seed would turn sampling on.
    # If the server does sample such a request, the stream's START reports the seed.
    seed_is_harmless = request.n > 1 or request.sampling.HasField("temperature")
    if seed_is_harmless and not request.sampling.HasField("seed"):
        request.sampling.seed = secrets.randbits(63)


class Prepared(Generic[R]):
    """A call whose clock is running. All of its attempts share the deadline and the trace."""

    def __init__(
        self, endpoint: Endpoint, build: Callable[..., Call[R]], /, *args: Any, **kwargs: Any
    ) -> None:
        """Starts the clock and takes the trace context now, however late the call is sent."""
        created = time.monotonic()
        self.endpoint = endpoint
        self.call = call = build(*args, **kwargs)
        self.timeout = endpoint.timeout if call.timeout is None else seconds(call.timeout, "timeout")
        trace: dict[str, str] = {}
        _PROPAGATOR.inject(trace)
        # A call that times out gets no trailers, so the client picks the id and the server adopts it.
        # A made-up traceparent would overrule the server's sampling, and name a span that nobody has.
        self.trace_id = trace["traceparent"].split("-")[1] if trace else secrets.token_hex(16)
        self.metadata = (*endpoint.metadata, *trace.items(), (TRACE_ID, self.trace_id))
        self.policy = RetryPolicy(endpoint.retries, deadline=created + self.timeout)
        self.abort = endpoint.prepare_for_retries(call.request) if endpoint.retries else None

    def send(self, start: Callable[..., Any], request: Message | None = None) -> Any:
        """Passes the request, or `request` in its place, to a gRPC callable, unless time has run out."""
        remaining = self.policy.deadline - time.monotonic()
        if remaining <= 0 and (cause := self.policy.last_failure):
            error = Timeout(f"the timeout of {self.timeout:g} s passed while retrying: {cause}")
            error.trace_id = self.trace_id
            raise error
        if remaining <= 0:
            raise Timeout(f"the timeout of {self.timeout:g} s passed before the call was sent")
        limit = remaining if remaining <= LONGEST_SECONDS else None
        message = self.call.request if request is None else request
        return start(message.SerializeToString(), timeout=limit, metadata=self.metadata)

    def pause_after(self, error: ShoalError) -> float | None:
        """The seconds to wait before the next attempt, or None if the error is final."""
        return None if self.endpoint.closed else self.policy.pause_after(error)

    def aborted_reply(self) -> pb.GenerateResponse | None:
        """The answer to give in place of another attempt, once this client has aborted the request.

        Raises Cancelled for embeddings and rankings, which have no partial answer.
        """
        request = self.call.request
        if not (self.abort and self.abort.is_set()):
            return None
        if not isinstance(request, pb.GenerateRequest):
            raise Cancelled("the request was aborted")
        ended = [
            pb.Completion(index=i, finish_reason=pb.FINISH_REASON_ABORTED) for i in range(request.n or 1)
        ]
        diagnostics = pb.Diagnostics(trace_id=self.trace_id)
        return pb.GenerateResponse(request_id=request.request_id, completions=ended, diagnostics=diagnostics)

    def cancelled(self) -> Cancelled:
        return Cancelled("the client was closed" if self.endpoint.closed else "the call was cancelled")

    def failure(self, status: Any) -> ShoalError:
        """The error for a failed call, blocking or asynchronous."""
        code, message = status.code(), status.details() or ""
        if code is grpc.StatusCode.CANCELLED and self.endpoint.closed:
            return self.cancelled()
        metadata = [*(status.initial_metadata() or ()), *(status.trailing_metadata() or ())]
        if any(key == "grpc-status-details-bin" for key, _ in metadata):
            error = from_status(code, message or code.name, metadata)
        else:
            error = from_status(code, self._explain(code, message) or code.name, metadata)
            error._not_sent = was_not_sent(code, message)
            error._misconfigured = error._not_sent and is_misconfigured(message)
        has_span = any(name == "traceparent" for name, _ in self.metadata)
        if not error.trace_id and (has_span or not error._not_sent):  # Otherwise no server has seen the id.
            error.trace_id = self.trace_id
        return error

    def _explain(self, code: grpc.StatusCode, message: str) -> str:
        """Rewords an error that came from gRPC itself, and not from a service."""
        address = self.endpoint.address
        if code is grpc.StatusCode.DEADLINE_EXCEEDED and self.timeout <= LONGEST_SECONDS:
            earlier = self.policy.last_failure and f"; an earlier attempt failed: {self.policy.last_failure}"
            return f"{address} did not finish within the timeout of {self.timeout:g} s{earlier}"
        if code is grpc.StatusCode.UNAVAILABLE:
            refused = "Connection refused" in message
            return f"cannot reach {address}: " + (
                "connection refused; is Shoal running?" if refused else explain(message, self.endpoint.tls)
            )
        if code is grpc.StatusCode.UNIMPLEMENTED and message in ("", "Method not found!"):
            return f"{address} does not serve {self.call.path[1:]}; is that the right port, and release?"
        return message
