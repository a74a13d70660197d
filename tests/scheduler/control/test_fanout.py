import asyncio
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import INVALID_SPAN

from shoal.common.errors import RequestError
from shoal.scheduler.control.fanout import SingleFlight, ask_each, merge
from shoal.scheduler.control.operation import TrackedOperation
from shoal.scheduler.control.operation_log import HISTORY, OperationLog
from shoal.scheduler.control.serial_queue import SerialQueue
from shoal.telemetry.tracing import Tracing
from shoal.v1.admin_pb2 import ControlResponse
from shoal.v1.cluster_pb2 import CommandResult


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_queued_calls_run_in_order_and_none_that_fails_or_goes_blocks_the_rest():
    queue, gate, log = SerialQueue(), asyncio.Event(), []

    def call(name):
        async def work():
            log.append(name)
            await gate.wait()
            log.append(f"{name} ended")
            return 1 / 0 if name == "failing" else name

        return queue.enqueue(work)

    _, failing, cancelled, last = map(call, ["begun", "failing", "cancelled", "last"])
    await settle()
    cancelled.cancel()
    await settle()
    gate.set()
    assert await last == "last"
    assert log == ["begun", "begun ended", "failing", "failing ended", "last", "last ended"]
    assert (type(failing.exception()), queue.is_idle) == (ZeroDivisionError, True)


async def test_the_queue_of_calls_is_bounded():
    queue = SerialQueue(max_waiting=2)
    tasks = [queue.enqueue(settle) for _ in range(2)]
    with pytest.raises(RequestError, match="already waiting"):
        queue.check_room()
    await asyncio.gather(*tasks)
    queue.check_room()


async def test_concurrent_callers_share_a_call_get_separate_copies_and_outlive_the_one_that_began_it():
    single_flight, gate, rounds = SingleFlight(), asyncio.Event(), []

    async def work():
        rounds.append(1)
        await gate.wait()
        return [[len(rounds)]]

    first, second, third = (asyncio.create_task(single_flight.run("w", work)) for _ in range(3))
    await settle()
    first.cancel()
    gate.set()
    (await second)[0].append("changed")
    assert await third == [[1]]
    assert await single_flight.run("w", work) == [[2]]


async def test_a_timeout_is_a_failed_result_beside_the_real_ones():
    async def question(worker, traceparent):
        if worker.id == "b":
            await asyncio.Event().wait()
        return CommandResult(success=True, message=f"{worker.id} did")

    async def ask(names):
        workers = [SimpleNamespace(id=name) for name in names]
        return merge(await ask_each(workers, question, 0.01, Tracing(TracerProvider()), INVALID_SPAN))

    response = await ask("cba")
    assert (response.success, response.message) == (False, "a did | b did not answer within 0.01 s | c did")
    assert [(each.worker_id, each.success) for each in response.results] == [("a", 1), ("b", 0), ("c", 1)]
    assert ((await ask("ca")).success, (await ask("")).success) == (True, False)


async def test_the_history_is_bounded_but_keeps_what_is_unfinished():
    operations, gate = OperationLog(), asyncio.Event()

    async def work(slow=False):
        if slow:
            await gate.wait()
        return ControlResponse(success=True)

    def track(slow=False):
        operation = TrackedOperation("Pause", {}, None, INVALID_SPAN)
        operations.track(operation, asyncio.create_task(work(slow)))
        return operation.id

    slow = track(slow=True)
    quick = [track() for _ in range(HISTORY + 1)]
    await settle()
    with pytest.raises(RequestError, match="not among the last"):
        operations.get(quick[0])
    assert (operations.get(quick[1]).done, operations.get(slow).done) == (True, False)
    assert {each.operation_id for each in operations.recent(2)} == {slow, *quick[-2:]}
    gate.set()
    await settle()
    assert operations.get(slow) == ControlResponse(success=True, done=True, operation_id=slow)
