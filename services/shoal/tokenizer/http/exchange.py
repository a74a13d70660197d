"""One HTTP request and its response: the key, the span, JSON in and out, and errors in OpenAI's shape."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from shoal.openai_format import BadField, error_reply
from shoal.runtime import tracing
from shoal.runtime.calls import TRACE_ID, Call, Door
from shoal.runtime.errors import Code, RequestError, invalid
from shoal.runtime.web import MAX_BODY_BYTES, Handler

UPLOAD_SECONDS = 300

encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


class HttpError(RequestError):
    """A refusal that has an HTTP status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(Code.INVALID_ARGUMENT, message)
        self.status = status


class Exchange:
    def __init__(self, request: web.Request, call: Call) -> None:
        self.request, self.call = request, call
        self.asked: object = None  # the parsed body, in whose terms an error is worded
        trace_id = tracing.trace_id(call.span)
        # OpenAI's clients show x-request-id with answers and errors alike.
        self.response = web.StreamResponse(headers={TRACE_ID: trace_id, "x-request-id": trace_id})

    async def body(self) -> bytes:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                return await self.request.read()
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {UPLOAD_SECONDS} s") from None
        except web.HTTPRequestEntityTooLarge:
            raise HttpError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes") from None
        except web.RequestPayloadError:
            raise invalid("the body does not match its Content-Encoding or Transfer-Encoding") from None

    async def answer(self, text: str) -> None:
        body = text.encode(errors="replace")  # An error may quote a lone surrogate.
        self.response.content_type, self.response.content_length = "application/json", len(body)
        await self.response.prepare(self.request)
        await self.response.write_eof(b"" if self.request.method == "HEAD" else body)

    async def open_stream(self) -> None:
        self.response.content_type = "text/event-stream"
        self.response.charset = "utf-8"
        self.response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        await self.response.prepare(self.request)

    async def send(self, event: str) -> None:
        # JSON escapes the line ends of SSE, but many readers split at those of Unicode too.
        if not event.isascii():
            event = event.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
        await self.response.write(f"data: {event}\n\n".encode(errors="replace"))

    async def fail(self, error: RequestError, param: str | None) -> None:
        """A stream that has begun ends with the error as its last event, and without [DONE]."""
        status, body = error_reply(error.code.name, str(error), param, self.asked)
        if self.response.prepared:
            await self.send(encode(body))
            return
        self.response.set_status(error.status if isinstance(error, HttpError) else status)
        if error.retry_after:
            self.response.headers["Retry-After"] = str(max(1, round(error.retry_after)))
        if error.code is Code.UNAUTHENTICATED:
            self.response.headers["WWW-Authenticate"] = "Bearer"
        if error.code is Code.UNAVAILABLE:
            self.response.force_close()  # A retry may then reach another replica.
        await self.answer(encode(body))


def through(door: Door, route: str, serve: Callable[[Exchange], Awaitable[None]], method: str) -> Handler:
    """What `Door.call` is to gRPC."""
    name = f"{method} {route}"

    async def handle(request: web.Request) -> web.StreamResponse:
        attributes = {"http.request.method": method, "http.route": route, "url.scheme": request.scheme}
        call = door.open(name, request.headers, attributes)
        exchange = Exchange(request, call)
        failure: Code | None = Code.CANCELLED
        try:
            door.check_key(request.headers)
            await serve(exchange)
            failure = None
        except ConnectionError:  # A write learnt first that the caller is gone.
            pass
        except Exception as error:
            param = error.param if isinstance(error, BadField) else None
            refusal = call.explain(error) if param is None else invalid(str(error))
            failure = refusal.code
            with suppress(ConnectionError):
                await exchange.fail(refusal, param)
        finally:
            if exchange.response.prepared:
                call.span.set_attribute("http.response.status_code", exchange.response.status)
            door.close(call, failure)
        return exchange.response

    return handle
