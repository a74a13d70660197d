"""Runs the work on a request so that streams keep their pace, and its peak of memory has a bound."""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shoal.process.heap import trim_heap

T = TypeVar("T")

# The classes of request, by their bytes. Parsing or rendering one may take 20 times its size in memory.
QUICK_BYTES = 2**12  # less work than handing it to a thread
SMALL_BYTES = 2**16  # several at a time
MEDIUM_BYTES = 2**20  # one at a time, beside one that is larger still


class Background:
    def __init__(self) -> None:
        self._medium, self._large = _SerialThread(), _SerialThread()
        self._turn = asyncio.Lock()

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """A request of `size` bytes waits only for others of its own class."""
        if size < QUICK_BYTES:
            return work()
        if size <= SMALL_BYTES:
            return await asyncio.to_thread(work)
        if size <= MEDIUM_BYTES:
            return await self._medium.run(work)
        return await self._large.run(work, then=trim_heap)

    async def pause(self) -> None:
        """For long work on the event loop, between its slices. One slice runs in each turn of the loop."""
        async with self._turn:
            await asyncio.sleep(0)


class _SerialThread:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        # Work waits here and not in the executor's queue, which would keep a cancelled request in memory.
        self._free = asyncio.Lock()

    async def run(self, work: Callable[[], T], then: Callable[[], None] = lambda: None) -> T:
        def attempt() -> T:
            try:
                return work()
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # Their variables hold what was parsed.
                raise
            finally:
                then()

        await self._free.acquire()
        loop = asyncio.get_running_loop()
        running = self._thread.submit(attempt)
        running.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(self._free.release))
        return await asyncio.wrap_future(running)
