"""Sends a query's generations as a stream of server-sent events."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

from shoal.apis.reply import Choice, Event, Reply, Totals
from shoal.common.errors import RequestError
from shoal.tokenizer.api.http.exchange import Exchange
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.requests.generation import Delta, Generation
from shoal.v1 import inference_pb2 as pb

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 10  # Proxies cut a connection that is silent, commonly after 30 or 60 s.


class EventStream:
    def __init__(
        self, exchange: Exchange, reply: Reply[Any], generations: Sequence[Generation], background: Background
    ) -> None:
        self._exchange, self._reply, self._generations = exchange, reply, generations
        self._background = background
        self._writing = asyncio.Lock()  # A long event is written in parts, and no other may come between.
        self._last_write = time.monotonic()
        self._totals = Totals(pb.Usage(), [each.diagnostics() for each in generations])
        self._counted = [pb.Usage() for _ in generations]

    async def run(self) -> None:
        """The headers wait until every request has passed its checks, so that a refusal has its status."""
        for number in range(len(self._generations)):
            self._count(number)
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            await self._start()
            await together(self._relay(*each) for each in enumerate(self._generations))
            await self._stop_other_writers()
        finally:
            keeping_alive.cancel()
        await self._send(self._reply.closing(self._totals))
        await self._exchange.response.write_eof()

    async def _start(self) -> None:
        try:
            await together(generation.started() for generation in self._generations)
        except RequestError:
            await self._stop_other_writers()
            raise
        async with self._writing:
            await self._open()

    async def _relay(self, number: int, generation: Generation) -> None:
        try:
            while deltas := await generation.deltas():
                async with self._writing:
                    self._count(number)
                    for delta in deltas:
                        await self._send(
                            self._reply.events(choice_of(number, generation, delta), self._totals)
                        )
                    if len(self._generations) > 1:  # Thousands may have something to send in one turn.
                        await self._background.pause()
        except RequestError:
            await self._stop_other_writers()
            raise
        self._count(number)

    async def _keep_alive(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._last_write + KEEP_ALIVE_SECONDS - time.monotonic())
                async with self._writing:
                    if time.monotonic() - self._last_write >= KEEP_ALIVE_SECONDS:
                        await self._open()
                        await self._exchange.send_comment("keep-alive")
                        await self._send(self._reply.keep_alive())
                        self._last_write = time.monotonic()
        except ConnectionError:
            pass  # The caller is gone, and so its handler is being cancelled.

    async def _stop_other_writers(self) -> None:
        """Waits for the event that is being written. No other may come before the ending, or the error."""
        await self._writing.acquire()

    async def _open(self) -> None:
        if not self._exchange.response.prepared:
            await self._exchange.open_stream(self._reply.failing)
            await self._send(self._reply.opening())

    async def _send(self, events: Iterable[Event]) -> None:
        for event in events:
            await self._exchange.send(event)
            self._last_write = time.monotonic()

    def _count(self, number: int) -> None:
        """Brings the usage up to date for one prompt, without adding all of them up again."""
        total, old, new = self._totals.usage, self._counted[number], self._generations[number].usage()
        for field, value in new.ListFields():
            setattr(total, field.name, getattr(total, field.name) + value - getattr(old, field.name))
        self._counted[number] = new


def choice_of(number: int, generation: Generation, delta: Delta) -> Choice:
    return Choice(number, *delta, generation.prompt(), generation.prompt_scores.slices)


async def together(works: Iterable[Awaitable[T]]) -> list[T]:
    """The first failure ends them all."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
