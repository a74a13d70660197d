"""Sending one call to many workers, with a timeout for each, and merging their results."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import deepcopy
from typing import Generic, TypeVar

from opentelemetry.trace import Span, SpanKind

from shoal.common.errors import Code
from shoal.scheduler.dispatch.worker_handle import WorkerHandle
from shoal.telemetry import tracing
from shoal.telemetry.tracing import Tracing
from shoal.v1.admin_pb2 import ControlResponse
from shoal.v1.cluster_pb2 import CommandResult

T = TypeVar("T")
Results = dict[str, CommandResult]  # by worker id
WorkerCall = Callable[[WorkerHandle, str], Awaitable[CommandResult]]  # takes the traceparent to send

SEPARATOR = " | "  # between the parts of a merged message


class SingleFlight(Generic[T]):
    """Concurrent callers share one call to each worker, and each gets its own copy of the result."""

    def __init__(self) -> None:
        self._in_flight: dict[str, asyncio.Future[T]] = {}

    async def run(self, worker_id: str, work: Callable[[], Awaitable[T]]) -> T:
        if (shared := self._in_flight.get(worker_id)) is None:
            shared = self._in_flight[worker_id] = asyncio.ensure_future(work())
            shared.add_done_callback(lambda _: self._in_flight.pop(worker_id))
        return deepcopy(await asyncio.shield(shared))


async def ask_each(
    workers: Iterable[WorkerHandle],
    call: WorkerCall,
    timeout: float,
    tracer: Tracing,
    parent: Span,
    on_result: Callable[[str, CommandResult], None] = lambda worker_id, result: None,
) -> Results:
    """Calls all workers concurrently. Each call is separate, so a late answer cannot pass for another's."""

    async def ask(worker: WorkerHandle) -> tuple[str, CommandResult]:
        span = tracer.start(
            "control", parent, kind=SpanKind.CLIENT, attributes={"shoal.worker.id": worker.id}
        )
        failure: Code | None = Code.CANCELLED
        try:
            async with asyncio.timeout(timeout):
                result = await call(worker, tracing.traceparent(span))
            failure = None if result.success else Code.INTERNAL
        except TimeoutError:
            result, failure = timeout_result(worker.id, timeout), Code.DEADLINE_EXCEEDED
        finally:
            tracing.end(span, failure)
        on_result(worker.id, result)
        return worker.id, result

    return dict(await asyncio.gather(*map(ask, workers)))


def timeout_result(worker_id: str, timeout: float) -> CommandResult:
    return CommandResult(success=False, message=f"{worker_id} did not answer within {timeout:.3g} s")


def merge(results: Mapping[str, CommandResult], without_workers: str = "") -> ControlResponse:
    if not results:
        return ControlResponse(done=True, success=False, message="there are no workers" + without_workers)
    response = ControlResponse(done=True, success=all(result.success for result in results.values()))
    for worker_id, result in sorted(results.items()):
        response.results.add(worker_id=worker_id, success=result.success, message=result.message)
    response.message = SEPARATOR.join(result.message for result in response.results)
    return response


def merge_pools(responses: Mapping[str, ControlResponse | Exception]) -> ControlResponse:
    """Merges what several pools made of one call. A pool without workers fails it only if none has any."""
    merged, notes = ControlResponse(done=True), []
    for pool_name, response in responses.items():
        if isinstance(response, Exception):
            notes.append(f"{pool_name}: {response}; nothing changed there")
        elif response.results:
            merged.results.extend(response.results)
        else:
            notes.append(f"{pool_name}: {response.message}")
    merged.results.sort(key=lambda result: result.worker_id)
    merged.message = SEPARATOR.join([*(result.message for result in merged.results), *notes])
    merged.success = all(
        not isinstance(each, Exception) and (each.success or bool(merged.results and not each.results))
        for each in responses.values()
    )
    return merged
