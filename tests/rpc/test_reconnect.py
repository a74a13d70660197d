import asyncio

import pytest

from shoal.common.settings import ModelSettings
from shoal.rpc.reconnect import stay_connected
from shoal.v1.inference_pb2 import AbortRequest
from tests.harness import free_address


async def test_a_scheduler_that_is_away_for_minutes_is_tried_every_second_and_logged_once(
    monkeypatch, caplog
):
    caplog.set_level("INFO", "shoal")
    delays = []

    async def skip(seconds):
        delays.append(seconds)
        if sum(delays) > 180:
            raise TimeoutError

    async def call(stub, key):
        await stub.Abort(AbortRequest())

    monkeypatch.setattr(asyncio, "sleep", skip)
    with pytest.raises(TimeoutError):
        await stay_connected(ModelSettings(scheduler=free_address()), call)
    assert max(delays) == 1
    assert caplog.text.count("waiting for the scheduler") == 1
