"""A stream between two services behaves alike on a local socket and on its gRPC call."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import psutil
import pytest

from shoal.common.settings import Settings
from shoal.rpc import local_sockets
from shoal.rpc.frame_streams import OrderStream, answer
from shoal.rpc.local_sockets import LocalListener, LocalSocket
from shoal.v1 import cluster_pb2_grpc
from shoal.v1.cluster_pb2 import Notice, NoticeFrame, Order, OrderFrame
from tests.harness import until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs abstract socket names")


class Echo(cluster_pb2_grpc.SchedulerServiceServicer):
    """Sends back the text of each frame. At the text "fail", it fails the call."""

    def __init__(self, knows_local_sockets=True):
        self.knows_local_sockets, self.on_call, self.ended = knows_local_sockets, [], asyncio.Event()

    async def Exchange(self, frames, context):
        frames, send = self._recorded(frames), context.write
        frame = await anext(frames)
        if self.knows_local_sockets:
            frames, send = await answer(frames, context)
        try:
            while frame is not None:
                if (text := frame.items[0].hello) == "fail":
                    await context.abort(grpc.StatusCode.NOT_FOUND, "as asked")
                await send(NoticeFrame(items=[Notice(outputs=text.encode())]))
                frame = await anext(frames, None)
        finally:
            self.ended.set()

    async def _recorded(self, frames):
        async for frame in frames:
            self.on_call.append(frame.items[0].hello)
            yield frame


@asynccontextmanager
async def stream_to(service, settings=None):
    server = grpc.aio.server()
    cluster_pb2_grpc.add_SchedulerServiceServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        method = cluster_pb2_grpc.SchedulerServiceStub(channel).Exchange
        yield OrderStream(method, NoticeFrame, settings or Settings())
    await server.stop(None)


async def exchange(stream, texts, then_finish=True):
    async def write():
        for text in texts:
            await stream.write(OrderFrame(items=[Order(hello=text)]))

    writing, received = asyncio.create_task(write()), []
    async for frame in stream:
        received.append(frame.items[0].outputs.decode())
        if then_finish and len(received) == len(texts):
            await writing
            await stream.done_writing()
    return received


def local_socket_names():
    return [each.laddr for each in psutil.Process().net_connections("unix") if "shoal-frames" in each.laddr]


@linux_only
async def test_on_one_host_only_the_first_frame_travels_on_the_call():
    texts = ["first", "", "a" * 3_000_000, "last"]
    async with stream_to(service := Echo()) as stream:
        assert local_socket_names()
        assert await exchange(stream, texts) == texts
    assert service.on_call == ["first"]
    await until(lambda: not local_socket_names())


@pytest.mark.parametrize("why", ["an earlier release", "another host", "another user", "TLS"])
async def test_frames_stay_on_the_call_where_no_local_socket_may_be_used(why, monkeypatch):
    if why == "another host":
        monkeypatch.setattr(local_sockets, "_address", lambda _: f"\0shoal-frames-{os.urandom(8).hex()}")
    if why == "another user":
        monkeypatch.setattr(local_sockets, "os", SimpleNamespace(geteuid=lambda: os.geteuid() + 1))
    settings = SimpleNamespace(cluster_key=None, cluster_tls_ca="ca.pem") if why == "TLS" else None
    texts, service = ["first", "second", "last"], Echo(knows_local_sockets=why != "an earlier release")
    async with stream_to(service, settings) as stream:
        assert await exchange(stream, texts) == texts
    assert service.on_call == texts


@pytest.mark.parametrize("knows_local_sockets", [True, False])
async def test_the_calls_status_ends_the_stream(knows_local_sockets):
    async with stream_to(Echo(knows_local_sockets)) as stream:
        with pytest.raises(grpc.aio.AioRpcError, match="as asked"):
            await exchange(stream, ["first", "fail"])
        with pytest.raises((ConnectionError, asyncio.InvalidStateError)):
            await stream.write(OrderFrame())


@pytest.mark.parametrize("knows_local_sockets", [True, False])
async def test_cancelling_the_call_ends_both_sides(knows_local_sockets):
    async with stream_to(service := Echo(knows_local_sockets)) as stream:
        writing, frames = asyncio.create_task(stream.write(OrderFrame(items=[Order()]))), aiter(stream)
        await anext(frames)
        await writing
        reading = asyncio.ensure_future(anext(frames))
        stream.cancel()
        await asyncio.wait([reading])
        assert reading.cancelled()
        await service.ended.wait()


@linux_only
async def test_a_listener_accepts_no_process_of_another_user(monkeypatch):
    listener = LocalListener()
    stranger = await LocalSocket.connect(listener.name)
    monkeypatch.setattr(local_sockets, "os", SimpleNamespace(geteuid=lambda: os.geteuid() + 1))
    assert await listener.accept() is None
    assert [each async for each in stranger] == []
    listener.close()


@linux_only
async def test_a_frame_over_the_limit_ends_the_connection(monkeypatch):
    monkeypatch.setattr(local_sockets, "MAX_FRAME_BYTES", 5)
    listener = LocalListener()
    writer, reader = await LocalSocket.connect(listener.name), await listener.accept()
    listener.close()
    for frame in (b"short", b"too long", b"next"):
        await writer.write(frame)
    assert [each async for each in reader] == [b"short"]
    assert [each async for each in writer] == []
