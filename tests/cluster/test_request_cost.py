"""What a request may cost the tokenizer, through real processes."""

import http.client
import json
import re
import select
import socket
from contextlib import ExitStack, closing

import grpc
import pytest

from shoal.common.addresses import split_address
from shoal.v1 import inference_pb2 as pb
from tests.harness import PATIENCE, wait_until
from tests.hostile.requests import HOSTILE_REQUESTS, stall_uploads

pytestmark = pytest.mark.slow

# Of the others, those over HTTP get 400 and those over gRPC INVALID_ARGUMENT.
OUTCOMES = {
    "gzip_bomb": "413",
    "grpc_gzip_bomb": "RESOURCE_EXHAUSTED",
    "dearest_metadata": "200",
    "dearest_text_body": "200",
    "dearest_stop_list": "200",
    "dearest_control_tokens": "OK",
    "dearest_detokenize": "OK",
}
# These take seconds each, or have tests of their own.
ELSEWHERE = {"stalled_uploads", "idle_connections", "grpc_tokenize_digits"}
ELSEWHERE |= {name for name in HOSTILE_REQUESTS if name.startswith("dearest")} - OUTCOMES.keys()


def exchange(cluster, path, body=None):
    with closing(http.client.HTTPConnection(cluster.tokenizer.settings["http_listen"])) as connection:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(cluster, name):
    return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", exchange(cluster, "/metrics")[1], re.MULTILINE)))


def wait_until_nothing_is_held(cluster):
    wait_until(lambda: metric(cluster, "shoal_request_held_bytes") == 0, "every budget to be empty")


@pytest.mark.parametrize("name", [name for name in HOSTILE_REQUESTS if name not in ELSEWHERE])
def test_a_hostile_request_is_refused_before_any_work_and_leaves_nothing_behind(cluster, name):
    before, http_address = cluster.tokens_made(), cluster.tokenizer.settings["http_listen"]
    outcome = HOSTILE_REQUESTS[name](cluster.address, http_address, str(cluster.model))
    assert outcome == OUTCOMES.get(name, "INVALID_ARGUMENT" if name.startswith("grpc") else "400")
    assert outcome == "200" or cluster.tokens_made() == before
    wait_until_nothing_is_held(cluster)


def test_stalled_uploads_share_one_budget_and_leave_room_for_an_ordinary_request(cluster):
    with ExitStack() as stack:
        uploads = stall_uploads(cluster.tokenizer.settings["http_listen"], stack, count=12)
        refusal = select.select(uploads, [], [], PATIENCE)[0][0].recv(1_000)
        assert (refusal[9:12], b"Retry-After: 1" in refusal) == (b"429", True)
        assert 15e6 <= metric(cluster, "shoal_request_held_bytes") <= 128 * 2**20
        assert exchange(cluster, "/v1/completions", {"prompt": " a" * 1_000, "max_tokens": 1})[0] == 200
    wait_until_nothing_is_held(cluster)


def test_a_list_may_copy_64_mib_of_parameters_while_no_other_does(cluster):
    def body(**fields):
        return {"prompt": ["a"] * 256, "stop": [f"{number:a>1000}" for number in range(250)]} | fields

    with closing(http.client.HTTPConnection(cluster.tokenizer.settings["http_listen"])) as first:
        first.request("POST", "/v1/completions", json.dumps(body(stream=True, ignore_eos=True)))
        assert first.getresponse().status == 200
        status, text = exchange(cluster, "/v1/completions", body(max_tokens=1))
        assert (status, "lists of prompts are in use" in text) == (429, True)
    wait_until_nothing_is_held(cluster)
    biases = {"prompt": ["a"] * 512, "max_tokens": 1, "logit_bias": dict.fromkeys(range(200), 1)}
    assert exchange(cluster, "/v1/completions", biases)[0] == 200


