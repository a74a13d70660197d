"""Calls that wait inside gRPC for a busy service are served, and not cancelled without a reason."""

import asyncio
import time

import grpc
import pytest

from shoal.rpc.ports import GrpcServer

GRPC_DEFAULT_WAIT_SECONDS = 30


@pytest.mark.chaos
async def test_calls_outwait_grpcs_default_limit():
    port = GrpcServer("--listen", "127.0.0.1:0", "test", between_services=False, secure=None)
    await port.start(lambda servicer, server: None, None)
    with grpc.insecure_channel(port.address) as channel:
        calls = [channel.unary_unary("/grpc.health.v1.Health/Check").future(b"") for _ in range(10)]
        time.sleep(GRPC_DEFAULT_WAIT_SECONDS + 3)  # The server's loop must accept no call.
        codes = await asyncio.to_thread(lambda: {each.code() for each in calls})
    await port.stop()
    assert codes == {grpc.StatusCode.OK}
