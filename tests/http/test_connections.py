"""A connection whose peer does nothing is closed. The port is a real one, with short deadlines."""

import asyncio
import resource

import pytest
from aiohttp import web

from shoal.runtime.addresses import split_address
from shoal.runtime.connections import Deadlines
from shoal.runtime.web import WebPort, probe
from tests.harness import PATIENCE

SHORT, NEVER = 0.2, 3_600
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture
async def connect():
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
        await connect.ended.wait()
        return web.Response(text="ok\n")

    async def connect(*short):
        if not ports:
            deadlines = {name: SHORT if name in short else NEVER for name in ("headers", "idle", "write")}
            ports.append(WebPort("--test", "127.0.0.1:0", deadlines=Deadlines(**deadlines)))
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

    connect.ended = asyncio.Event()
    yield connect
    for writer in writers:
        writer.close()
    await ports[0].stop()


async def ask(reader, writer):
    writer.write(HEALTH)
    await reader.readuntil(b"ok\n")


async def closed(reader):
    try:
        return await asyncio.wait_for(reader.read(), PATIENCE) == b""
    except ConnectionResetError:
        return True


async def test_silence_and_half_a_header_end_a_connection_but_waiting_for_an_answer_does_not(connect):
    (waiting, asker), idle = await connect("headers"), await connect()
    asker.write(HEALTH.replace(b"health", b"held"))
    await ask(*idle)
    silent, half, second = await connect(), await connect(), await connect()
    half[1].write(HEALTH[:25])
    await ask(*second)
    second[1].write(HEALTH[:25])
    assert [await closed(reader) for reader, _ in (silent, half, second)] == [True] * 3
    await ask(*idle)
    connect.ended.set()
    assert b" 200 " in await waiting.readuntil(b"ok\n")


async def test_an_idle_connection_is_closed(connect):
    reader, writer = await connect("idle")
    await ask(reader, writer)
    assert await closed(reader)


async def test_a_peer_that_never_reads_is_dropped_and_its_work_stops(connect):
    _, writer = await connect("write")
    writer.write(HEALTH.replace(b"health", b"endless"))
    await asyncio.wait_for(connect.ended.wait(), PATIENCE)


async def test_unused_connections_make_way_when_descriptors_run_short(connect, monkeypatch):
    (waiting, asker), idle = await connect(), await connect()
    asker.write(HEALTH.replace(b"health", b"held"))
    await ask(*idle)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (3, 3))
    assert await closed(idle[0])
    connect.ended.set()
    assert b" 200 " in await waiting.readuntil(b"ok\n")
