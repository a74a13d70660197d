"""One HTTP request and its response: the key, the span, JSON in and out, and errors in its API's shape."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from aiohttp import HttpVersion11, web

from shoal.apis.errors import ErrorShape, Failure, anthropic_error, failure_of, openai_error
from shoal.apis.fields import BadField
from shoal.apis.json_text import encode
from shoal.apis.reply import Event
from shoal.common.addresses import join_address
from shoal.common.errors import Code, RequestError, invalid
from shoal.rpc.calls import TRACE_ID, CallInterceptor, IncomingCall, drop_tracebacks, has_valid_key
from shoal.rpc.http_deadlines import has_compressed_rest
from shoal.rpc.http_server import Handler
from shoal.telemetry import tracing
from shoal.tokenizer.api.http.origins import AllowedOrigins, cors_headers, is_preflight
from shoal.tokenizer.front_door.door import FrontDoor
from shoal.tokenizer.pools.served_model import ServedModel

_WRITE_CHARACTERS = 2**16

Serve = Callable[["Exchange"], Awaitable[None]]


class HttpError(RequestError):
    """A refusal that has an HTTP status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(Code.INVALID_ARGUMENT, message)
        self.status = status


class Exchange:
    def __init__(
        self, request: web.Request, call: IncomingCall, front_door: FrontDoor, error_shape: ErrorShape | None
    ) -> None:
        """`error_shape` is None on a path that several APIs share, where the headers decide the shape."""
        self.request, self.call, self.front_door = request, call, front_door
        self.names: Mapping[str, str] = {}  # the body's names for the protos' fields, for rewording errors
        self.model: ServedModel | None = None  # once the request has been bound to one
        self.speaks_anthropic = "anthropic-version" in request.headers
        self._error_shape = error_shape or (anthropic_error if self.speaks_anthropic else openai_error)
        self._error_events: Callable[[Failure], Iterable[Event]] = lambda _: ()
        # OpenAI's clients show x-request-id with answers and errors alike, and Anthropic's show request-id.
        ids = dict.fromkeys((TRACE_ID, "x-request-id", "request-id"), tracing.trace_id(call.span))
        self.response = web.StreamResponse(headers=ids)

    async def answer(self, pieces: Iterable[str]) -> None:
        """Sends JSON text: with a Content-Length if it is short, and otherwise in chunks as it is made."""
        self.response.content_type = "application/json"
        rest = await self._write_all_but_last(pieces, _utf8)
        if not self.response.prepared:
            self.response.content_length = len(rest)
            await self.response.prepare(self.request)
        await self.response.write_eof(b"" if self.request.method == "HEAD" else rest)

    async def open_stream(self, error_events: Callable[[Failure], Iterable[Event]]) -> None:
        self._error_events = error_events
        self.response.content_type = "text/event-stream"
        self.response.charset = "utf-8"
        self.response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        await self._begin_without_length()

    async def send(self, events: Iterable[Event]) -> bool:
        """Writes events, together if they are short. Returns whether there were any.

        Calls must not overlap, since long events are written in parts.
        """
        pieces = _event_pieces(events)
        if (first := next(pieces, None)) is None:
            return False
        await self.response.write(await self._write_all_but_last(chain([first], pieces), _event_bytes))
        return True

    async def end_stream(self, events: Iterable[Event]) -> None:
        """Writes the last events together with the stream's end."""
        await self.response.write_eof(await self._write_all_but_last(_event_pieces(events), _event_bytes))

    async def fail(self, error: RequestError, param: str | None) -> None:
        """Sends an error. `param` is the field at fault, if the message already uses the body's names."""
        if isinstance(error, HttpError):
            failure = Failure(error.status, None, str(error))
        elif param is not None:
            failure = Failure(400, None, str(error), param)
        else:
            context_length = self.model.context_length if self.model else 0
            failure = failure_of(error.code.name, error.reason, str(error), self.names, context_length)
        if self.response.prepared:
            await self.send(self._error_events(failure))
            return
        self.response.set_status(failure.status)
        if error.retry_after:
            self.response.headers["Retry-After"] = str(max(1, round(error.retry_after)))
        if error.code is Code.UNAUTHENTICATED:
            self.response.headers["WWW-Authenticate"] = "Bearer"
        if error.code is Code.UNAVAILABLE:
            self.response.force_close()  # A retry may then reach another replica.
        if has_compressed_rest(self.request):
            self.response.force_close()
        await self.answer([encode(self._error_shape(failure))])

    async def _begin_without_length(self) -> None:
        if self.request.version < HttpVersion11:
            self.response.force_close()  # HTTP/1.0 has no chunks, so only a close can mark the end.
        await self.response.prepare(self.request)

    async def _write_all_but_last(self, pieces: Iterable[str], to_bytes: Callable[[str], bytes]) -> bytes:
        """Writes at the caller's pace, and lets other calls run between writes. Returns a short remainder."""
        text = ""
        for piece in pieces:
            text += piece
            if len(text) > _WRITE_CHARACTERS:
                await self._begin_without_length()
                for start in range(0, len(text), _WRITE_CHARACTERS):
                    await self.response.write(to_bytes(text[start : start + _WRITE_CHARACTERS]))
                    await self.front_door.background.yield_to_loop()
                text = ""
        return to_bytes(text)


