"""The sending end of a stream between two services."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import grpc
from google.protobuf.message import Message

Item = TypeVar("Item", bound=Message)

FRAME_BYTES = 2**20

# A worker reports at least this often, even in the middle of a long step.
HEARTBEAT_SECONDS = 1.0


class Outbox(Generic[Item]):
    """Gathers all items that are ready into one frame. `put` never waits.

    The queue needs no bound: a peer that stops reading also stops answering pings, which ends the stream.
    """

    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self._filled = asyncio.Event()

    def put(self, item: Item) -> None:
        self._items.append(item)
        self._filled.set()

    async def take(self) -> list[Item]:
        """The next frame's items, which stop once they pass FRAME_BYTES."""
        await self._filled.wait()
        items, size = [], 0
        while self._items and size < FRAME_BYTES:
            items.append(self._items.popleft())
            size += items[-1].ByteSize() if self._items else 0
        if not self._items:
            self._filled.clear()
        return items

    async def pump(self, write: Callable[[list[Item]], Awaitable[None]]) -> None:
        """Writes frames until cancelled, or until the stream breaks, which its reader will see too."""
        while True:
            items = await self.take()
            try:
                await write(items)
            except (grpc.aio.BaseError, asyncio.InvalidStateError):
                return
