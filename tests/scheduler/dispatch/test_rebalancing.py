"""Which requests move and which stay. Seconds here are those of a virtual clock."""

import asyncio
import random
import time

import pytest

from shoal.common.moves import Move
from tests.scheduler.simulation.traffic import on_virtual_clock


def routes(traffic):
    return [each.route for each in traffic.streams.values()]


async def scale_up(traffic, count=48, after=20, second=None, **stream):
    traffic.add_worker("a")
    streams = traffic.start(count, **stream)
    await asyncio.sleep(after)
    return streams, traffic.add_worker("b", **second or {})


def test_a_new_worker_takes_its_share_of_running_streams_and_each_moves_once_with_a_short_pause():
    async def scenario(traffic):
        streams, second = await scale_up(traffic)
        await asyncio.sleep(10)
        held = len(second.decoding)
        await traffic.finish()
        assert max(len(each.route) for each in streams) <= 2
        assert max(each.longest_pause for each in streams) < 5
        return held, time.monotonic() - streams[0].began, dict(traffic.dispatcher.moves)

    held, seconds, moves = on_virtual_clock(scenario)
    held_when_off, seconds_when_off, moves_when_off = on_virtual_clock(scenario, rebalance=False)
    assert (16 <= held <= 24, moves.keys(), held_when_off, moves_when_off) == (True, {Move.FASTER}, 0, {})
    assert seconds_when_off / seconds > 1.5


def test_answers_that_may_stop_at_any_time_spread_too():
    async def scenario(traffic):
        _, second = await scale_up(traffic, least_tokens=0, max_tokens=None)
        await asyncio.sleep(30)
        return len(second.decoding)

    assert 14 <= on_virtual_clock(scenario) <= 24


def test_several_busy_workers_each_give_a_part():
    async def scenario(traffic):
        workers = [traffic.add_worker(name) for name in "abc"]
        await asyncio.sleep(0.1)
        traffic.start(120)
        await asyncio.sleep(20)
        workers.append(traffic.add_worker("d"))
        await asyncio.sleep(40)
        assert all(route[1:] in ([], ["d"]) for route in routes(traffic))
        return [len(each.decoding) for each in workers]

    assert all(25 <= each <= 33 for each in on_virtual_clock(scenario))


def test_a_worker_that_falls_idle_takes_streams_but_none_that_it_gave_away():
    async def scenario(traffic):
        traffic.add_worker("a")
        traffic.start(40, length=300)
        await asyncio.sleep(15)
        traffic.add_worker("b")
        await asyncio.sleep(15)
        for stream in traffic.streams.values():  # Those at "a" end early.
            stream.length = stream.made + 1 if stream.route == ["a"] else stream.length
        await asyncio.sleep(15)
        assert {tuple(each) for each in routes(traffic)} == {("a",), ("a", "b")}
        traffic.dispatcher.workers["a"].drained = True
        later = traffic.start(20)
        await asyncio.sleep(10)
        traffic.dispatcher.workers["a"].drained = False
        await asyncio.sleep(20)
        return sum(each.route == ["b", "a"] for each in later)

    assert on_virtual_clock(scenario) >= 8


@pytest.mark.parametrize(
    "case",
    [
        pytest.param({"count": 3}, id="too few to slow each other"),
        pytest.param({"count": 8, "prompt": 2_000, "length": 400, "after": 120}, id="the prefill costs more"),
        pytest.param({"second": {"answer_settings": "other"}}, id="the answer would differ"),
        pytest.param({"second": {"cache": 512}}, id="the target cannot hold the answer"),
        pytest.param({"costly_grammar": True}, id="a costly grammar"),
        pytest.param({"seconds_left": 22}, id="the pause could miss the deadline"),
    ],
)
def test_streams_stay_where_a_move_would_not_pay_or_would_harm(case):
    async def scenario(traffic):
        streams, _ = await scale_up(traffic, **case)
        assert any(each.made for each in streams)
        assert not all(each.ended.is_set() for each in streams)
        await traffic.finish()
        return {tuple(each) for each in routes(traffic)}

    assert on_virtual_clock(scenario) == {("a",)}


@pytest.mark.parametrize(("row_seconds", "least", "most"), [(0.1, 1, 1), (0.01, 10, 18), (0.001, 30, 48)])
def test_another_kind_of_device_gets_the_share_that_its_measured_speed_earns(row_seconds, least, most):
    async def scenario(traffic):
        _, second = await scale_up(traffic, second={"device_kind": "other", "row_seconds": row_seconds})
        await asyncio.sleep(40)
        return len(second.decoding)

    assert least <= on_virtual_clock(scenario) <= most


def test_a_request_that_waits_for_room_goes_to_a_busy_worker_that_has_some():
    async def scenario(traffic):
        traffic.add_worker("a", cache=1_000)
        first = traffic.start(4, prompt=200, length=300)
        await asyncio.sleep(0.1)
        traffic.add_worker("b")
        await asyncio.sleep(0.1)
        traffic.start(4, length=2_000)
        await traffic.finish()
        assert max(each.longest_pause for each in first) < 5
        return [each.route for each in first], traffic.dispatcher.moves.keys()

    assert on_virtual_clock(scenario) == ([["a"], ["a"], ["a", "b"], ["a", "b"]], {Move.WAITING})


def test_a_worker_that_is_kept_for_a_long_request_is_sent_no_streams():
    async def scenario(traffic):
        traffic.add_worker("a", cache=20_000)
        await asyncio.sleep(0.1)
        traffic.start(16)
        await asyncio.sleep(20)
        traffic.add_worker("b", cache=40_000, row_seconds=0.001)
        await asyncio.sleep(0.01)
        traffic.start(2, prompt=21_000, length=10_000)
        await asyncio.sleep(50)
        return len(traffic.dispatcher.queue.jobs), traffic.dispatcher.moves.total()

    assert on_virtual_clock(scenario) == (1, 0)


def test_prompts_that_wait_behind_others_are_shared_with_a_new_worker():
    async def scenario(traffic):
        streams, _ = await scale_up(traffic, count=20, prompt=1_000, length=2, after=1)
        await traffic.finish()
        return [each.route for each in streams]

    assert on_virtual_clock(scenario) in [[["a"]] * stay + [["a", "b"]] * (20 - stay) for stay in (10, 11)]


def test_streams_that_routing_put_beside_their_prefix_stay_while_the_other_worker_has_work():
    async def scenario(traffic):
        first, second = traffic.add_worker("a"), traffic.add_worker("b")
        await asyncio.sleep(10)
        first.handle.channel.cached_pages.add(0)
        traffic.start(16, pages=bytes(8))
        await asyncio.sleep(30)
        return len(first.decoding), len(second.decoding), traffic.dispatcher.moves.total()

    more, fewer, moves = on_virtual_clock(scenario)
    assert (more > 2 * fewer > 0, moves) == (True, 0)


@pytest.mark.parametrize("per_second", [1, 2, 2.4])
@pytest.mark.slow
def test_under_steady_load_next_to_nothing_moves(per_second):
    async def scenario(traffic):
        chance = random.Random(0)
        for name in "abcd":
            traffic.add_worker(name)
        for _ in range(500):
            await asyncio.sleep(chance.expovariate(per_second))
            traffic.start(prompt=chance.randint(20, 300), length=int(chance.expovariate(1 / 100)) + 1)
        await traffic.finish()
        return traffic.dispatcher.moves.total()

    assert on_virtual_clock(scenario) < 5
