"""A client with `retries` against real services: a broken stream must equal the undisturbed answer."""

import asyncio
from contextlib import contextmanager
from dataclasses import replace

import grpc
import pytest

from scripts.train_tiny_diffusion import FOLDER
from shoal.client import AsyncClient, Client
from shoal.v1 import inference_pb2 as pb
from tests.client.stand_in import Failure, StandIn
from tests.harness import ENDLESS, PATIENCE, is_serving, wait_until

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "What is the weather in Oslo?"}]
ECHO = {"name": "echo", "parameters": {"properties": {"text": {"const": "東京 🐟"}}, "required": ["text"]}}
SAMPLED = {"temperature": 1, "seed": 5}
TOOLS = {"tools": [ECHO], "tool_choice": "required", "max_tool_calls": 2, "max_tokens": 200, **SAMPLED}
SCORED = {"top_logprobs": 2, "prompt_logprobs": True, "return_prompt_token_ids": True, "max_tokens": 12}
REQUESTS = {
    "greedy by default": {"max_tokens": 12},
    "scores": SCORED | SAMPLED | {"frequency_penalty": 0.5},
    "own prefix": {"output_prefix": [100, 200], "max_tokens": 12, **SAMPLED},
    "half characters": {"regex": "[🐟🐠東京]{6}", "max_tokens": 40, **SAMPLED},
    "tools": TOOLS,
    "several with scores": SCORED | SAMPLED | {"n": 3},
    "several with tools": TOOLS | {"n": 2},
}


@pytest.fixture(scope="module")
def quick(start_module_cluster):
    """It sends each token at once, so that a stream has many places to break."""
    return start_module_cluster(worker={"stream_delay": 0})


@contextmanager
def breaking(cluster, *, released=False):
    """A client behind a relay, which breaks each attempt after a few chunks.

    It also withholds the first END. With `released`, it drops the fields that Shoal 0.1.0 does not send.
    """
    requests, withheld = [], []

    def relay(request):
        requests.append(request)
        call = cluster.stub.StreamGenerate(request)
        # Several completions start again from nothing, so each of their attempts must get further.
        allowed = len(requests) ** 2 if request.n > 1 else min(len(requests), 3)
        try:
            for chunk in call:
                if chunk.status == pb.STREAM_STATUS_END and not withheld:
                    withheld.append(chunk)
                    break
                if chunk.status == pb.STREAM_STATUS_DATA and chunk.sequence_number > allowed:
                    break
                if released:
                    chunk.ClearField("seed")
                    chunk.ClearField("usage_so_far")
                yield chunk
            else:
                return
        except grpc.RpcError as error:  # ALREADY_EXISTS, until the cluster has noticed the last break
            yield Failure(error.code(), error.details())
        call.cancel()
        yield Failure(grpc.StatusCode.UNAVAILABLE, "cut")

    server = StandIn()
    server.script = relay
    try:
        with Client(server.address, retries=20, timeout=PATIENCE) as client:
            yield client, requests
    finally:
        server.stop()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("shoal.client.retries.FIRST_PAUSE_SECONDS", 0.005)
    monkeypatch.setattr("shoal.client.retries.LONGEST_PAUSE_SECONDS", 0.05)


def comparable(answer):
    """Leaves out what differs between any two runs: ids, times, cache hits and guessed tokens."""
    assert all(len(call.id) == len("call_") + 24 for each in answer.completions for call in each.tool_calls)
    completions = [
        replace(each, tool_calls=[replace(call, id="") for call in each.tool_calls])
        for each in answer.completions
    ]
    return completions, answer.prompt, replace(answer.usage, cached_tokens=0, decode_passes=0)


def read_resumed(cluster, prompt, options, **relay):
    """The pieces, result and attempts of a stream that was sent more than once."""

    def read():
        with breaking(cluster, **relay) as (client, requests):
            stream = client.stream(prompt, **options)
            outcome = list(stream), stream.result(), requests
        return len(requests) > 1 and outcome  # A tokenizer that was held up may send all in one chunk.

    return wait_until(read, "a stream to be resumed")


