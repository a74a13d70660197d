"""What a refused call held is freed at once, without the garbage collector."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import test_utils, web

from shoal.common.errors import invalid
from shoal.rpc.calls import CallInterceptor
from shoal.telemetry.tracing import Tracing
from shoal.tokenizer.api.http.exchange import HttpInterceptor
from shoal.tokenizer.api.http.origins import AllowedOrigins
from shoal.tokenizer.cost.background import Background
from tests.harness import PATIENCE
from tests.tokenizer.grpc_server import serving


class Request:
    pass


@pytest.fixture
def interceptor():
    gc.disable()
    yield CallInterceptor("test", None, Tracing.from_environment("test"))
    gc.enable()


def watched_request(freed):
    weakref.finalize(request := Request(), freed.set)
    return request


def refuse(request):
    try:
        raise ValueError
    except ValueError:
        raise invalid("refused") from None


async def test_over_grpc(interceptor):
    freed = asyncio.Event()

    async def handle(_, context):
        async with interceptor.call("Refuse", context):
            request = watched_request(freed)
            refuse(request)

    async with serving(Refuse=grpc.unary_unary_rpc_method_handler(handle)) as channel:
        with pytest.raises(grpc.RpcError, match="refused"):
            await channel.unary_unary("/test/Refuse")(b"")
        assert await asyncio.wait_for(freed.wait(), PATIENCE)


async def test_over_http(interceptor):
    freed = asyncio.Event()

    async def serve(exchange):
        refuse(watched_request(freed))

    front_door = SimpleNamespace(background=Background())
    application = web.Application()
    application.router.add_get(
        "/", HttpInterceptor(interceptor, AllowedOrigins(None), front_door).handler("GET", "/", serve)
    )
    async with test_utils.TestClient(test_utils.TestServer(application)) as client:
        assert (await client.get("/")).status == 400
        assert await asyncio.wait_for(freed.wait(), PATIENCE)
