"""What a failed call tells its caller's retry policy."""

import json

import grpc
import pytest

from shoal.common.errors import Code, RequestError
from shoal.rpc.calls import CallInterceptor
from shoal.telemetry.tracing import Tracing
from tests.harness import PATIENCE

POLICY = {
    "maxAttempts": 2,
    "initialBackoff": "0.5s",  # After a backoff of a millisecond or so, gRPC's client may never try again.
    "maxBackoff": "0.5s",
    "backoffMultiplier": 1,
    "retryableStatusCodes": ["RESOURCE_EXHAUSTED", "UNAVAILABLE"],
}
CONFIG = json.dumps({"methodConfig": [{"name": [{"service": "test"}], "retryPolicy": POLICY}]})


@pytest.mark.parametrize(
    ("code", "reason", "attempts"),
    [(Code.UNAVAILABLE, "SHUTTING_DOWN", 2), (Code.RESOURCE_EXHAUSTED, "UNREAD", 1)],
)
async def test_without_a_hint_a_policy_retries_only_what_may_succeed(code, reason, attempts):
    interceptor, calls = CallInterceptor("test", None, Tracing.from_environment("test")), []

    async def fail(_, context):
        async with interceptor.call("Fail", context) as call:
            calls.append(call)
            raise RequestError(code, "it failed", reason)

    server = grpc.aio.server()
    handlers = {"Fail": grpc.unary_unary_rpc_method_handler(fail)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address, [("grpc.service_config", CONFIG)]) as channel:
            with pytest.raises(grpc.RpcError) as failure:
                await channel.unary_unary("/test/Fail")(b"", timeout=PATIENCE)
    finally:
        await server.stop(None)
    assert (len(calls), failure.value.trailing_metadata()["shoal-error-reason"]) == (attempts, reason)
