"""gRPC servers and channels, with the options that a cluster needs and gRPC's defaults lack."""

import socket
import sys
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shoal.common.addresses import split_address
from shoal.common.errors import SetupError
from shoal.common.settings import PublicSettings, Settings, TokenizerSettings
from shoal.rpc import tls
from shoal.rpc.lingering import LingeringInterceptor

MAX_MESSAGE_BYTES = 16 * 2**20  # of an HTTP body too
# One job may hold a whole message's worth of request, and the tokens made since.
_MAX_FRAME_BYTES = 256 * 2**20
# A balancer such as a Kubernetes Service picks a replica once for each connection, so callers reach a new
# replica only by connecting again. Calls that are running stay on the old connection until they end.
CONNECTION_AGE_SECONDS = 300.0


def _common_options(between_services: bool) -> list[tuple[str, int]]:
    """Between services, a frozen peer is noticed within the ping interval plus the ping timeout."""
    interval, timeout = (3_000, 5_000) if between_services else (60_000, 600_000)
    return [
        ("grpc.max_receive_message_length", _MAX_FRAME_BYTES if between_services else MAX_MESSAGE_BYTES),
        ("grpc.max_send_message_length", -1),
        ("grpc.keepalive_time_ms", interval),
        ("grpc.keepalive_timeout_ms", timeout),
        ("grpc.http2.ping_timeout_ms", timeout),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def open_channel(address: str, settings: Settings) -> grpc.aio.Channel:
    """A channel to another service."""
    options: list[tuple[str, int | str]] = [
        *_common_options(between_services=True),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if secure := tls.cluster_channel_credentials(settings):
        # Workers are dialled by whatever address they have today, which no certificate can list.
        options.append(("grpc.ssl_target_name_override", settings.cluster_tls_name))
        return grpc.aio.secure_channel(address, secure, options)
    return grpc.aio.insecure_channel(address, options)


def credentials(keys: str | None) -> tuple[tuple[str, str], ...]:
    """The metadata that authenticates a call. Of several keys, one on each line, it sends the first."""
    return (("authorization", f"Bearer {keys.splitlines()[0]}"),) if keys else ()


class GrpcServer:
    """A server for one service, with health and reflection. It binds when made, and answers on `start`."""

    @classmethod
    def public(cls, flag: str, address: str, service: str, settings: PublicSettings) -> "GrpcServer":
        secure = tls.public_credentials(settings.tls_cert, settings.tls_key)
        return cls(flag, address, service, False, secure, replicated=isinstance(settings, TokenizerSettings))

    @classmethod
    def internal(cls, flag: str, address: str, service: str, settings: Settings) -> "GrpcServer":
        return cls(flag, address, service, True, tls.cluster_server_credentials(settings))

    def __init__(
        self,
        flag: str,
        address: str,
        service: str,
        between_services: bool,
        secure: grpc.ServerCredentials | None,
        replicated: bool = False,
    ) -> None:
        """A `replicated` service closes connections after CONNECTION_AGE_SECONDS, to spread its callers."""
        self.alive, self.ready = True, False
        self._service = service
        self._health = health.aio.HealthServicer()
        # gRPC varies the age by a tenth, and by default sets no limit on the calls that outlast it.
        ageing = [("grpc.max_connection_age_ms", int(1000 * CONNECTION_AGE_SECONDS))] if replicated else []
        self._server = grpc.aio.server(
            interceptors=[LingeringInterceptor(service)] if replicated and sys.platform == "linux" else [],
            options=[
                *_common_options(between_services),
                *ageing,
                ("grpc.so_reuseport", 0),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
                # A burst must reach the scheduler's queue, which refuses with a reason; gRPC would cancel it.
                ("grpc.server.max_pending_requests", 100_000),
                ("grpc.server.max_pending_requests_hard_limit", 100_000),
                ("grpc.server_max_unrequested_time_in_server", 600),  # seconds; its default is 30
            ],
        )
        # gRPC gives no reason when it cannot bind, and is content with any one of a name's addresses.
        listening_socket(flag, address).close()
        try:
            if secure:
                self.number = self._server.add_secure_port(address, secure)
            else:
                self.number = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise SetupError(f"{flag} {address}: cannot listen there: {error}") from None
        self.address = f"{split_address(address)[0]}:{self.number}"

    async def start(self, add: Callable[[Any, grpc.aio.Server], None], servicer: object) -> None:
        add(servicer, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = (self._service, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)
        await self.set_ready(False)
        await self._server.start()

    async def set_ready(self, ready: bool) -> None:
        self.ready = ready
        await self.set_health(self._service, ready)

    async def set_health(self, name: str, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        await self._health.set(name, status.SERVING if serving else status.NOT_SERVING)

    async def fail_liveness(self) -> None:
        self.alive = False
        await self._health.enter_graceful_shutdown()

    async def stop(self, grace: float = 1.0) -> None:
        """Refuses new calls, and cancels those still open after `grace`."""
        await self._server.stop(grace)


def listening_socket(flag: str, address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        family, *_, where = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        dual_stack = host == "[::]" and socket.has_dualstack_ipv6()
        return socket.create_server(where[:2], family=family, dualstack_ipv6=dual_stack)
    except (OSError, UnicodeError) as error:
        reason = str(error.args[-1]).partition(" (while")[0]
        raise SetupError(f"{flag} {address}: cannot listen there: {reason}") from None
