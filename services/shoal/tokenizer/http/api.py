"""The endpoints, as a translation to and from the front door."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from aiohttp import web

from shoal.apis import READERS, Choice, Query, Reply, encode
from shoal.runtime.calls import Door
from shoal.runtime.errors import RequestError
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.cost.budget import COPIES_BYTES, Budget, Share
from shoal.tokenizer.front import Front
from shoal.tokenizer.generation import Delta, Generation
from shoal.tokenizer.http.body import read_query
from shoal.tokenizer.http.exchange import Exchange, HttpDoor, HttpError
from shoal.tokenizer.http.origins import Origins
from shoal.v1 import inference_pb2 as pb

T = TypeVar("T")


class Api:
    def __init__(self, front: Front, door: Door, origins: Origins, pieces: Sequence[bytes]) -> None:
        self._front, self._pieces = front, pieces
        self._door = HttpDoor(door, origins, front.background)
        self._copies = Budget("the parameters of lists of prompts", COPIES_BYTES, headroom=0)
        self._created = int(time.time())

    def routes(self) -> list[web.RouteDef]:
        handler = self._door.handler
        return [
            *(
                web.post(path, handler("POST", path, partial(self._generate, read)))
                for path, read in READERS.items()
            ),
            web.get("/v1/models", handler("GET", "/v1/models", self._models)),
            web.get("/v1/models/{model:.+}", handler("GET", "/v1/models/{model}", self._model)),
            web.route("*", "/{path:.*}", handler("HTTP", "unknown", _unknown)),
        ]

    async def _models(self, exchange: Exchange) -> None:
        await exchange.answer([encode({"object": "list", "data": [self._card()]})])

    async def _model(self, exchange: Exchange) -> None:
        self._front.check_model(exchange.request.match_info["model"])
        await exchange.answer([encode(self._card())])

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
        front = self._front
        with Share(front.arriving) as arriving, Share(self._copies) as copies:
            query = await read_query(exchange.request, read, arriving, front.background)
            exchange.spellings = query.spellings
            copies.resize(query.copied_bytes)
            requests = await front.background.run(query.copied_bytes, lambda: query.requests)
            async with front.generate(requests, exchange.call, query.stream, query.echo) as generations:
                arriving.resize(0)
                reply = Reply(query, front.name, self._pieces)
                if query.stream:
                    await _stream(exchange, query, reply, generations, front.background)
                else:
                    await _answer(exchange, reply, generations)


async def _answer(exchange: Exchange, reply: Reply, generations: list[Generation]) -> None:
    await _together(generation.ended() for generation in generations)
    choices = (
        _choice(number, generation, delta)
        for number, generation in enumerate(generations)
        for delta in generation.take_all()
    )
    await exchange.answer(reply.whole_text(choices, [each.usage() for each in generations]))


def _choice(number: int, generation: Generation, delta: Delta) -> Choice:
    return Choice(number, *delta, generation.prompt(), generation.prompt_scores.slices)


async def _stream(
    exchange: Exchange, query: Query, reply: Reply, generations: list[Generation], background: Background
) -> None:
    writing = asyncio.Lock()  # A long event is written in parts, and no other may come between them.
    usage = _RunningUsage(generations) if query.usage_throughout else None

    async def relay(number: int, generation: Generation) -> None:
        try:
            while deltas := await generation.deltas():
                async with writing:
                    usages = [usage.update(number)] if usage else ()
                    for delta in deltas:
                        if event := reply.chunk_text(_choice(number, generation, delta), usages):
                            await exchange.send(event)
                    if len(generations) > 1:  # Thousands may have something to send in one turn of the loop.
                        await background.pause()
        except RequestError:
            await writing.acquire()  # for good, since the error is the last event
            raise

    await _together(generation.started() for generation in generations)
    await exchange.open_stream()
    await _together(relay(*each) for each in enumerate(generations))
    if query.usage_at_end:
        await exchange.send([encode(reply.usage_chunk([each.usage() for each in generations]))])
    await exchange.send(["[DONE]"])
    await exchange.response.write_eof()


class _RunningUsage:
    """The usage of all of a stream's prompts, without adding them all up again for each event."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self._generations = generations
        self._counted = [pb.Usage() for _ in generations]
        self._total = pb.Usage()
        for number in range(len(generations)):
            self.update(number)

    def update(self, number: int) -> pb.Usage:
        old, new = self._counted[number], self._generations[number].usage()
        for field, value in new.ListFields():
            name = field.name
            setattr(self._total, name, getattr(self._total, name) + value - getattr(old, name))
        self._counted[number] = new
        return self._total


async def _unknown(exchange: Exchange) -> None:
    method, path = exchange.request.method, exchange.request.path
    if path in READERS:
        exchange.response.headers["Allow"] = "POST"
        raise HttpError(405, f"{path} takes POST, not {method}")
    known = ", ".join(f"POST {each}" for each in READERS)
    raise HttpError(404, f"there is no {method} {path[:200]}; there are {known} and GET /v1/models")


async def _together(works: Iterable[Awaitable[T]]) -> list[T]:
    """The first failure ends them all."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
