"""A pool's life at this tokenizer: its files are read, it serves, and it closes after its last request."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from shoal.common.errors import Code, RequestError, SetupError
from shoal.common.settings import TokenizerSettings
from shoal.process.lifecycle import in_own_thread
from shoal.tokenizer.cost.budget import ARRIVING_BYTES, Budget, Reservation
from shoal.tokenizer.pools.served_model import ServedModel, TokenizerFiles, read_tokenizer_files

log = logging.getLogger(__name__)

OPENING_SECONDS = 60  # how long a request waits for the files to be read
FIRST_RETRY_SECONDS = 1
LONGEST_RETRY_SECONDS = 30
_WAITING_CALL_BYTES = 4_096


class LocalPool:
    """`serve` makes the model from its files, and `on_change` is called after each try to read them."""

    def __init__(
        self,
        name: str,
        settings: TokenizerSettings,
        files: TokenizerFiles | None,
        serve: Callable[[TokenizerFiles], ServedModel],
        on_change: Callable[[], None],
    ) -> None:
        self.name, self.settings = name, settings
        self.model = serve(files) if files else None
        self.problem = ""  # why the files could not be read
        self._serve, self._on_change = serve, on_change
        # Waiting requests also hold the budget for arriving ones, which all pools share.
        self._waiting = Budget("requests that wait for a model's files", ARRIVING_BYTES // 8)
        self._first_read_over = asyncio.Event()
        self._calls = 0
        self._leaving = False
        self._closed = asyncio.Event()

    async def run(self) -> None:
        """Returns once the pool has closed."""
        serving = asyncio.create_task(self._read_and_serve())
        closed = asyncio.create_task(self._closed.wait())
        try:
            await asyncio.wait([serving, closed], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                serving.result()
        finally:
            serving.cancel()
            closed.cancel()
            for batcher in self.model.batchers if self.model else ():
                batcher.close()

    def close_when_idle(self) -> None:
        self._leaving = True
        if not self._calls:
            self._closed.set()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self._leaving:
                self.close_when_idle()

    async def opened(self, request_bytes: int) -> ServedModel:
        """Waits while the files are read for the first time. After a failure it refuses at once."""
        if not (self.model or self.problem):
            with Reservation(self._waiting) as reservation, suppress(TimeoutError):
                reservation.resize(_WAITING_CALL_BYTES + request_bytes)
                await asyncio.wait_for(self._first_read_over.wait(), OPENING_SECONDS)
        if self.model:
            return self.model
        problem = self.problem or "it is still reading them"
        message = f"this tokenizer lacks the files of the pool {self.name!r}: {problem}"
        raise RequestError(Code.UNAVAILABLE, message, reason="MODEL_NOT_READ", retry_after=1.0)

    async def _read_and_serve(self) -> None:
        delay = FIRST_RETRY_SECONDS
        while not self.model:
            await self._read()
            self._first_read_over.set()
            self._on_change()
            if not self.model:
                await asyncio.sleep(delay)
                delay = min(2 * delay, LONGEST_RETRY_SECONDS)
        await self.model.scheduler.run()

    async def _read(self) -> None:
        try:
            files = await in_own_thread(partial(read_tokenizer_files, self.settings))
        except Exception as error:  # Whatever is wrong with one model's files must not end the others.
            problem = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            if problem != self.problem:
                log.error("cannot read the files of the pool %s: %s; trying again", self.name, problem)
            self.problem = problem
        else:
            self.model, self.problem = self._serve(files), ""
