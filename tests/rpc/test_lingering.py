"""A large reply survives the close of a connection that has aged out."""

import asyncio
import socket
import sys

import grpc
import pytest

from shoal.rpc import ports
from shoal.rpc.ports import GrpcServer
from tests.harness import PATIENCE

REPLY = bytes(2**19)


async def relay_slowly(reader, writer):
    try:
        while data := await reader.read(2**13):
            writer.write(data)
            await asyncio.sleep(0.001)
    except ConnectionError:
        pass
    finally:
        writer.close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what a socket has not sent")
@pytest.mark.parametrize("streamed", [False, True])
async def test_the_last_reply_arrives_whole_over_a_slow_network(monkeypatch, streamed):
    monkeypatch.setattr(ports, "CONNECTION_AGE_SECONDS", 0.3)
    port = GrpcServer("--listen", "127.0.0.1:0", "test", False, None, replicated=True)
    aged = asyncio.Event()

    async def reply(_, context):
        await aged.wait()
        if not streamed:
            return REPLY
        return await context.write(REPLY)

    def register(_, server):
        kind = grpc.stream_stream_rpc_method_handler if streamed else grpc.stream_unary_rpc_method_handler
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", {"Get": kind(reply)})])

    async def slow_network(from_caller, to_caller):
        narrow = socket.socket()
        narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**13)
        narrow.connect(("127.0.0.1", port.number))
        from_server, writer = await asyncio.open_connection(sock=narrow, limit=2**12)
        await asyncio.gather(relay_slowly(from_caller, writer), relay_slowly(from_server, to_caller))

    await port.start(register, None)
    async with await asyncio.start_server(slow_network, "127.0.0.1", 0) as network:
        address = f"127.0.0.1:{network.sockets[0].getsockname()[1]}"
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.channel_ready()
            call = channel.unary_unary("/test/Get")(b"", timeout=PATIENCE)
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)  # The GOAWAY has come.
            aged.set()
            [received] = await asyncio.gather(call, return_exceptions=True)
    await port.stop(0)
    assert received == REPLY
