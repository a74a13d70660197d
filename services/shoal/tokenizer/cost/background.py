"""Runs heavy work off the event loop, so that streams keep their pace and peak memory is bounded."""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shoal.process.heap import trim_heap

T = TypeVar("T")

# The size classes of requests. Parsing or rendering a request may take 20 times its size in memory.
QUICK_BYTES = 2**12  # Below this, the work runs inline, which is quicker than handing it to a thread.
SMALL_BYTES = 2**16  # Up to this, several run at a time.
MEDIUM_BYTES = 2**20  # Up to this, one runs at a time. Larger requests take turns on a second thread.


class Background:
    def __init__(self) -> None:
        self._medium, self._large = _SerialThread(), _SerialThread()
        self._turn = asyncio.Lock()

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work` for a request of `size` bytes, which waits only for others of its size class."""
        if size < QUICK_BYTES:
            return work()
        if size <= SMALL_BYTES:
            return await asyncio.to_thread(work)
        if size <= MEDIUM_BYTES:
            return await self._medium.run(work)
        return await self._large.run(work, then=trim_heap)

    async def yield_to_loop(self) -> None:
        """Long work on the event loop calls this between slices. Each turn of the loop runs one slice."""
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
                traceback.clear_frames(error.__traceback__)  # The frames' variables hold what was parsed.
                raise
            finally:
                then()

        await self._free.acquire()
        loop = asyncio.get_running_loop()
        running = self._thread.submit(attempt)
        running.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(self._free.release))
        return await asyncio.wrap_future(running)
