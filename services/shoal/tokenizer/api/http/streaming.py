"""Sends a query's generations as a stream of server-sent events."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any

from shoal.apis.reply import Choice, Event, Reply, Totals
from shoal.common.errors import RequestError
from shoal.tokenizer.api.http.exchange import Exchange
from shoal.tokenizer.requests.generation import Delta, GenerationState
from shoal.v1 import inference_pb2 as pb

KEEP_ALIVE_SECONDS = 10  # Proxies cut a connection that is silent, commonly after 30 or 60 s.


class EventStream:
    def __init__(self, exchange: Exchange, reply: Reply[Any], generations: Sequence[GenerationState]) -> None:
        self._exchange, self._reply, self._generations = exchange, reply, generations
        self._writing = asyncio.Lock()  # A long event is written in parts, and no other may come between.
        self._last_write = time.monotonic()
        self._totals = Totals(pb.Usage(), [each.diagnostics for each in generations])
        self._counted = [pb.Usage() for _ in generations]

    async def run(self) -> None:
        """The headers wait until every request has passed its checks, so that a refusal sets the status."""
        for number in range(len(self._generations)):
            self._update_usage(number)
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            await self._start()
            await gather_or_cancel(self._relay(*each) for each in enumerate(self._generations))
            await self._stop_other_writers()
        finally:
            keeping_alive.cancel()
        await self._exchange.end_stream(self._reply.end_events(self._totals))

    async def _start(self) -> None:
        try:
            await gather_or_cancel(generation.wait_until_started() for generation in self._generations)
        except RequestError:
            await self._stop_other_writers()
            raise
        async with self._writing:
            await self._open()

    async def _relay(self, number: int, generation: GenerationState) -> None:
        try:
            while deltas := await generation.deltas():
                async with self._writing:
                    self._update_usage(number)
                    for delta in deltas:
                        await self._send(
                            self._reply.delta_events(choice_of(number, generation, delta), self._totals)
                        )
                    if len(self._generations) > 1:  # Thousands of prompts may have output at once.
                        await self._exchange.front_door.background.yield_to_loop()
        except RequestError:
            await self._stop_other_writers()
            raise
        self._update_usage(number)

    async def _keep_alive(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._last_write + KEEP_ALIVE_SECONDS - time.monotonic())
                async with self._writing:
                    if time.monotonic() - self._last_write >= KEEP_ALIVE_SECONDS:
                        await self._open()
                        await self._exchange.response.write(b": keep-alive\n\n")  # an SSE comment
                        await self._send(self._reply.keep_alive_events())
                        self._last_write = time.monotonic()
        except ConnectionError:
            pass  # The caller is gone, and so its handler is being cancelled.

    async def _stop_other_writers(self) -> None:
        """Takes the write lock for good, so that no other event comes before the ending or the error."""
        await self._writing.acquire()

    async def _open(self) -> None:
        if not self._exchange.response.prepared:
            await self._exchange.open_stream(self._reply.error_events)
            await self._send(self._reply.start_events())

    async def _send(self, events: Iterable[Event]) -> None:
        if await self._exchange.send(events):
            self._last_write = time.monotonic()

    def _update_usage(self, number: int) -> None:
        """Updates the total usage for one prompt, without summing over all prompts again."""
        total, old, new = self._totals.usage, self._counted[number], self._generations[number].usage()
        if len(self._generations) == 1:
            total.CopyFrom(new)
            return
        for field, value in new.ListFields():
            setattr(total, field.name, getattr(total, field.name) + value - getattr(old, field.name))
        self._counted[number] = new


def choice_of(number: int, generation: GenerationState, delta: Delta) -> Choice:
    return Choice(number, *delta, generation.prompt(), generation.prompt_scores.slices)


async def gather_or_cancel(awaitables: Iterable[Awaitable[None]]) -> None:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    first, *others = awaitables
    if not others:  # A task would cost the usual request two turns of the event loop.
        return await first
    tasks = list(map(asyncio.ensure_future, [first, *others]))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
