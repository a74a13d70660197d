"""A request's body, from its first byte to the requests that it holds, with the cheap limits first."""

import asyncio
import json
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from shoal.common.errors import invalid
from shoal.rpc.ports import MAX_MESSAGE_BYTES
from shoal.tokenizer.api.http.exchange import HttpError
from shoal.tokenizer.cost.background import SMALL_BYTES, Background
from shoal.tokenizer.cost.budget import Share
from shoal.tokenizer.cost.json_values import MAX_DEPTH, JsonValues
from shoal.tokenizer.requests.front_door import UPLOAD_SECONDS

T = TypeVar("T")

MAX_BODY_VALUES = 2_500_000
STALL_SECONDS = 30
_RESERVE_FOR_WHOLE_BODIES = 1 / 8  # Uploads that stall, however small, must not keep out those that came.

# The parser lets go of the GIL only inside a Python function, and a body may hold millions of numbers.
_DECODER = json.JSONDecoder(parse_int=lambda text: int(text), parse_float=lambda text: float(text))


async def read_query(
    request: web.Request, read: Callable[[object], T], share: Share, background: Background
) -> T:
    """Nothing of the body is kept but the query."""
    body = bytearray()
    try:
        await _receive(request, body, share, background)
    except BaseException:
        body.clear()  # The traceback would keep it, uncounted, until the refusal has been sent.
        raise
    return await background.run(len(body), lambda: read(_parse(body)))


async def _receive(request: web.Request, body: bytearray, share: Share, background: Background) -> None:
    """The limit and the budget count bytes as they are after any Content-Encoding is undone."""
    _check_size(request.content_length or 0)
    loop = asyncio.get_running_loop()
    deadline = loop.time() + UPLOAD_SECONDS
    try:
        while not request.content.at_eof():
            if not (chunk := request.content.read_nowait()):
                async with asyncio.timeout_at(min(deadline, loop.time() + STALL_SECONDS)):
                    chunk = await request.content.readany()
            _check_size(len(body) + len(chunk))
            reserve = 0 if request.content.is_eof() else _RESERVE_FOR_WHOLE_BODIES
            share.resize(len(body) + len(chunk), reserve)
            body += chunk
            if len(body) > SMALL_BYTES and "Content-Encoding" in request.headers:
                await background.pause()  # Inflating needs nothing from the network, and so never waits.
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
            JsonValues(MAX_BODY_VALUES, "a body").add(bytes(body), "the body")
        text = body.decode(errors="surrogatepass")
        body.clear()  # As text, and again as values, it may take four times as much.
        return _DECODER.decode(text)
    except ValueError as error:
        problem = str(error)  # The error itself holds the whole text, and is let go.
    raise invalid(f"the body is not JSON: {problem}")
