"""gRPC callers that do not read, against the real service with a front door that makes up its answers."""

import gc
import weakref
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace

import grpc
import pytest

from shoal.common.errors import Code
from shoal.rpc.calls import CallInterceptor
from shoal.telemetry.tracing import Tracing
from shoal.tokenizer.api.grpc.service import InferenceService
from shoal.tokenizer.cost import unread_replies
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.cost.budget import Budget
from shoal.tokenizer.requests.generation import Delta
from shoal.tokenizer.requests.model_choice import ModelChoice
from shoal.v1 import inference_pb2 as pb
from tests.harness import PATIENCE, until

LARGE = "a" * 2**20


class EndlessGeneration:
    plan = SimpleNamespace(request_id="endless", task=SimpleNamespace(sampling=pb.Sampling()))
    model = ModelChoice()

    def __init__(self, fail):
        self.fail, self.diagnostics, self.usage = fail, pb.Diagnostics(), pb.Usage

    async def wait_until_started(self):
        pass

    async def deltas(self):
        return [Delta(pb.Completion(text=LARGE), [])]


class FakeFrontDoor:
    def __init__(self):
        self.arriving, self.accepted = Budget("arriving", 2**20), Budget("accepted", 2**24)
        self.background, self.generations = Background(), weakref.WeakSet()
        self.failures, self.answered = [], 0

    def bind(self, request, size):
        return nullcontext()

    async def detokenize(self, model, request):
        self.answered += 1
        return pb.DetokenizeResponse(text=LARGE)

    @asynccontextmanager
    async def generate(self, model, requests, call, streamed):
        self.generations.add(generation := EndlessGeneration(lambda error: self.failures.append(error.code)))
        yield [generation]


@pytest.fixture
def front_door():
    return FakeFrontDoor()


@pytest.fixture
async def start_call(front_door):
    """Starts a call whose replies stay at the server until they are asked for."""
    server = grpc.aio.server()
    InferenceService(front_door, CallInterceptor("test", None, Tracing.from_environment("test"))).register(
        server
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.http2.bdp_probe", 0)]) as channel:
        yield lambda method: channel.unary_stream(f"/test/{method}")(b"")
    await server.stop(None)


async def test_unread_replies_take_at_most_half_of_the_budget_until_their_callers_leave(
    front_door, start_call
):
    calls = [start_call("Detokenize") for _ in range(12)]
    await until(lambda: front_door.answered == len(calls))
    assert 2 * len(LARGE) <= front_door.accepted.used <= front_door.accepted.size / 2
    with pytest.raises(grpc.RpcError, match="replies that callers have not read"):
        await start_call("Detokenize").read()
    for call in calls:
        call.cancel()
    await until(lambda: front_door.accepted.used == 0)
    assert len(await start_call("Detokenize").read()) > len(LARGE)


async def test_an_unread_stream_is_ended_and_only_its_last_message_is_kept(
    front_door, start_call, monkeypatch
):
    write = unread_replies.UnreadReplies.write

    async def write_large_ones_in_haste(self, message, context):
        monkeypatch.setattr(unread_replies, "WRITE_SECONDS", 0.05 if len(message) > len(LARGE) else PATIENCE)
        await write(self, message, context)

    monkeypatch.setattr(unread_replies.UnreadReplies, "write", write_large_ones_in_haste)
    call = start_call("StreamGenerate")
    await until(lambda: front_door.failures == [Code.RESOURCE_EXHAUSTED])
    await until(lambda: gc.collect() >= 0 and not front_door.generations)
    assert 2 * len(LARGE) < front_door.accepted.used < 3 * len(LARGE)
    with pytest.raises(grpc.RpcError, match="was not read within"):
        async for _ in call:
            pass
    await until(lambda: front_door.accepted.used == 0)
