import asyncio
import time
from dataclasses import replace

import pytest

from shoal.common.batcher import Batcher, BatchLimits, StreamMarker
from shoal.common.errors import Code, RequestError

FOREVER = 1e6
LIMITS = BatchLimits(max_items=4, max_size=100, wait=0, max_concurrent=1, max_pending=50)


class Echo:
    """A handler that records its batches, and answers each when `gate` is open."""

    def __init__(self, is_open=True):
        self.batches, self.gate = [], asyncio.Event()
        if is_open:
            self.gate.set()

    async def __call__(self, items):
        self.batches.append(items)
        await self.gate.wait()
        yield items


@pytest.fixture
async def make():
    made = []

    def make(handler, size=lambda _: 1, options=None, **limits):
        made.append(Batcher("the batcher", handler, replace(LIMITS, **limits), size=size, **(options or {})))
        return made[-1]

    yield make
    for batcher in made:
        batcher.close()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def outcome(results):
    got = []
    try:
        async for each in results:
            got.append(each)
    except Exception as error:
        got.append(error.code if isinstance(error, RequestError) else type(error))
    return got


async def outcomes(streams):
    return [await outcome(each) for each in list(streams)]


async def test_batches_are_cut_by_count_and_size_and_an_item_that_does_not_fit_keeps_its_place(make):
    batcher = make(echo := Echo(), size=lambda item: item)
    items = [1, 2, 3, 4, 5, 60, 50, 500, 6]
    assert await outcomes(map(batcher.submit, items)) == [[item] for item in items]
    assert echo.batches == [[1, 2, 3, 4], [5, 60], [50], [500], [6]]


async def test_an_item_whose_size_function_raises_fails_alone(make):
    batcher = make(Echo(), size=len)
    assert await outcomes(map(batcher.submit, ["a", 7, "b"])) == [["a"], [TypeError], ["b"]]


async def test_arrivals_gather_into_one_batch_while_every_slot_is_busy(make):
    batcher, streams = make(echo := Echo(is_open=False), max_concurrent=2), []
    for item in range(5):
        streams.append(batcher.submit(item))
        await settle()
    first, second = batcher.running_ages()
    assert first > second >= 0
    echo.gate.set()
    await outcomes(streams)
    assert echo.batches == [[0], [1], [2, 3, 4]]
    await settle()
    assert batcher.running_ages() == []


async def test_the_wait_counts_from_the_first_item(make, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("shoal.common.batcher.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    batcher = make(echo := Echo(), wait=1000)
    for item, now[0] in enumerate([0, 600, 1001]):
        assert echo.batches == []
        batcher.submit(item)
        await settle()
    assert echo.batches == [[0, 1, 2]]


async def test_a_lone_item_goes_when_its_wait_is_over(make):
    assert await outcome(make(Echo(), wait=0.01).submit(1)) == [1]


async def test_a_full_batch_or_an_idle_consumer_does_not_wait(make):
    idle = [False]
    batcher = make(echo := Echo(), options={"idle": lambda: idle[0]}, wait=FOREVER)
    streams = [batcher.submit(item) for item in range(5)]
    await settle()
    assert echo.batches == [[0, 1, 2, 3]]
    idle[0] = True
    batcher.wake()
    assert await outcome(streams[4]) == [4]


@pytest.mark.parametrize("change", [{"wait": 0}, {"max_items": 2}, {"max_size": 2}])
async def test_new_limits_apply_to_the_batch_that_is_filling(make, change):
    batcher = make(Echo(), wait=FOREVER)
    streams = [batcher.submit(item) for item in range(2)]
    await settle()
    batcher.limits = replace(batcher.limits, **change)
    assert await outcomes(streams) == [[0], [1]]


async def test_more_slots_apply_at_once_and_bad_limits_change_nothing(make):
    batcher = make(echo := Echo(is_open=False), max_items=1)
    for item in range(3):
        batcher.submit(item)
    await settle()
    for bad in ({"max_concurrent": 0}, {"wait": float("nan")}):
        with pytest.raises(ValueError, match=r"limit|wait"):
            batcher.limits = replace(batcher.limits, **bad)
    batcher.limits = replace(batcher.limits, max_concurrent=2)
    await settle()
    assert echo.batches == [[0], [1]]


async def test_cancelled_and_expired_items_are_dropped_before_dispatch(make):
    batcher = make(echo := Echo(is_open=False))
    batcher.submit("first")
    await settle()
    batcher.submit("cancelled").cancel()
    reader = asyncio.create_task(anext(batcher.submit("abandoned")))
    expired, kept = (
        batcher.submit("expired", time.monotonic()),
        batcher.submit("kept", time.monotonic() + FOREVER),
    )
    await settle()
    reader.cancel()
    await settle()
    echo.gate.set()
    assert await outcomes([expired, kept]) == [[Code.DEADLINE_EXCEEDED], ["kept"]]
    assert echo.batches == [["first"], ["kept"]]


async def test_each_item_has_its_own_stream_which_ends_on_its_own(make):
    gate = asyncio.Event()

    async def handler(items):
        yield ["a1", StreamMarker.NOTHING, "c1"]
        yield [StreamMarker.END, "b1", KeyError()]
        await gate.wait()
        yield ["late", "b2", "late"]

    a, b, c = map(make(handler).submit, "abc")
    assert await outcomes([a, c]) == [["a1"], ["c1", KeyError]]
    gate.set()
    assert await outcome(b) == ["b1", "b2"]


@pytest.mark.parametrize(
    ("fault", "error"), [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: [0], ValueError)]
)
async def test_an_error_or_a_wrong_count_reaches_that_batch_and_no_later_one(make, fault, error):
    async def handler(items):
        yield fault(items) if 0 in items else items

    assert await outcomes(map(make(handler, max_items=2).submit, range(4))) == [[error], [error], [2], [3]]


async def test_waiting_items_are_bounded_and_limits_out_of_reach_are_warned_of(make, caplog):
    batcher = make(Echo(), max_pending=2)
    assert "can never fill a batch of 4" in caplog.text
    assert await outcomes(map(batcher.submit, range(3))) == [[0], [1], [Code.RESOURCE_EXHAUSTED]]


async def test_a_dead_batcher_logs_its_stack_says_so_and_leaves_nobody_waiting(make, caplog):
    deaths = []
    batcher = make(Echo(), options={"idle": lambda: 1 / 0, "on_death": lambda: deaths.append(1)})
    assert batcher.alive
    assert await outcome(batcher.submit(1)) == [Code.UNAVAILABLE]
    assert await outcome(batcher.submit(2)) == [Code.UNAVAILABLE]
    assert (batcher.alive, deaths) == (False, [1])
    assert "ZeroDivisionError" in caplog.text


async def test_closing_fails_what_is_running_and_what_is_waiting(make):
    batcher = make(Echo(is_open=False), max_items=1)
    streams = [batcher.submit(item) for item in range(2)]
    await settle()
    batcher.close()
    assert await outcomes(streams) == [[Code.UNAVAILABLE]] * 2
