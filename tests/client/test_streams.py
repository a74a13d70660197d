"""Streams: their order, their joining, and their ways of ending early."""

import asyncio

import pytest
from grpc import StatusCode

from shoal.client import Cancelled, StreamBroken, Timeout, ToolCall
from shoal.v1 import inference_pb2 as pb
from tests.client.stand_in import HANG, PATIENCE, TRACE_ID, Failure, chunks


@pytest.fixture(params=["blocking", "async"])
def read(request, client, async_client):
    """Reads a new stream to its end, and gives its pieces and its result."""

    def blocking(**options):
        stream = client.stream("x", **options)
        return list(stream), stream.result()

    async def read(**options):
        if request.param == "blocking":
            return await asyncio.to_thread(blocking, **options)
        stream = async_client.stream("x", **options)
        return [piece async for piece in stream], await stream.result()

    return read


def renumbered(stream):
    for number, chunk in enumerate(stream):
        chunk.sequence_number = number
    return stream


async def test_pieces_join_into_completions_and_tool_calls(server, read):
    server.script = chunks(
        pb.Completion(index=1, text="B", token_ids=[9], finish_reason=pb.FINISH_REASON_LENGTH),
        pb.Completion(reasoning="H", token_ids=[1], logprobs={"values": [-1]}, weights=[{"version": "v"}]),
        pb.Completion(reasoning="m", text="A", tool_calls=[{"id": "c", "name": "f", "arguments": '{"a"'}]),
        pb.Completion(
            token_ids=[2, 3],
            logprobs={"values": [-2, -3]},
            tool_calls=[{"arguments": ": 1}"}, {"index": 1, "name": "g", "arguments": "{}"}],
        ),
        finish=pb.FINISH_REASON_TOOL_CALLS,
    )
    pieces, result = await read()
    assert [piece.finish_reason for piece in pieces] == ["length", None, None, "tool_calls"]
    first, second = result.completions
    assert (first.text, first.reasoning, first.token_ids, first.logprobs) == (
        "A",
        "Hm",
        (1, 2, 3),
        (-1, -2, -3),
    )
    assert first.tool_calls == (
        ToolCall(index=0, id="c", name="f", arguments='{"a": 1}'),
        ToolCall(index=1, id="", name="g", arguments="{}"),
    )
    assert [span.version for span in first.weights] == ["v"]
    assert (second.index, second.text, second.finish_reason) == (1, "B", "length")
    assert (result.request_id, result.usage.completion_tokens) == ("r1", 4)
    assert result.as_message() == {
        "role": "assistant",
        "content": "A",
        "reasoning": "Hm",
        "tool_calls": first.tool_calls,
    }


@pytest.mark.parametrize(
    ("order", "renumber", "message", "kept"),
    [
        ([0, 1, 3, 4], False, "chunk 3 came where chunk 2 was due", "a"),
        ([0, 1, 2, 2, 3, 4], False, "chunk 2 came where chunk 3 was due", "ab"),
        ([0, 1, 2, 3], False, "closed before its END", "abc"),
        ([1, 2, 3, 4], True, "out of place", ""),
        ([0, 1, 4, 2], True, "out of place", "a"),
    ],
)
async def test_a_stream_out_of_order_is_broken(server, read, order, renumber, message, kept):
    script = [chunks("a", "b", "c")[i] for i in order]
    server.script = renumbered(script) if renumber else script
    with pytest.raises(StreamBroken, match=message) as caught:
        await read()
    assert caught.value.partial.text == kept


@pytest.mark.parametrize("code", [StatusCode.UNAVAILABLE, StatusCode.INTERNAL, StatusCode.CANCELLED])
async def test_a_failure_in_mid_stream_keeps_what_had_arrived(server, read, code):
    server.script = [*chunks("a", "b", finish=None), Failure(code, "gone")]
    with pytest.raises(StreamBroken, match="gone") as caught:
        await read()
    error = caught.value
    assert (error.code, error.trace_id) == (code, TRACE_ID)
    assert (error.partial.text, error.partial.token_ids, error.partial.finish_reason) == ("ab", (0, 1), None)


async def test_a_timeout_in_mid_stream_is_a_timeout_that_keeps_what_had_arrived(server, read):
    server.script = [*chunks("a", finish=None), Failure(StatusCode.DEADLINE_EXCEEDED, "late")]
    with pytest.raises(Timeout) as caught:
        await read()
    assert caught.value.partial.text == "a"


def test_a_lost_server_breaks_the_stream_every_time_it_is_read(server, client):
    server.script = [*chunks("a", finish=None), HANG]
    stream = client.stream("x")
    assert (next(stream).text, stream.request_id) == ("a", "r1")
    server.stop()
    for _ in range(2):
        with pytest.raises(StreamBroken) as caught:
            stream.result()
        assert caught.value.partial.text == "a"


def test_leaving_the_loop_stops_the_work(server, client):
    server.script = [*chunks("a", finish=None), HANG]
    for _ in client.stream("x"):
        break
    assert server.received().ended.wait(PATIENCE)


async def test_leaving_the_async_loop_stops_the_work(server, async_client):
    server.script = [*chunks("a", finish=None), HANG]
    async for _ in async_client.stream("x"):
        break
    assert await asyncio.to_thread(server.received().ended.wait, PATIENCE)


async def test_closing_a_stream_stops_the_work_and_its_reader(server, client, async_client):
    server.script = [*chunks("a", finish=None), HANG]
    with client.stream("x") as blocking:
        async with async_client.stream("x") as stream:
            next(blocking)
            await anext(stream)
            readers = [
                asyncio.create_task(each) for each in (asyncio.to_thread(blocking.result), stream.result())
            ]
            await asyncio.sleep(0)
    for reader in readers:
        with pytest.raises(Cancelled, match="the call was cancelled") as caught:
            await reader
        assert caught.value.partial.text == "a"
        assert server.received().ended.wait(PATIENCE)
