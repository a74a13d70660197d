import socket

import pytest

from shoal.common.errors import SetupError
from shoal.common.settings import TokenizerSettings
from shoal.rpc.ports import GrpcServer


async def test_a_second_server_on_a_port_fails():
    first = GrpcServer.public("--listen", "127.0.0.1:0", "a", TokenizerSettings())
    await first.start(lambda *_: None, None)
    with pytest.raises(SetupError, match=f"--listen {first.address}: .*already in use"):
        GrpcServer.public("--listen", first.address, "a", TokenizerSettings())
    with pytest.raises(OSError, match="already in use"):
        socket.create_server(("127.0.0.1", first.number), reuse_port=True)
    await first.stop(0)
