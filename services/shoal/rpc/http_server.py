"""HTTP servers: how one is bound and stopped, and the one at --metrics-listen."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable, Iterable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from shoal.common.addresses import split_address
from shoal.rpc.calls import has_valid_key
from shoal.rpc.http_deadlines import Connections, Deadlines
from shoal.rpc.ports import CONNECTION_AGE_SECONDS, GrpcServer, listening_socket
from shoal.telemetry.metrics import CONTENT_TYPE, Metrics

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
log = logging.getLogger(__name__)

# Load balancers keep idle connections up to 600 s.
DEADLINES = Deadlines(headers=30, idle=620, write=60, age=CONNECTION_AGE_SECONDS)
_BACKLOG = 4_096  # A burst must reach the scheduler's queue, which can refuse with a reason.


class HttpServer:
    """Binds its port when it is made, and answers after `start`. A caller's hang-up cancels its handler."""

    def __init__(
        self,
        flag: str,
        address: str,
        cert: str | None = None,
        key: str | None = None,
        deadlines: Deadlines = DEADLINES,
    ) -> None:
        self._tls = None
        if cert:
            self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            self._tls.load_cert_chain(cert, key)
        self._socket, host = listening_socket(flag, address), split_address(address)[0]
        self.url = f"{'https' if cert else 'http'}://{host}:{self._socket.getsockname()[1]}"
        self._connections = Connections(deadlines)
        self._application = web.Application(middlewares=[self._connections.middleware])
        self._application.on_response_prepare.append(self._connections.close_if_old)
        self._runner = web.AppRunner(
            self._application, handler_cancellation=True, shutdown_timeout=1.0, access_log=None
        )

    async def start(self, routes: Iterable[web.RouteDef]) -> None:
        logging.getLogger("aiohttp.server").addFilter(_is_server_fault)
        self._application.add_routes(routes)
        await self._runner.setup()
        serve = self._runner.server
        assert serve is not None
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: self._connections.watch(serve()),
            sock=self._socket,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=self._connections.deadlines.headers if self._tls else None,
        )
        self._enforcer = asyncio.create_task(self._connections.enforce())

    def hang_up(self) -> None:
        """Closes each connection once it is idle, so that its caller goes to the balancer again."""
        if self._runner.server:
            self._runner.server.pre_shutdown()

    async def stop(self) -> None:
        """Refuses new connections, and breaks those that are still being answered after a moment."""
        self._listener.close()
        self._enforcer.cancel()
        await self._runner.cleanup()


def probe(condition: Callable[[], bool]) -> Handler:
    async def answer(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if condition() else web.Response(status=503, text="unavailable\n")

    return answer


def scrape(metrics: Metrics, key: str | None) -> Handler:
    async def answer(request: web.Request) -> web.Response:
        if not has_valid_key(request.headers, key):
            raise web.HTTPUnauthorized(
                text="the key is missing or wrong\n", headers={"WWW-Authenticate": "Bearer"}
            )
        return web.Response(body=metrics.render(), headers={"Content-Type": CONTENT_TYPE})

    return answer


async def serve_metrics(
    address: str,
    key: str | None,
    metrics: Metrics,
    watched: GrpcServer,
    can_serve: Callable[[], bool] = lambda: True,
) -> None:
    """Serves until the process ends, so that a drain can be watched. The probes mirror `watched`."""
    port = HttpServer("--metrics-listen", address)
    await port.start(
        [
            web.get("/metrics", scrape(metrics, key)),
            web.get("/health", probe(lambda: watched.alive)),
            web.get("/ready", probe(lambda: watched.alive and watched.ready and can_serve())),
        ]
    )
    log.info("metrics are at %s/metrics", port.url)


def _is_server_fault(record: logging.LogRecord) -> bool:
    """aiohttp answers malformed HTTP with 400, but also logs a traceback that quotes it."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError)
    )
