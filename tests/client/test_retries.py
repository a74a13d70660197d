"""`retries`: what is sent again, what counts, and how a call that is waiting can be ended."""

import asyncio
import concurrent.futures
import gc
import random
from dataclasses import astuple
from datetime import timedelta

import pytest
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from grpc import StatusCode

from shoal.client import (
    AsyncClient,
    Cancelled,
    Client,
    InvalidRequest,
    Overloaded,
    ShoalError,
    StreamBroken,
    Timeout,
    ToolCall,
    Unavailable,
)
from shoal.client.retries import RetryPolicy
from shoal.v1 import inference_pb2 as pb
from tests.client.stand_in import HANG, PATIENCE, Failure, StandIn, answer, chunks
from tests.harness import until

LOST = Failure(StatusCode.UNAVAILABLE, "gone")
TAKEN = Failure(StatusCode.ALREADY_EXISTS, "still running", (ErrorInfo(reason="ALREADY_EXISTS"),))


def full(seconds):
    details = (ErrorInfo(reason="QUEUE_FULL"), RetryInfo(retry_delay=timedelta(seconds=seconds)))
    return Failure(StatusCode.RESOURCE_EXHAUSTED, "the queue is full", details)


def play(server, *attempts):
    """Each attempt gets the next script."""
    scripts = iter(attempts)
    server.script = lambda _: next(scripts)


