"""A caller's connection is replaced now and then, so that it can reach a new replica, and no call notices."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from shoal.client import AsyncClient, Client
from tests.harness import ENDLESS, is_serving, until, wait_until

pytestmark = pytest.mark.slow

CONNECTIONS = 5


@pytest.fixture(scope="module")
def ageing(cluster):
    tokenizer = cluster.add_tokenizer(module="tests.ageing_tokenizer")
    wait_until(lambda: is_serving(tokenizer.settings["listen"], "shoal.v1.InferenceService"))
    yield tokenizer
    tokenizer.kill()
    cluster.wait_idle()


def has_reconnected(tokenizer, name):
    """Each connection has a port of its own, which the log shows."""
    return len(set(re.findall(rf" peer=(127\.0\.0\.1:\d+) request_id={name}-", tokenizer.log))) >= CONNECTIONS


def test_the_blocking_client_reconnects_under_a_stream_and_a_flow_of_calls(cluster, ageing):
    with Client(ageing.settings["listen"]) as client, client.stream("a", logprobs=True, **ENDLESS) as stream:
        next(stream)

        def keep_calling(user):
            def call():
                assert client.generate("a", max_tokens=1, request_id=f"blocking-{user}").token_ids
                return has_reconnected(ageing, "blocking")

            wait_until(call, "new connections")

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(keep_calling, range(8)))
        assert cluster.check_undisturbed(stream).finish_reason == "aborted"


async def test_the_async_client_does_too(ageing):
    async with AsyncClient(ageing.settings["listen"]) as client:

        async def keep_calling(user):
            while not reconnected.done():
                assert (await client.generate("a", max_tokens=1, request_id=f"async-{user}")).token_ids

        stream = client.stream("a", request_id="long", **ENDLESS)
        await anext(stream)
        reconnected = asyncio.create_task(until(lambda: has_reconnected(ageing, "async")))
        await asyncio.gather(reconnected, *map(keep_calling, range(8)))
        assert await client.abort("long")
        assert (await stream.result()).finish_reason == "aborted"


def test_an_http_client_that_keeps_its_connection_alive_does_too(ageing):
    url = f"http://{ageing.settings['http_listen']}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:

        def call():
            fields = {"model": "", "prompt": "a", "max_tokens": 1, "extra_body": {"request_id": "http-0"}}
            assert client.completions.create(**fields).usage.completion_tokens == 1
            assert list(client.completions.create(**fields, stream=True))
            return has_reconnected(ageing, "http")

        wait_until(call, "new connections")
