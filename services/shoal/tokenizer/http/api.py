"""The endpoints, as a translation to and from the front door."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from aiohttp import web

from shoal.openai_format import READERS, Query, Reply
from shoal.runtime.calls import Door
from shoal.runtime.errors import invalid
from shoal.tokenizer.front import QUICK_BYTES, Front
from shoal.tokenizer.generation import Generation
from shoal.tokenizer.http.exchange import Exchange, HttpError, encode, through

T = TypeVar("T")


class Api:
    def __init__(self, front: Front, door: Door, pieces: Sequence[bytes]) -> None:
        self._front, self._door, self._pieces = front, door, pieces
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        door = self._door
        return [
            *(
                web.post(path, through(door, path, partial(self._generate, read), "POST"))
                for path, read in READERS.items()
            ),
            web.get("/v1/models", through(door, "/v1/models", self._models, "GET")),
            web.get("/v1/models/{model:.+}", through(door, "/v1/models/{model}", self._model, "GET")),
            web.route("*", "/{path:.*}", through(door, "unknown", _unknown, "HTTP")),
        ]

    async def _models(self, exchange: Exchange) -> None:
        await exchange.answer(encode({"object": "list", "data": [self._card()]}))

    async def _model(self, exchange: Exchange) -> None:
        self._front.check_model(exchange.request.match_info["model"])
        await exchange.answer(encode(self._card()))

    def _card(self) -> dict[str, object]:
        model = self._front.describe_model()
        return {
            "id": model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "shoal",
            "max_model_len": model.context_length,
        }

    async def _generate(self, read: Callable[[object], Query], exchange: Exchange) -> None:
        """The answer is written inside the front door, so that a drain waits for it."""
        body = await exchange.body()
        slow = len(body) >= QUICK_BYTES
        exchange.asked = await _run(lambda: _parse(body), slow)
        query = await _run(lambda: read(exchange.asked), slow)
        reply = Reply(query, self._front.name, self._pieces)
        async with AsyncExitStack() as stack:
            generations = []
            for request in query.requests:
                call = exchange.call
                if len(query.requests) > 1:
                    call = replace(
                        call, span=stack.enter_context(self._door.tracing.stage("prompt", call.span))
                    )
                generations.append(
                    await stack.enter_async_context(self._front.generate(request, call, query.stream))
                )
            if query.stream:
                await _stream(exchange, query, reply, generations)
                return
            responses = await _together(generation.response() for generation in generations)
            slow = sum(response.ByteSize() for response in responses) >= QUICK_BYTES
            await exchange.answer(await _run(lambda: encode(reply.whole(responses)), slow))


async def _stream(exchange: Exchange, query: Query, reply: Reply, generations: list[Generation]) -> None:
    async def relay(number: int, generation: Generation) -> None:
        while deltas := await generation.deltas():
            usages = [each.usage() for each in generations] if query.usage_throughout else ()
            prompt = generation.prompt() if query.echo else None
            for delta in deltas:
                if chunk := reply.chunk(number, delta, prompt, usages):
                    await exchange.send(encode(chunk))

    await _together(generation.started() for generation in generations)
    await exchange.open_stream()
    await _together(relay(*each) for each in enumerate(generations))
    if query.usage_at_end:
        await exchange.send(encode(reply.usage_chunk([each.usage() for each in generations])))
    await exchange.send("[DONE]")
    await exchange.response.write_eof()


async def _unknown(exchange: Exchange) -> None:
    method, path = exchange.request.method, exchange.request.path
    if path in READERS:
        exchange.response.headers["Allow"] = "POST"
        raise HttpError(405, f"{path} takes POST, not {method}")
    known = ", ".join(f"POST {each}" for each in READERS)
    raise HttpError(404, f"there is no {method} {path[:200]}; there are {known} and GET /v1/models")


def _parse(body: bytes) -> object:
    try:
        return json.loads(body)
    except ValueError as error:
        raise invalid(f"the body is not JSON: {error}") from None
    except RecursionError:
        raise invalid("the body is nested too deeply") from None


async def _run(work: Callable[[], T], slow: bool) -> T:
    """Slow work goes to a thread, so that streams keep their pace."""
    return await asyncio.to_thread(work) if slow else work()


async def _together(works: Iterable[Awaitable[T]]) -> list[T]:
    """The first failure ends them all."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
