"""Keeps lines in flight, retries what the cluster could not take, and hands results over in order."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from grpc import StatusCode

from shoal.apis.fields import BadField
from shoal.apis.reading import MAX_NAMED, UnknownField
from shoal.cli.commands.batch.lines import Json, Reader, failure, weights_of
from shoal.cli.commands.batch.output import Output
from shoal.cli.commands.batch.slots import Slots
from shoal.cli.input.records import Record
from shoal.cli.output.terminal import CommandError, note
from shoal.client import (
    AsyncClient,
    Cancelled,
    Model,
    Overloaded,
    ShoalError,
    Unavailable,
    asynchronous,
    inference,
)
from shoal.client.calls import Call
from shoal.v1 import inference_pb2 as pb

# How far the run may get ahead of a slow line, in multiples of the concurrency. It bounds the memory.
LOOKAHEAD = 8
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0


def _as_it_is(request: pb.GenerateRequest) -> Call[pb.GenerateResponse]:
    return Call(inference.GENERATE_PATH, request, pb.GenerateResponse, lambda it: it, None)


class Sender(AsyncClient):
    send = asynchronous.unary(_as_it_is)


class Runner:
    def __init__(
        self, sender: Sender, reader: Reader, model: Model, concurrency: int, patience: float
    ) -> None:
        self._sender, self._reader, self._model, self._patience = sender, reader, model, patience
        self._window, self._slots = LOOKAHEAD * concurrency, Slots(concurrency)
        self._refused_since: float | None = None
        self._noted: set[StatusCode] = set()
        self._ignored: set[str] = set()

    async def run(self, records: Iterable[Record], output: Output, finished: Callable[[], None]) -> None:
        waiting: deque[tuple[str, asyncio.Task[Json]]] = deque()

        async def work(place: int, record: Record) -> Json:
            result = await self._result(place, record)
            finished()
            return result

        async def write_until(left: int) -> None:
            while len(waiting) > left:
                digest, task = waiting.popleft()
                output.add(digest, await task)

        try:
            async with asyncio.TaskGroup() as group:
                for place, record in enumerate(records):
                    digest = self._reader.digests(record).exact
                    waiting.append((digest, group.create_task(work(place, record))))
                    await write_until(self._window - 1)
                await write_until(0)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _result(self, place: int, record: Record) -> Json:
        plan = None
        try:
            plan = self._reader.plan(record, self._model.name)
            ignored = self._note_ignored(record, plan.ignored)
            responses = [await self._send(place, each) for each in plan.requests]
            return plan.result(responses) | weights_of(responses) | ignored
        except (ShoalError, BadField) as error:
            return failure(record, error, plan.names if plan else {}, self._model.context_length)

    def _note_ignored(self, record: Record, fields: Sequence[UnknownField]) -> Json:
        """Tells of each unknown field once, and returns what a result says of them."""
        for field in fields:
            if field.kind not in self._ignored and len(self._ignored) < MAX_NAMED:
                self._ignored.add(field.kind)
                note(f"ignoring the unknown field {field}, first on line {record.line:,}")
        return {"ignored": list(map(str, fields))} if fields else {}

    async def _send(self, place: int, request: pb.GenerateRequest) -> pb.GenerateResponse:
        """What is no fault of the line's never becomes its result: it is retried, or it stops the run."""
        pause = FIRST_PAUSE
        while True:
            async with self._slots.take(place):
                try:
                    response = await self._sender.send(request)
                    self._slots.answered()
                    break
                except (Overloaded, Unavailable, Cancelled) as error:
                    self._refused(error)
                    if isinstance(error, Overloaded):
                        self._slots.refused()
                        if self._slots.taken > 1:  # The end of another request will make room.
                            continue
                    await asyncio.sleep(max(pause, getattr(error, "retry_after", 0)) * random.uniform(1, 1.5))
                    pause = min(2 * pause, LONGEST_PAUSE)
                except ShoalError as error:
                    if error.code in (StatusCode.UNAUTHENTICATED, StatusCode.UNIMPLEMENTED):
                        raise CommandError(str(error)) from None
                    raise
        self._refused_since = None
        if any(each.finish_reason == pb.FINISH_REASON_ABORTED for each in response.completions):
            raise Cancelled("the request was aborted")
        return response

    def _refused(self, error: ShoalError) -> None:
        now = time.monotonic()
        self._refused_since = self._refused_since or now
        if now - self._refused_since >= self._patience:
            raise CommandError(f"gave up after {self._patience:g} s of retries: {error}")
        if error.code not in self._noted:
            self._noted.add(error.code)
            note(f"retrying: {error}")