def check_resumed(cluster, prompt, options, **relay):
    wanted = cluster.client.generate(prompt, **options)
    pieces, got, requests = read_resumed(cluster, prompt, options, **relay)
    assert comparable(got) == comparable(wanted)
    for each in wanted.completions:
        own = [piece for piece in pieces if piece.index == each.index]
        assert "".join(piece.text for piece in own) == each.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [each.finish_reason]
    assert {each.request_id for each in requests[1:]} == {got.request_id}
    cluster.wait_idle()


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_that_keeps_breaking_equals_the_undisturbed_answer(quick, name):
    check_resumed(quick, CHAT, REQUESTS[name])


@pytest.mark.parametrize("name", ["greedy by default", "tools", "several with scores"])
def test_it_does_so_without_the_fields_that_release_0_1_0_lacks(quick, name):
    check_resumed(quick, CHAT, REQUESTS[name], released=True)


def test_text_that_was_held_back_for_a_stop_string_is_neither_lost_nor_doubled(quick):
    options = {"max_tokens": 24, **SAMPLED}
    text = quick.client.generate(CHAT, **options).text
    check_resumed(quick, CHAT, options | {"stop": [text[:30] + "\0", text[-25:-5]]})


def test_an_unseeded_stream_goes_on_with_the_seed_that_the_server_drew(quick):
    options = {"top_p": 0.99, "max_tokens": 12, "ignore_eos": True}
    _, got, requests = read_resumed(quick, CHAT, options)
    assert not requests[0].sampling.HasField("seed")
    assert got.token_ids == quick.client.generate(CHAT, seed=requests[1].sampling.seed, **options).token_ids


def test_a_diffusion_stream_resumes(start_cluster):
    cluster = start_cluster(model=FOLDER, worker={"stream_delay": 0})
    options = {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "return_prompt_token_ids": True}
    check_resumed(cluster, "sort 902817364555=", options | SAMPLED)


async def test_every_form_outlives_the_death_of_one_tokenizer_and_then_of_all(quick):
    first, second = quick.add_tokenizer(), quick.tokenizer
    addresses = [each.settings["listen"] for each in (first, second)]
    wait_until(lambda: all(is_serving(each, "shoal.v1.InferenceService") for each in addresses))
    address, short = "ipv4:" + ",".join(addresses), {"max_tokens": 8, "seed": 2}

    with Client(address, retries=1, timeout=PATIENCE) as client:
        async with AsyncClient(address, retries=1, timeout=PATIENCE) as other:
            made_before = quick.tokens_made()
            stream = client.stream("a", logprobs=True, **ENDLESS)
            count = len(next(stream).token_ids)
            quick.admin.pause()
            futures = [asyncio.wrap_future(client.submit(CHAT, request_id="whole", **short))]
            wait_until(lambda: quick.status().queued_requests == 1)
            first.kill()  # gRPC prefers the first address.
            made = quick.tokens_made() - made_before
            quick.admin.resume()
            while count <= made:  # Later tokens can only have come through the second.
                count += len(next(stream).token_ids)
            await futures[0]

            second.kill()
            futures += [
                other.submit(CHAT, **short),
                asyncio.create_task(other.stream(CHAT, **short).result()),
            ]
            futures.append(asyncio.wrap_future(client.submit(CHAT, **short)))
            quick.wait_idle()
            made = quick.tokens_made() - made_before
            second.start()
            answers = await asyncio.gather(*futures)
            while count <= made:
                count += len(next(stream).token_ids)
            quick.check_undisturbed(stream)
    wanted = quick.client.generate(CHAT, **short)
    assert [comparable(each) for each in answers] == [comparable(wanted)] * 4
    quick.wait_idle()
