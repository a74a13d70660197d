"""Keeps lines in flight, retries what the cluster could not take, and hands results over in order."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from grpc import StatusCode

from shoal.apis.fields import BadField
from shoal.apis.json_text import Json
from shoal.apis.reading import MAX_UNKNOWN_FIELDS, UnknownField
from shoal.cli.commands.batch.concurrency import AdaptiveSemaphore
from shoal.cli.commands.batch.digests import Digests
from shoal.cli.commands.batch.lines import LineParser, Request, failure_result
from shoal.cli.commands.batch.result_file import ResultFile
from shoal.cli.commands.batch.results import Response, weights_of
from shoal.cli.input.records import JsonRecord
from shoal.cli.output.terminal import CommandError, note
from shoal.client import AsyncClient, Cancelled, Model, Overloaded, ShoalError, Unavailable
from shoal.client.asynchronous import AsyncMethod
from shoal.client.calls import Call
from shoal.client.inference import EMBED_PATH, GENERATE_PATH, RERANK_PATH
from shoal.v1 import inference_pb2 as pb

# How far the run may get ahead of a slow line, in multiples of the concurrency. It bounds the memory.
LOOKAHEAD = 8
FIRST_BACKOFF, MAX_BACKOFF = 0.05, 5.0

_METHODS: dict[type[Request], tuple[str, type[Response]]] = {
    pb.GenerateRequest: (GENERATE_PATH, pb.GenerateResponse),
    pb.EmbedRequest: (EMBED_PATH, pb.EmbedResponse),
    pb.RerankRequest: (RERANK_PATH, pb.RerankResponse),
}


def _raw_call(request: Request) -> Call[Response]:
    path, reply = _METHODS[type(request)]
    return Call(path, request, reply, lambda it: it, None)


class BatchRunner:
    def __init__(
        self,
        client: AsyncClient,
        parser: LineParser,
        models: Sequence[Model],
        concurrency: int,
        retry_for: float,
    ) -> None:
        self._call = AsyncMethod(client, _raw_call)
        self._parser, self._models, self._retry_for = parser, models, retry_for
        self._window, self._slots = LOOKAHEAD * concurrency, AdaptiveSemaphore(concurrency)
        self._refused_since: float | None = None
        self._noted: set[StatusCode] = set()
        self._ignored: set[str] = set()

    async def run(
        self, lines: Iterable[tuple[JsonRecord, Digests]], output: ResultFile, finished: Callable[[], None]
    ) -> None:
        waiting: deque[tuple[str, asyncio.Task[Json]]] = deque()

        async def work(index: int, record: JsonRecord) -> Json:
            result = await self._result(index, record)
            finished()
            return result

        async def write_until(left: int) -> None:
            while len(waiting) > left:
                digest, task = waiting.popleft()
                output.add(digest, await task)

        try:
            async with asyncio.TaskGroup() as group:
                for index, (record, digests) in enumerate(lines):
                    waiting.append((digests.exact, group.create_task(work(index, record))))
                    await write_until(self._window - 1)
                await write_until(0)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _result(self, index: int, record: JsonRecord) -> Json:
        parsed = None
        try:
            parsed = self._parser.parse(record, self._models)
            ignored = self._note_ignored(record, parsed.ignored)
            responses = [await self._send(index, each) for each in parsed.requests]
            name = parsed.model.name if parsed.model else parsed.requests[0].model
            model = {"model": name} if len(self._models) > 1 else {}
            return parsed.result(responses) | model | weights_of(responses) | ignored
        except (ShoalError, BadField) as error:
            return failure_result(record, error, parsed)

    def _note_ignored(self, record: JsonRecord, fields: Sequence[UnknownField]) -> Json:
        """Warns of each unknown field once, and returns the `ignored` part of the line's result."""
        for field in fields:
            if field.kind not in self._ignored and len(self._ignored) < MAX_UNKNOWN_FIELDS:
                self._ignored.add(field.kind)
                note(f"ignoring the unknown field {field}, first on line {record.line:,}")
        return {"ignored": list(map(str, fields))} if fields else {}

    async def _send(self, index: int, request: Request) -> Response:
        """An error that is not the line's fault never becomes its result: it is retried, or stops the run."""
        backoff = FIRST_BACKOFF
        while True:
            async with self._slots.take(index):
                try:
                    response = await self._call(request)
                    self._slots.answered()
                    break
                except (Overloaded, Unavailable, Cancelled) as error:
                    if error.reason == "ABORTED":  # An operator aborted this request, so it is not retried.
                        raise
                    self._refused(error)
                    if isinstance(error, Overloaded):
                        self._slots.refused()
                        if self._slots.taken > 1:  # The end of another request will make room.
                            continue
                    seconds = max(backoff, getattr(error, "retry_after", 0))
                    await asyncio.sleep(seconds * random.uniform(1, 1.5))
                    backoff = min(2 * backoff, MAX_BACKOFF)
                except ShoalError as error:
                    if error.code in (StatusCode.UNAUTHENTICATED, StatusCode.UNIMPLEMENTED):
                        raise CommandError(str(error)) from None
                    raise
        self._refused_since = None
        completions = response.completions if isinstance(response, pb.GenerateResponse) else ()
        if any(each.finish_reason == pb.FINISH_REASON_ABORTED for each in completions):
            raise Cancelled("the request was aborted")
        return response

    def _refused(self, error: ShoalError) -> None:
        now = time.monotonic()
        self._refused_since = self._refused_since or now
        if now - self._refused_since >= self._retry_for:
            raise CommandError(f"gave up after {self._retry_for:g} s of retries: {error}")
        if error.code not in self._noted:
            self._noted.add(error.code)
            note(f"retrying: {error}")
