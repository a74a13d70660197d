"""A real gRPC server in the test's own event loop."""

from contextlib import asynccontextmanager

import grpc


@asynccontextmanager
async def serving(**handlers):
    """Serves the methods of a service named "test", and yields a channel to it."""
    server = grpc.aio.server()
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            yield channel
    finally:
        await server.stop(None)