def test_every_prompt_of_a_list_is_counted_though_its_caller_hangs_up_at_the_last_byte(cluster):
    name = "gen_ai_server_request_duration_seconds_count"
    wait_until_nothing_is_held(cluster)
    before, body = metric(cluster, name), {"prompt": [[5]] * 512, "max_tokens": 1, "stream": True}
    assert exchange(cluster, "/v1/completions", body)[0] == 200
    wait_until_nothing_is_held(cluster)
    assert metric(cluster, name) == before + 512


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_without_a_length_ends_an_http_1_0_connection(cluster, stream):
    body = {"prompt": list(range(100, 400)), "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    text = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: {len(text)}\r\n\r\n"
    address = split_address(cluster.tokenizer.settings["http_listen"])
    with socket.create_connection(address, PATIENCE) as connection, connection.makefile("rb") as reader:
        connection.sendall((head + text).encode())
        reply = reader.read()
    assert (reply[9:12], len(reply) > 2**16) == (b"200", True)
    assert reply.endswith(b"[DONE]\n\n" if stream else b"}")


def test_a_reply_that_is_written_in_parts_is_whole_streamed_or_not(cluster):
    prompts = [list(range(100, 400)), list(range(500, 800))]
    body = {"prompt": prompts, "n": 2, "echo": True, "logprobs": 20, "max_tokens": 1, "seed": 1}
    whole = json.loads(exchange(cluster, "/v1/completions", body)[1])["choices"]
    *events, _ = exchange(cluster, "/v1/completions", body | {"stream": True})[1].strip().split("\n\n")
    streamed = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert sorted(streamed, key=lambda choice: choice["index"]) == whole
    wanted = cluster.client.generate(prompts[1], max_tokens=0, top_prompt_logprobs=20).prompt
    scores = whole[3]["logprobs"]
    assert scores["token_logprobs"][1:-1] == list(wanted.logprobs)
    assert {len(column) for column in scores.values()} == {301}
    wait_until_nothing_is_held(cluster)


def test_an_answer_that_may_stop_early_is_not_refused_for_its_max_tokens(cluster):
    answer = cluster.client.generate("a", n=256, max_tokens=30_000, top_logprobs=20, logit_bias={2: 100})
    assert answer.usage.completion_tokens == 256


def test_hanging_up_stops_the_encoding(cluster):
    """The abandoned input would reach its limit only after millions of tokens."""

    def seconds_of_encoding():
        wait_until(lambda: metric(cluster, "shoal_batcher_oldest_batch_seconds") == 0)
        return metric(cluster, "process_cpu_seconds_total")

    request = pb.TokenizeRequest(text="1" * 2_000_000)
    began = seconds_of_encoding()
    assert len(cluster.stub.Tokenize(request).token_ids) == 2_000_000
    finished = seconds_of_encoding()
    call = cluster.stub.Tokenize.future(request)
    wait_until(lambda: metric(cluster, "shoal_batcher_oldest_batch_seconds") > 0)
    assert call.cancel()
    assert seconds_of_encoding() - finished < (finished - began) / 2


async def test_calls_that_end_before_their_message_comes_leave_no_traceback(cluster):
    name = 'shoal_calls_total{method="shoal.v1.InferenceService/Abort"'
    before = metric(cluster, name)
    async with grpc.aio.insecure_channel(cluster.address) as channel:
        for _ in range(20):
            call = channel.stream_unary("/shoal.v1.InferenceService/Abort")()
            # Once this is answered, the call before it has arrived too.
            await channel.unary_unary("/shoal.v1.InferenceService/GetModel")(b"")
            call.cancel()
    wait_until(lambda: metric(cluster, name) > before)
    assert "Traceback" not in cluster.tokenizer.log


def test_a_call_without_a_usable_message_is_refused_by_name(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        generate = channel.stream_unary("/shoal.v1.InferenceService/Generate")
        for messages, words in (([], "no request message"), ([b"\xff"], "not a valid GenerateRequest")):
            with pytest.raises(grpc.RpcError, match=words) as refusal:
                generate(iter(messages))
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
