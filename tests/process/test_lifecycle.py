import subprocess
import sys

SERVICE_THAT_STOPS_IN_MID_CALL = """
import asyncio, grpc
from shoal.process.lifecycle import run_service
from shoal.common.settings import Settings

async def serve(lifecycle, tracing):
    began = asyncio.Event()

    async def handle(request, context):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            print("unwound")

    methods = {"Call": grpc.unary_unary_rpc_method_handler(handle)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/Test/Call")(b"")
        await began.wait()
        await server.stop(0)
        await call.code()

run_service("test", Settings(), serve)
"""


def test_calls_that_a_stop_cancelled_unwind_before_the_process_ends():
    command = [sys.executable, "-c", SERVICE_THAT_STOPS_IN_MID_CALL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert "Traceback" not in result.stderr
    assert (result.returncode, result.stdout) == (0, "unwound\n")