@pytest.fixture
def client_options():
    return {"retries": 2}


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses that calls have begun, which are short here unless a hint lengthens them."""
    begun, pause_after = [], RetryPolicy.pause_after

    def record(policy, error):
        if (seconds := pause_after(policy, error)) is not None:
            begun.append(seconds)
        return seconds

    monkeypatch.setattr("shoal.client.retries.FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(RetryPolicy, "pause_after", record)
    return begun


async def test_a_call_survives_as_many_failures_as_it_has_retries(server, form, call, pauses):
    play(server, [LOST], [full(0.03)], answer(form, "fine"))
    assert (await call()).text == "fine"
    assert pauses[0] < 0.03 < pauses[1]
    play(server, [LOST], [LOST], [LOST], answer(form, "too late"))
    with pytest.raises(Unavailable, match="gone"):
        await call()


async def test_waiting_for_a_server_uses_no_retry(server, form, call, pauses):
    server.stop()
    running = asyncio.ensure_future(call())
    await until(lambda: len(pauses) > 3 or running.done())
    returned = StandIn(server.address, answer(form, "back"))
    try:
        assert (await running).text == "back"
    finally:
        returned.stop()


async def test_the_timeout_ends_the_wait_and_names_its_cause(server, call):
    server.stop()
    with pytest.raises(Timeout, match=r"timeout of 0\.5 s.*connection refused"):
        await call(timeout=0.5)


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (Failure(StatusCode.INVALID_ARGUMENT, "no"), InvalidRequest),
        (Failure(StatusCode.RESOURCE_EXHAUSTED, "no", (ErrorInfo(reason="UNREAD"),)), InvalidRequest),
        (Failure(StatusCode.INTERNAL, "no", (ErrorInfo(reason="KILLS_WORKERS"),)), ShoalError),
        (Failure(StatusCode.DEADLINE_EXCEEDED, "no", (ErrorInfo(reason="GRAMMAR_TIMEOUT"),)), Timeout),
        (Failure(StatusCode.UNAUTHENTICATED, "no"), ShoalError),
        (TAKEN, InvalidRequest),
        (full(10_000), Overloaded),  # Its hint is beyond the timeout.
    ],
)
def test_an_error_that_no_retry_can_cure_is_raised_at_once(server, client, failure, kind):
    server.script = [failure]
    with pytest.raises(kind, match=failure.message):
        client.generate("x")
    assert server.calls.qsize() == 1


def test_a_server_without_tls_is_not_waited_for(server):
    with (
        Client(server.address, tls=True, retries=2) as client,
        pytest.raises(Unavailable, match="not use TLS"),
    ):
        client.get_model(timeout=PATIENCE)


def test_a_request_id_is_waited_for_only_if_an_earlier_attempt_may_hold_it(server, client):
    play(server, [LOST], [TAKEN], [TAKEN], [TAKEN], answer("blocking", "mine"))
    assert client.generate("x", request_id="r1").text == "mine"
    play(server, [full(0.001)], [TAKEN], answer("blocking", "another's"))
    with pytest.raises(InvalidRequest, match="still running"):
        client.generate("x", request_id="r1")


async def test_closing_the_client_ends_a_pause(server, client, async_client, call, pauses):
    server.script = [full(500)]
    running = asyncio.ensure_future(call())
    await until(lambda: pauses)
    client.close()
    await async_client.close()
    with pytest.raises(Cancelled, match="the client was closed"):
        await running


async def test_closing_a_stream_ends_its_pause(server, client, async_client, pauses):
    server.script = [*chunks("a", finish=None), full(500)]
    blocking, stream = client.stream("x"), async_client.stream("x")
    readers = [asyncio.create_task(each) for each in (asyncio.to_thread(blocking.result), stream.result())]
    await until(lambda: len(pauses) == 2)
    blocking.close()
    await stream.close()
    for reader in readers:
        with pytest.raises(Cancelled, match="the call was cancelled") as caught:
            await reader
        assert caught.value.partial.text == "a"
    assert server.calls.qsize() == 2


async def test_a_future_can_be_cancelled_in_a_pause_or_in_a_later_attempt(server, client, pauses):
    play(server, [full(500)], [LOST], [HANG])
    paused = client.submit("x")
    await until(lambda: pauses)
    retried = client.submit("x")
    last = [server.received() for _ in range(3)][-1]
    assert (paused.cancel(), retried.cancel()) == (True, True)
    assert not concurrent.futures.wait([paused, retried], PATIENCE).not_done
    assert last.ended.wait(PATIENCE)


async def test_an_abort_between_attempts_ends_the_call(server, client, async_client, call, pauses):
    server.stop()
    running = asyncio.ensure_future(call(request_id="r1", n=2))
    await until(lambda: pauses)
    with pytest.raises(Timeout):
        client.abort("r1", timeout=0)
    with pytest.raises(Timeout):
        await async_client.abort("r1", timeout=0)
    result = await running
    assert (result.request_id, [each.finish_reason for each in result.completions]) == ("r1", ["aborted"] * 2)


def test_an_aborted_stream_is_not_resumed(server, client):
    play(server, [*chunks("a", finish=None), LOST], [])
    stream = client.stream("x")
    next(stream)
    assert not client.abort(stream.request_id)
    result = stream.result()
    assert (result.text, result.finish_reason, result.usage.completion_tokens) == ("a", "aborted", 1)
    assert server.calls.qsize() == 2


def test_only_failures_in_a_row_count_against_a_stream(server, client):
    progress = [*chunks("a", finish=None), LOST]
    play(server, *[progress] * 5, [LOST], [LOST], chunks("too late"))
    with pytest.raises(StreamBroken, match="gone") as caught:
        client.stream("x").result()
    assert caught.value.partial.text == "aaaaa"


@pytest.mark.parametrize(
    ("options", "seeded"), [({}, False), ({"temperature": 1}, True), ({"n": 2}, True), ({"n": 1}, False)]
)
def test_a_seed_is_added_only_where_it_cannot_turn_sampling_on(server, client, options, seeded):
    play(server, [LOST], [])
    client.generate("x", **options)
    first, second = server.received().request, server.received().request
    assert (first.sampling.HasField("seed"), first) == (seeded, second)


def test_usage_and_weights_add_up_over_the_attempts(server, client):
    def attempt(version, first_token, **usage):
        piece = pb.Completion(reasoning="r", token_ids=[7], weights=[{"version": version}])
        piece.weights[0].first_token = first_token
        stream = chunks(piece, finish=None)
        stream[1].usage_so_far.CopyFrom(pb.Usage(decode_passes=1, reasoning_tokens=1, **usage))
        return [*stream, LOST]

    last = chunks(pb.Completion(text="t", token_ids=[8], weights=[{"version": "new", "first_token": 4}]))
    last[-1].usage.CopyFrom(pb.Usage(prompt_tokens=32, cached_tokens=32, decode_passes=1))
    play(server, attempt("old", 1, cached_tokens=16), attempt("old", 2), attempt("new", 3), last)
    result = client.stream("x", output_prefix=[6]).result()
    prefixes = [list(server.received().request.output_prefix) for _ in range(4)]
    assert prefixes == [[6], [6, 7], [6, 7, 7], [6, 7, 7, 7]]
    assert [(each.version, each.first_token) for each in result.completions[0].weights] == [
        ("old", 1),
        ("new", 3),
    ]
    assert astuple(result.usage) == (32, 4, 16, 4, 3)


def test_a_replay_may_cut_its_pieces_elsewhere_and_keeps_the_first_call_id(server, client):
    def piece(tokens, reasoning, text, call_id, arguments):
        call = pb.ToolCall(id=call_id, name="f", arguments=arguments)
        scores = {"values": tokens}
        return pb.Completion(
            token_ids=tokens, reasoning=reasoning, text=text, tool_calls=[call], logprobs=scores
        )

    first = [*chunks(piece([1, 2], "r", "é", "first", "{"), finish=None), LOST]
    play(server, first, chunks(piece([1, 2, 3], "rs", "éa", "second", "{}")))
    stream = client.stream("x", n=2)
    assert [each.token_ids for each in stream] == [(1, 2), (3,)]
    (got,) = stream.result().completions
    assert (got.reasoning, got.text, got.logprobs) == ("rs", "éa", (1, 2, 3))
    assert got.tool_calls == (ToolCall(index=0, id="first", name="f", arguments="{}"),)


@pytest.mark.parametrize("again", [[0, 9, 2], [0]])
def test_a_replay_that_differs_breaks_the_stream(server, client, again):
    play(server, [*chunks("a", "b", finish=None), LOST], chunks(pb.Completion(token_ids=again)))
    with pytest.raises(StreamBroken, match="completion 0 came out differently") as caught:
        client.stream("x", n=2).result()
    assert caught.value.partial.text == "ab"


def test_a_gap_in_a_later_attempt_breaks_the_stream(server, client):
    start, _, *rest = chunks("b", "c")
    play(server, [*chunks("a", finish=None), LOST], [start, *rest])
    with pytest.raises(StreamBroken, match="was due"):
        client.stream("x").result()


async def test_dropping_a_resumed_stream_stops_the_work_without_the_collector(server, client, async_client):
    gc.disable()
    try:
        play(server, *[[*chunks("a", finish=None), LOST], [*chunks("b", finish=None), HANG]] * 2)
        for piece in client.stream("x"):
            if piece.text == "b":
                break
        async for piece in async_client.stream("x"):
            if piece.text == "b":
                break
        for received in [server.received() for _ in range(4)]:
            assert await asyncio.to_thread(received.ended.wait, PATIENCE)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize("retries", [-1, 1.5, True, None])
def test_retries_must_be_a_count(kind, retries):
    with pytest.raises(InvalidRequest, match="retries must be"):
        kind(retries=retries)


def test_a_retry_leaves_the_programs_random_numbers_alone(server, client):
    play(server, [LOST], answer("blocking", "a"))
    before = random.getstate()
    assert client.generate("x").text == "a"
    assert random.getstate() == before


async def test_a_resumed_stream_asks_for_the_model_that_it_began_on(server, client, async_client):
    begun = chunks("a", finish=None)
    begun[0].pinned_model = "pin"
    play(server, *[[*begun, LOST], chunks("b")] * 2)
    blocking = client.stream("x", model="chat")
    assert (blocking.result().text, blocking.pinned_model) == ("ab", "pin")
    stream = async_client.stream("x", model="chat")
    assert ((await stream.result()).text, stream.pinned_model) == ("ab", "pin")
    assert [server.received().request.pinned_model for _ in range(4)] == ["", "pin"] * 2
