"""A connection whose peer does nothing is closed. The port is a real one, and its clock is the test's."""

import asyncio
import resource
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web

from shoal.common.addresses import split_address
from shoal.rpc import http_deadlines as connections
from shoal.rpc.http_deadlines import Deadlines
from shoal.rpc.http_server import HttpServer, probe
from tests.harness import PATIENCE

SHORT, NEVER = 0.2, 3_600
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture
def clock(monkeypatch):
    """Stands still unless a test moves it, so that no deadline depends on the machine's speed."""
    clock = SimpleNamespace(now=0.0, sweeps=0, descriptors=10_000)

    def getrlimit(_):  # Each sweep asks once.
        clock.sweeps += 1
        return clock.descriptors, clock.descriptors

    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(resource, "getrlimit", getrlimit)
    return clock


async def advance(clock, seconds):
    """Returns once the port has looked at its connections at the new time."""
    clock.now += seconds
    sweeps = clock.sweeps
    while clock.sweeps == sweeps:
        await asyncio.sleep(0.01)


async def advance_until(clock, awaitable):
    task = asyncio.ensure_future(asyncio.wait_for(awaitable, PATIENCE))
    while not task.done():
        await advance(clock, SHORT)
    return task.result()


@pytest.fixture
async def connect(clock):
    """Starts a port with some deadlines made short, and returns a connection to it."""
    ports, writers = [], []

    async def endless(request):
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            while True:
                await response.write(bytes(2**16))
        finally:
            connect.ended.set()

    async def held(request):
        connect.held.set()
        await connect.ended.wait()
        return web.Response(text="ok\n")

    async def connect(*short):
        if not ports:
            deadlines = {name: SHORT if name in short else NEVER for name in ("headers", "idle", "write")}
            ports.append(HttpServer("--test", "127.0.0.1:0", deadlines=Deadlines(**deadlines)))
            await ports[0].start(
                [
                    web.get("/health", probe(lambda: True)),
                    web.get("/endless", endless),
                    web.get("/held", held),
                ]
            )
        reader, writer = await asyncio.open_connection(*split_address(ports[0].url.removeprefix("http://")))
        writers.append(writer)
        return reader, writer

    connect.held, connect.ended = asyncio.Event(), asyncio.Event()
    yield connect
    for writer in writers:
        writer.close()
    await ports[0].stop()


async def ask(reader, writer):
    writer.write(HEALTH)
    await reader.readuntil(b"ok\n")


async def closed(clock, reader):
    try:
        return await advance_until(clock, reader.read()) == b""
    except ConnectionResetError:
        return True


async def test_silence_and_half_a_header_end_a_connection_but_waiting_for_an_answer_does_not(connect, clock):
    (waiting, asker), idle = await connect("headers"), await connect()
    asker.write(HEALTH.replace(b"health", b"held"))
    await connect.held.wait()
    await ask(*idle)
    silent, half, second = await connect(), await connect(), await connect()
    half[1].write(HEALTH[:25])
    await ask(*second)
    second[1].write(HEALTH[:25])
    assert [await closed(clock, reader) for reader, _ in (silent, half, second)] == [True] * 3
    await ask(*idle)
    connect.ended.set()
    assert b" 200 " in await waiting.readuntil(b"ok\n")


async def test_an_idle_connection_is_closed(connect, clock):
    reader, writer = await connect("idle")
    await ask(reader, writer)
    assert await closed(clock, reader)


async def test_a_peer_that_never_reads_is_dropped_and_its_work_stops(connect, clock):
    _, writer = await connect("write")
    writer.write(HEALTH.replace(b"health", b"endless"))
    assert await advance_until(clock, connect.ended.wait())


async def test_a_slow_but_steady_reader_is_kept(connect, clock):
    """Each read is far less than must drain before the server may write again."""
    _, writer = await connect("write")
    loop = asyncio.get_running_loop()
    with socket.socket() as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        slow.setblocking(False)
        await loop.sock_connect(slow, writer.get_extra_info("peername"))
        await loop.sock_sendall(slow, HEALTH.replace(b"health", b"endless"))
        for _ in range(12):
            wanted = 2**16  # more than its own buffer holds, so the server has had to send some
            while wanted:
                data = await loop.sock_recv(slow, wanted)
                assert data
                wanted -= len(data)
            await advance(clock, SHORT / 4)
        assert not connect.ended.is_set()
        assert await advance_until(clock, connect.ended.wait())


async def test_unused_connections_make_way_when_descriptors_run_short(connect, clock):
    (waiting, asker), idle = await connect("write"), await connect()
    asker.write(HEALTH.replace(b"health", b"held"))
    await connect.held.wait()
    await ask(*idle)
    clock.descriptors = 3
    assert await closed(clock, idle[0])
    connect.ended.set()
    assert b" 200 " in await waiting.readuntil(b"ok\n")
