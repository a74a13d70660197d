"""The client against the real services."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.client import Admin, AsyncAdmin, AsyncClient, Client, InvalidRequest, Timeout
from shoal.v1.inference_pb2 import GetModelRequest
from tests.harness import ENDLESS, wait_until

CHAT = [{"role": "user", "content": "Hello"}]


def test_a_stream_joins_into_the_unary_answer(cluster):
    options = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 12, "ignore_eos": True, "top_logprobs": 2}
    with Client(cluster.address) as client:
        whole = client.generate(CHAT, **options, return_prompt_token_ids=True)
        joined = client.stream(CHAT, **options, return_prompt_token_ids=True).result()
        assert list(whole.prompt.token_ids) == client.tokenize(CHAT)
        assert "Hello" in client.detokenize(whole.prompt.token_ids)
    assert [len(each.token_details) for each in whole.completions] == [12, 12]
    assert (joined.completions, joined.prompt) == (whole.completions, whole.prompt)


def test_a_refusal_has_the_servers_words_and_trace(cluster):
    with Client(cluster.address) as client, pytest.raises(InvalidRequest, match="temperature") as caught:
        client.generate("x", temperature=-1)
    assert (len(caught.value.trace_id), caught.value.remote_traceback) == (32, "")
    assert caught.value.reason


def test_a_call_that_timed_out_can_be_found_in_the_log(cluster):
    def timed_out_there():
        with pytest.raises(Timeout) as caught:
            cluster.client.generate("a", timeout=0.3, **ENDLESS)
        trace_ids.append(caught.value.trace_id)
        return any(each and each in cluster.tokenizer.log for each in trace_ids)

    trace_ids = []
    wait_until(timed_out_there, "a trace id in the log")  # On a busy machine, a call may expire on its way.
    cluster.wait_idle()


@pytest.mark.parametrize("proposed", ["0" * 32, "f" * 33, "-" + "1" * 31])
def test_a_malformed_trace_id_gives_way_to_a_new_one(cluster, proposed):
    _, call = cluster.stub.GetModel.with_call(GetModelRequest(), metadata=[("shoal-trace-id", proposed)])
    given = dict(call.trailing_metadata())["shoal-trace-id"]
    assert (len(given), int(given, 16) > 0) == (32, True)


async def test_control_calls_work_in_every_form(cluster):
    with Admin(cluster.admin_address) as admin:
        async with AsyncAdmin(cluster.admin_address) as other:
            workers = [each.worker_id for each in admin.get_cluster().workers]
            results = [admin.flush_cache(), admin.flush_cache.submit().result()]
            results += [await other.flush_cache(), await other.flush_cache.submit()]
    for result in results:
        assert result.success
        assert [each.worker_id for each in result.results] == sorted(workers)


@pytest.mark.parametrize("count", [2_000, pytest.param(10_000, marks=pytest.mark.chaos)])
@pytest.mark.slow
async def test_thousands_of_calls_in_three_forms_each_get_their_own_result(cluster, count):
    def options(i):
        """The bias forces the answer, so a result that crossed anywhere on its way would show."""
        return {
            "request_id": f"mixed-{i}",
            "max_tokens": 1,
            "temperature": 0,
            "logit_bias": {10 + i % 199: 100},
        }

    def blocking(numbers):
        return {i: client.generate([10], **options(i)) for i in numbers}

    def futures(numbers):
        waiting = {i: client.submit([10], **options(i)) for i in numbers}
        return {i: future.result() for i, future in waiting.items()}

    async def awaiting(numbers):
        return {i: await async_client.generate([10], **options(i)) for i in numbers}

    loop, first, second = asyncio.get_running_loop(), count // 5, 3 * count // 5
    with Client(cluster.address) as client, ThreadPoolExecutor(20) as threads:
        async with AsyncClient(cluster.address) as async_client:
            parts = await asyncio.gather(
                *(loop.run_in_executor(threads, blocking, range(i, first, 16)) for i in range(16)),
                *(loop.run_in_executor(threads, futures, range(first + i, second, 4)) for i in range(4)),
                *(awaiting(range(second + i, count, 64)) for i in range(64)),
            )
    results = {i: (each.request_id, each.token_ids) for part in parts for i, each in part.items()}
    assert results == {i: (f"mixed-{i}", (10 + i % 199,)) for i in range(count)}
