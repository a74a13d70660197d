"""Receives and parses a request's body, and checks the cheapest limits first."""

import asyncio
import json
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from shoal.common.errors import invalid
from shoal.rpc.ports import MAX_MESSAGE_BYTES
from shoal.tokenizer.api.http.exchange import Exchange, HttpError
from shoal.tokenizer.cost.background import SMALL_BYTES
from shoal.tokenizer.cost.budget import Reservation
from shoal.tokenizer.cost.json_values import MAX_DEPTH, JsonValueCounter
from shoal.tokenizer.front_door.door import UPLOAD_SECONDS

T = TypeVar("T")

MAX_BODY_VALUES = 2_500_000
STALL_SECONDS = 30
_KEEP_FREE_FOR_WHOLE_BODIES = 1 / 8  # Stalled uploads, however small, must not lock out complete ones.

# The parser releases the GIL only inside a Python function, and a body may hold millions of numbers.
_DECODER = json.JSONDecoder(parse_int=lambda text: int(text), parse_float=lambda text: float(text))


async def read_query(exchange: Exchange, read: Callable[[object], T], reservation: Reservation) -> T:
    """Returns what `read` makes of the body's JSON. The body itself is freed."""
    body = bytearray()
    try:
        await _receive(exchange, body, reservation)
    except BaseException:
        body.clear()  # The traceback would keep the body, uncounted, until the refusal has been sent.
        raise
    return await exchange.front_door.background.run(len(body), lambda: read(_parse(body)))


async def _receive(exchange: Exchange, body: bytearray, reservation: Reservation) -> None:
    """The limit and the budget count bytes as they are after any Content-Encoding is undone."""
    request, background = exchange.request, exchange.front_door.background
    _check_size(request.content_length or 0)
    loop = asyncio.get_running_loop()
    deadline = loop.time() + UPLOAD_SECONDS
    try:
        while not request.content.at_eof():
            if not (chunk := request.content.read_nowait()):
                async with asyncio.timeout_at(min(deadline, loop.time() + STALL_SECONDS)):
                    chunk = await request.content.readany()
            _check_size(len(body) + len(chunk))
            keep_free = 0 if request.content.is_eof() else _KEEP_FREE_FOR_WHOLE_BODIES
            reservation.resize(len(body) + len(chunk), keep_free)
            body += chunk
            if len(body) > SMALL_BYTES and "Content-Encoding" in request.headers:
                await background.yield_to_loop()  # Decompression alone never waits, and so never yields.
    except TimeoutError:
        message = f"the body stalled for {STALL_SECONDS} s, or did not arrive within {UPLOAD_SECONDS} s"
        raise HttpError(408, message) from None
    except web.RequestPayloadError:
        raise invalid("the body does not match its Content-Encoding or Transfer-Encoding") from None


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise HttpError(413, f"the body is over the limit of {MAX_MESSAGE_BYTES:,} bytes")


def _parse(body: bytearray) -> object:
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body[:] = body.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
        if len(body) > SMALL_BYTES or body.count(b"[") + body.count(b"{") > MAX_DEPTH:
            JsonValueCounter(MAX_BODY_VALUES, "a body").add(bytes(body), "the body")
        text = body.decode(errors="surrogatepass")
        body.clear()  # The text, and then its values, may each take four times the memory of the bytes.
        return _DECODER.decode(text)
    except ValueError as error:
        problem = str(error)  # The error holds the whole text, so it must not become the refusal's context.
    raise invalid(f"the body is not JSON: {problem}")