def _peer(request: web.Request) -> str:
    """The caller's address, or "" if it has already disconnected."""
    address = request.transport and request.transport.get_extra_info("peername")
    if not address:
        return ""
    host, port, *_ = address
    return join_address(host, port)


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")  # An error may quote a lone surrogate.


def _event_pieces(events: Iterable[Event]) -> Iterator[str]:
    for event in events:
        yield f"event: {event.name}\ndata: " if event.name else "data: "
        yield from event.data
        yield "\n\n"


def _event_bytes(text: str) -> bytes:
    """Encodes events. JSON escapes the line ends of SSE, but many readers split at Unicode's too."""
    if not text.isascii():
        text = text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
    return _utf8(text)


@dataclass(frozen=True)
class HttpInterceptor:
    """Surrounds each HTTP request as `CallInterceptor.call` does a gRPC call, and adds CORS."""

    interceptor: CallInterceptor
    origins: AllowedOrigins
    front_door: FrontDoor

    def handler(
        self, method: str, route: str, serve: Serve, error_shape: ErrorShape | None = None
    ) -> Handler:
        name = f"{method} {route}"

        async def handle(request: web.Request) -> web.StreamResponse:
            attributes = {"http.request.method": method, "http.route": route, "url.scheme": request.scheme}
            call = self.interceptor.open(name, request.headers, attributes, peer=_peer(request))
            exchange = Exchange(request, call, self.front_door, error_shape)
            failure: Code | None = Code.CANCELLED
            broke_off = False
            try:
                await self._admit(exchange, serve)
                failure = None
            except asyncio.CancelledError as cancelled:
                drop_tracebacks(cancelled)
                raise
            except ConnectionError as error:  # A write learnt first that the caller is gone.
                drop_tracebacks(error)
            except Exception as error:
                param = error.param if isinstance(error, BadField) else None
                refusal = call.explain(error) if param is None else invalid(str(error))
                failure, broke_off = refusal.code, exchange.response.prepared
                self.interceptor.note_failure(call, refusal)
                drop_tracebacks(error)
                with suppress(ConnectionError):
                    await exchange.fail(refusal, param)
            finally:
                if exchange.response.prepared:
                    call.span.set_attribute("http.response.status_code", exchange.response.status)
                if failure is Code.CANCELLED:  # HTTP has no status code for a caller that hangs up.
                    call.span.set_attribute("shoal.error.reason", failure.name)
                self.interceptor.close(call, failure, broke_off)
            return exchange.response

        return handle

    async def _admit(self, exchange: Exchange, serve: Serve) -> None:
        request, response = exchange.request, exchange.response
        if (origin := request.headers.get("Origin")) is not None:
            if self.origins.allows(origin):
                response.headers.update(cors_headers(request))
                if is_preflight(request):
                    response.set_status(204)
                    await response.prepare(request)
                    return
            # A desktop app or a proxy may send an Origin. A web page cannot send a key without a preflight.
            elif not (self.interceptor.key and has_valid_key(request.headers, self.interceptor.key)):
                raise HttpError(
                    403, f"pages of {origin[:200]!r} may not call this API; see --allowed-origins"
                )
        self.interceptor.check_key(request.headers)
        await serve(exchange)
