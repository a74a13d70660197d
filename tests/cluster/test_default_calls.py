"""Calls in the default tool choice, whose grammar starts when the model begins one."""

import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from shoal.v1 import inference_pb2 as pb
from tests.cluster.test_metrics import read
from tests.harness import free_address, wait_until

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITIES = ["Oslo", "東京", 'a "}" b']
WEATHER = {
    "name": "weather",
    "parameters": {"properties": {"city": {"enum": CITIES}}, "required": ["city"]},
}


def comparable(completion):
    """Without the calls' ids, which are random."""
    return replace(completion, tool_calls=[(call.name, call.arguments) for call in completion.tool_calls])


def check_calls(completion):
    assert completion.finish_reason == "tool_calls"
    for call in completion.tool_calls:
        assert (call.name, json.loads(call.arguments)) in [("weather", {"city": each}) for each in CITIES]


@pytest.fixture(scope="module")
def model(make_tiny_model, tmp_path_factory):
    """Two tokens begin a list of calls, so that a bias can make random weights begin one."""
    folder = make_tiny_model(tmp_path_factory.mktemp("caller"), vocab_size=49_200)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", '[{"'])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pair(start_module_cluster, model):
    addresses = {kind: free_address() for kind in ("tokenizer", "scheduler")}
    settings = {kind: {"metrics_listen": address} for kind, address in addresses.items()}
    cluster = start_module_cluster(workers=2, model=model, **settings)
    cluster.metrics = addresses
    return cluster


@pytest.fixture(scope="module")
def calling(pair):
    """Options under which a completion begins a call after some prose."""
    (opener,), (brace,) = pair.client.tokenize("<tool_call>"), pair.client.tokenize('[{"')
    bias = {opener: 11.5, brace: 11.5}
    return {"tools": [WEATHER], "logit_bias": bias, "temperature": 1, "seed": 3, "max_tokens": 400}


def test_each_completion_is_free_until_it_begins_a_call(pair, calling):
    options = calling | {"n": 8, "logprobs": True, "cache_salt": "cold"}
    result = pair.client.generate(CHAT, **options)
    free = pair.client.generate(CHAT, **options, min_tokens=1).completions  # which can have no grammar
    (brace,) = pair.client.tokenize('[{"')
    for each, unconstrained in zip(result.completions, free, strict=True):
        check_calls(each)
        prose = len(unconstrained.text.partition('<tool_call>[{"')[0])
        assert each.text == unconstrained.text[:prose]
        assert brace in each.token_ids
        assert len(each.logprobs) == len(each.token_ids)
    assert len({len(each.text) for each in result.completions}) > 4

    usage, diagnostics = result.usage, result.diagnostics
    assert usage.completion_tokens == sum(len(each.token_ids) for each in result.completions)
    assert (usage.cached_tokens, diagnostics.moves, len(diagnostics.worker_ids)) == (0, 0, 1)
    assert 0 < usage.decode_passes <= usage.completion_tokens
    streamed = pair.client.stream(CHAT, **options).result()
    assert [*map(comparable, streamed.completions)] == [*map(comparable, result.completions)]
    pair.wait_idle()


def test_a_call_is_counted_once_and_is_no_move(pair, calling):
    def counts():
        return [
            read(pair, "tokenizer", "shoal_tool_calls_total", enforced="true"),
            read(pair, "tokenizer", "shoal_completions_total"),
            read(pair, "scheduler", "shoal_requests_moved_total"),
        ]

    pair.wait_idle()
    calls, completions, moves = counts()
    made = len(pair.client.generate(CHAT, **calling).tool_calls)
    wait_until(lambda: counts() == [calls + made, completions + 1, moves])
    assert made > 0


def test_a_workers_metrics_count_the_prompt_of_a_call_once(start_cluster, model, calling):
    address = free_address()
    cluster = start_cluster(model=model, worker={"metrics_listen": address})
    cluster.metrics = {"worker": address}
    result = cluster.client.generate(CHAT, **calling)
    counted = [read(cluster, "worker", f"shoal_{kind}_tokens_total") for kind in ("prompt", "cached_prompt")]
    assert (bool(result.tool_calls), counted) == (True, [result.usage.prompt_tokens, 0])


def test_an_output_prefix_goes_on_as_the_whole_did_wherever_it_ends(pair, calling):
    whole = pair.client.generate(CHAT, **calling)
    arguments = "".join(call.arguments for call in whole.tool_calls)
    (opening,) = pair.client.tokenize('[{"')
    last = len(whole.token_ids) - 1
    head = last - whole.token_ids[::-1].index(opening)
    for cut in (1, head - 1, head, head + 1, head + 2, (head + last) // 2, last - 4, last):
        rest = pair.client.generate(CHAT, output_prefix=whole.token_ids[:cut], **calling)
        assert (rest.token_ids, rest.finish_reason) == (whole.token_ids[cut:], "tool_calls")
        assert whole.text.endswith(rest.text)
        assert arguments.endswith("".join(call.arguments for call in rest.tool_calls))


def test_a_call_survives_the_loss_of_its_worker(start_cluster, model, calling):
    cluster = start_cluster(workers=2, model=model)
    numbers = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1_500, "maxItems": 1_500}
    long = {"name": "add", "parameters": {"properties": {"numbers": numbers}, "required": ["numbers"]}}
    options = calling | {"tools": [long], "max_tokens": 3_000, "logprobs": True}
    stream = cluster.client.stream(CHAT, **options)
    next(chunk for chunk in stream if chunk.tool_calls)
    cluster.workers[cluster.busy_worker()].kill()
    moved = stream.result()
    assert moved.diagnostics.moves == 1
    assert comparable(moved.completions[0]) == comparable(
        cluster.client.generate(CHAT, **options).completions[0]
    )


def test_without_grammars_a_request_is_served_unconstrained(start_cluster, model, calling):
    cluster = start_cluster(model=model, worker={"grammar_backend": "none"})
    client = cluster.client
    options = calling | {"max_tokens": 60, "n": 3}
    result = client.generate(CHAT, **options)
    assert result.completions == client.generate(CHAT, **options, min_tokens=1).completions
    assert '<tool_call>[{"' in result.text

    call = client.tokenize('<tool_call>{"name": "weather", "arguments": {"town": 1}}')
    chat = pb.Chat(
        messages=CHAT, tools=[{"name": "weather", "parameters": json.dumps(WEATHER["parameters"])}]
    )
    fields = {
        "output_prefix": call[:-1],
        "sampling": {"logit_bias": {call[-1]: 100}},
        "max_tokens": len(call),
    }
    reply = cluster.stub.Generate(pb.GenerateRequest(chat=chat, **fields))
    assert [(each.name, each.arguments) for each in reply.completions[0].tool_calls] == [
        ("weather", '{"town": 1}')
    ]
    assert ["--grammar-backend none" in each for each in reply.diagnostics.unenforced] == [True]


def test_a_stop_string_acts_before_a_call_and_never_inside_one(pair, calling):
    for choice in ({}, {"tool_choice": "required"}, {"max_tool_calls": 2}):
        wanted = pair.client.generate(CHAT, **calling | choice)
        inside = {"stop": ['"city"', '"}', "</tool_call>"], "stop_token_ids": pair.client.tokenize("name")}
        got = pair.client.generate(CHAT, **calling | choice | inside)
        assert comparable(got.completions[0]) == comparable(wanted.completions[0])
    before = pair.client.generate(CHAT, stop=["<tool_call>"], **calling)
    assert (before.finish_reason, before.tool_calls) == ("stop", ())
