"""Measuring what has not been parsed, sharing a budget, and the threads that large requests take."""

import asyncio
import json
import threading
from contextlib import suppress

import grpc
import pytest

from shoal.common.errors import RequestError
from shoal.rpc.calls import CallInterceptor
from shoal.rpc.ports import MAX_MESSAGE_BYTES
from shoal.tokenizer.api.grpc import service
from shoal.tokenizer.cost import message_fields
from shoal.tokenizer.cost.background import MEDIUM_BYTES, Background
from shoal.tokenizer.cost.budget import ACCEPTED_BYTES, Budget, Reservation, Share
from shoal.tokenizer.cost.json_values import MAX_DEPTH, JsonValueCounter
from shoal.tokenizer.cost.message_fields import check_fields_on_wire
from shoal.v1 import inference_pb2 as pb
from tests.tokenizer.grpc_server import serving


def count(text, most=100):
    JsonValueCounter(most, "a test").add(text.encode(), "it")


@pytest.mark.parametrize("text", ["[{,", '\\"[[,', "\\", '"', "魚\\\\"])
def test_what_is_inside_a_string_is_not_counted_and_hides_nothing_after_it(text):
    long = text * 50_000
    count(json.dumps([long, long]))
    with pytest.raises(RequestError, match="it has too many JSON values"):
        count(json.dumps([long, *[0] * 100]))


def test_containers_and_depth_cost_more_than_numbers():
    count(json.dumps([0] * 80))
    for dear in (json.dumps([{}] * 30), json.dumps(["a"] * 30), "[" * 10 + json.dumps([0] * 40) + "]" * 10):
        with pytest.raises(RequestError, match="too many"):
            count(dear)
    count("[" * MAX_DEPTH + "]" * MAX_DEPTH, most=10**6)
    with pytest.raises(RequestError, match="nested too deeply"):
        count("[" * (MAX_DEPTH + 1), most=10**6)


def test_a_messages_fields_are_counted_at_every_depth(monkeypatch):
    request = pb.GenerateRequest(
        chat={"messages": [{"content": "\n\0" * 500, "tool_calls": [{}] * 3}]},
        sampling={"temperature": 1, "logit_bias": {300: 1}},
        output_prefix=[1, 300, 70_000],
    )
    data = request.SerializeToString()
    for name, exact in (("MAX_FIELDS", 12), ("MAX_PACKED_NUMBERS", 3)):
        monkeypatch.setattr(message_fields, name, exact - 1)
        with pytest.raises(RequestError, match=f"over the limit of {exact - 1} "):
            check_fields_on_wire(data, pb.GenerateRequest)
        monkeypatch.setattr(message_fields, name, exact)
        check_fields_on_wire(data, pb.GenerateRequest)


@pytest.mark.parametrize("data", [b"\x80", b"\x0b", b"\x1a\x7f\x0a", b"\xff" * 20])
def test_bytes_that_are_no_message_are_refused(data):
    with pytest.raises(RequestError, match="not valid protobuf"):
        check_fields_on_wire(data, pb.GenerateRequest)


def test_large_reservations_leave_room_for_small_ones_and_everything_comes_back():
    budget = Budget("tests", 100)
    with Reservation(budget) as first, Reservation(budget) as second, Reservation(budget) as third:
        first.resize(30)
        second.resize(30)
        with pytest.raises(RequestError) as refusal:
            third.resize(30)
        assert (refusal.value.reason, refusal.value.retry_after, budget.used) == ("MEMORY_FULL", 1.0, 60)
        with pytest.raises(RequestError):
            third.resize(20, keep_free=0.1)
        third.resize(20)
    assert budget.used == 0


def fill(budget, least, keep_free=0.0):
    """With reservations of falling sizes, until not even one of `least` bytes fits."""
    size = budget.size
    while size >= least:
        try:
            Reservation(budget).resize(size, keep_free)
        except RequestError:
            size //= 2


def test_no_mix_of_large_reservations_takes_the_room_of_small_ones_and_all_stay_within_the_budget():
    budget = Budget("tests", 2**20)
    fill(budget, least=budget.max_small_size + 1)
    for _ in range(256):
        Reservation(budget).resize(budget.max_small_size)
    fill(budget, least=1)
    assert budget.used <= budget.size


def test_the_fraction_to_keep_free_is_left_by_reservations_of_every_size():
    budget = Budget("tests", 2**20)
    fill(budget, least=1, keep_free=1 / 8)
    for _ in range(32):
        Reservation(budget).resize(budget.max_small_size)
    assert budget.used <= budget.size


def test_several_keys_are_counted_in_the_log_and_never_shown(caplog):
    caplog.set_level("INFO")
    CallInterceptor("one", "secret", None), CallInterceptor("three", "correct\nhorse\nbattery", None)
    assert caplog.messages == ["three accepts 3 keys"]


async def test_large_work_holds_up_only_large_work_which_never_starts_if_it_is_cancelled():
    background, release, done = Background(), threading.Event(), []
    large = MEDIUM_BYTES + 1
    running = asyncio.create_task(background.run(large, release.wait))
    cancelled = asyncio.create_task(background.run(large, lambda: done.append("cancelled")))
    waiting = asyncio.create_task(background.run(large, lambda: done.append("large")))
    try:
        await asyncio.sleep(0)
        await background.run(MEDIUM_BYTES, lambda: done.append("medium"))
        cancelled.cancel()
    finally:
        release.set()
    await asyncio.gather(running, waiting)
    assert done == ["medium", "large"]


async def test_grpc_messages_that_do_not_arrive_share_the_budget_and_have_a_deadline(monkeypatch):
    monkeypatch.setattr(service, "SLOW_UPLOAD_SECONDS", 0.01)
    monkeypatch.setattr(service, "UPLOAD_SECONDS", 1)
    budget = Budget("tests", 3 * MAX_MESSAGE_BYTES)

    async def handle(_, context):
        try:
            with Reservation(budget) as reservation:
                return await service.receive(context, reservation)
        except RequestError as error:
            return error.reason.encode()

    async with serving(Stall=grpc.stream_unary_rpc_method_handler(handle)) as channel:
        reasons = await asyncio.gather(*(channel.stream_unary("/test/Stall")() for _ in range(3)))
    assert (sorted(reasons), budget.used) == ([b"DEADLINE_EXCEEDED"] * 2 + [b"MEMORY_FULL"], 0)


@pytest.mark.parametrize("size", [2**14, 2**22])
def test_pools_whose_requests_pile_up_leave_room_for_the_others(size):
    def pile_up(budget):
        share = Share()
        with suppress(RequestError):
            while True:
                Reservation(budget, share).admit(size)
        return round(share.used / 2**25) * 32  # in MiB

    assert pile_up(Budget("requests", ACCEPTED_BYTES)) == 768
    shared = Budget("requests", ACCEPTED_BYTES)
    shared.is_shared = True
    assert [pile_up(shared) for _ in range(3)] == [384, 192, 96]
