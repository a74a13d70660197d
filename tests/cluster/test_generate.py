"""InferenceService through all three services, on a tiny model."""

import json
import math
import random

import grpc
import pytest

from shoal.client import InvalidRequest
from shoal.tokenizer.requests import validation
from shoal.v1 import inference_pb2 as pb

NAN = float("nan")
CHAT = [{"role": "user", "content": "Hello there"}]
LONG = list(range(100, 400))


def test_a_stream_is_start_data_end_without_gaps_and_joins_to_the_unary_answer(cluster):
    request = pb.GenerateRequest(
        text="Once upon", max_tokens=12, n=3, sampling={"seed": 5}, logprobs={"top": 2}, prompt_logprobs={}
    )
    whole, chunks = cluster.stub.Generate(request), list(cluster.stub.StreamGenerate(request))
    statuses = [pb.STREAM_STATUS_START, *[pb.STREAM_STATUS_DATA] * (len(chunks) - 2), pb.STREAM_STATUS_END]
    assert [(each.sequence_number, each.status) for each in chunks] == list(enumerate(statuses))
    assert len({each.request_id for each in chunks} - {""}) == 1
    joined, texts = [pb.Completion(index=index) for index in range(3)], [""] * 3
    for delta in (each.delta for each in chunks[1:-1]):
        assert not joined[delta.index].finish_reason
        joined[delta.index].MergeFrom(delta)
        joined[delta.index].text = texts[delta.index] = texts[delta.index] + delta.text
    assert joined == list(whole.completions)
    assert (chunks[-1].usage, chunks[-1].prompt) == (whole.usage, whole.prompt)
    assert whole.usage == pb.Usage(prompt_tokens=2, completion_tokens=36, decode_passes=36)


def test_text_chat_and_token_input_agree_with_tokenize(cluster):
    client = cluster.client
    for prompt in ("a<|im_end|>b", CHAT):
        answer = client.generate(prompt, max_tokens=5, return_prompt_token_ids=True)
        assert list(answer.prompt.token_ids) == client.tokenize(prompt)
        assert client.generate(client.tokenize(prompt), max_tokens=5).completions == answer.completions
    assert client.tokenize("a<|im_end|>b")[1] == 2
    assert client.detokenize(client.tokenize(CHAT)).endswith("Hello there<|im_end|>\n<|im_start|>assistant\n")
    assert client.tokenize([{"role": "user", "content": "a<|im_end|>b"}]).count(2) == client.tokenize(
        CHAT
    ).count(2)


def test_the_model_is_described(cluster):
    model = cluster.client.get_model()
    assert (model.name, model.context_length, model.vocab_size) == (str(cluster.model), 32768, 49152)
    assert (model.block_size, model.bos_token_id, model.eos_token_ids) == (1, 1, (2,))
    assert cluster.client.generate("a", max_tokens=1, model=model.name).token_ids
    with pytest.raises(InvalidRequest, match="'other' is not served") as refusal:
        cluster.client.generate("a", model="other")
    assert refusal.value.code == grpc.StatusCode.NOT_FOUND


def test_a_seed_gives_four_different_answers_and_the_same_four_again(cluster):
    def answers(**fields):
        generation = cluster.client.generate("a", n=4, max_tokens=8, temperature=1, **fields)
        return [each.token_ids for each in generation.completions]

    assert len(set(answers(seed=-7))) == 4
    assert answers(seed=-7) == answers(seed=-7) != answers(seed=8)
    assert answers() != answers()


@pytest.mark.parametrize("field", [{"temperature": 1e-4}, {"top_p": 1e-4}, {"top_k": 1}, {"min_p": 1.0}])
def test_an_extreme_setting_is_nearly_greedy(cluster, field):
    greedy = cluster.client.generate("The fish", max_tokens=8, temperature=0)
    assert (
        cluster.client.generate("The fish", max_tokens=8, **{"temperature": 1, **field}).text == greedy.text
    )


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 100}, {"frequency_penalty": 100}, {"presence_penalty": 100}]
)
def test_bias_forces_a_token_and_a_penalty_stops_it_repeating(cluster, penalty):
    fields = {"max_tokens": 4, "temperature": 0, "logit_bias": {500: 50}}
    assert cluster.client.generate("a", **fields).token_ids == (500,) * 4
    assert cluster.client.generate("a", **fields, **penalty).token_ids.count(500) == 1


def test_each_way_of_stopping(cluster):
    def run(**fields):
        done = cluster.client.generate("a", **{"max_tokens": 6, "seed": 1, **fields})
        assert done.usage.completion_tokens == len(done.token_ids)
        return done.token_ids, done.finish_reason

    free = run()[0]
    assert run(stop_token_ids=[free[2]]) == (free[:3], "stop")
    assert run(logit_bias={2: 100}) == ((2,), "stop")
    assert run(logit_bias={2: 100}, min_tokens=3) == ((*free[:3], 2), "stop")
    assert run(logit_bias={2: 100}, ignore_eos=True) == ((2,) * 6, "length")
    assert run(max_tokens=0) == ((), "length")


def test_a_stop_string_ends_its_own_completion_and_cuts_ids_logprobs_and_usage(cluster):
    fields = {"n": 2, "seed": 1, "max_tokens": 40, "logprobs": True}
    first, second = cluster.client.generate("a", **fields).completions
    before, stop = (
        cluster.client.detokenize(first.token_ids[:3]),
        cluster.client.detokenize(first.token_ids[3:5]),
    )
    answer = cluster.client.generate("a", stop=stop, **fields)
    cut = answer.completions[0]
    assert (cut.text, cut.finish_reason, cut.matched_stop) == (before, "stop", stop)
    assert (cut.token_ids, cut.logprobs) == (first.token_ids[:5], first.logprobs[:5])
    assert (answer.completions[1], answer.usage.completion_tokens) == (second, 45)
    cluster.wait_idle()


@pytest.mark.slow
def test_a_lone_continuation_byte_streams_500_times(cluster):
    byte = cluster.client.tokenize("\x80")[-1]
    pieces = list(cluster.client.stream("a", max_tokens=500, logit_bias={byte: 100}))
    assert "".join(each.text for each in pieces) == "\ufffd" * 500
    assert all(len(each.text) == len(each.token_ids) for each in pieces)


def test_prompt_logprobs_equal_those_of_generating_the_same_tokens(cluster):
    made = cluster.client.generate(LONG, max_tokens=20, seed=3, top_logprobs=3).completions[0]
    text = [*LONG, *made.token_ids]
    scored = cluster.client.generate(text, max_tokens=0, top_prompt_logprobs=3)
    assert (len(scored.prompt.logprobs), scored.token_ids) == (len(text) - 1, ())
    assert scored.prompt.token_details[-20:] == made.token_details
    assert scored.prompt.weights_version == made.weights[0].version

    tail = cluster.client.generate(text, max_tokens=1, n=2, prompt_logprobs_start=len(LONG))
    assert (tail.prompt.logprobs, tail.usage.cached_tokens) == (made.logprobs, 288)
    assert made.token_details[0].piece == cluster.client.detokenize(made.token_ids[:1]).encode()


def test_logprobs_as_sampled_come_after_the_filters(cluster):
    answer = cluster.client.generate("a", max_tokens=1, top_k=2, top_logprobs=5, logprobs_as_sampled=True)
    alternatives = answer.completions[0].token_details[0].alternatives
    assert len(alternatives) == 2
    assert sum(math.exp(each.logprob) for each in alternatives) == pytest.approx(1, abs=1e-5)


def test_an_output_prefix_goes_on_as_if_nothing_had_happened(cluster):
    fields = {"max_tokens": 20, "seed": 4, "frequency_penalty": 0.5, "logprobs": True}
    whole = cluster.client.generate(CHAT, **fields).completions[0]
    for cut in (7, 20):
        answer = cluster.client.generate(CHAT, output_prefix=whole.token_ids[:cut], **fields)
        rest = answer.completions[0]
        assert (rest.token_ids, rest.logprobs) == (whole.token_ids[cut:], whole.logprobs[cut:])
        assert (rest.finish_reason, answer.usage.completion_tokens) == ("length", 20 - cut)


def test_the_prefix_cache_is_kept_apart_by_salt_and_emptied_by_a_flush(cluster):
    def cached(salt):
        return cluster.client.generate(LONG, max_tokens=1, cache_salt=salt).usage.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 288, 0]
    assert cluster.admin.flush_cache().success
    assert (cluster.status().workers[0].kv_cached_tokens, cached("a")) == (0, 0)


@pytest.mark.slow
def test_a_request_gives_the_same_bits_alone_and_in_a_crowd(cluster):
    chance = random.Random(0)
    requests = [
        {
            "prompt": LONG[: chance.randint(1, 300)],
            "max_tokens": chance.randint(1, 30),
            "top_logprobs": 2,
            **chance.choice([{"temperature": 0}, {"seed": number, "top_p": 0.9, "repetition_penalty": 1.2}]),
        }
        for number in range(100)
    ]
    alone = [cluster.client.generate(**each, cache_salt=str(id(each))).completions for each in requests]
    assert [
        each.result().completions for each in [cluster.client.submit(**each) for each in requests]
    ] == alone
    cluster.wait_idle()


def test_diagnostics_say_where_the_time_went(cluster):
    times = cluster.client.generate(LONG, max_tokens=5).diagnostics
    assert (times.worker_ids, times.moves, times.preemptions, len(times.trace_id)) == (("w1",), 0, 0, 32)
    assert min(times.queue_seconds, times.prefill_seconds, times.decode_seconds) > 0


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"text": None}, "input"),
        ({"text": ""}, "text is empty"),
        ({"text": None, "tokens": {}}, "tokens is empty"),
        ({"text": None, "chat": {}}, "messages"),
        ({"text": None, "tokens": {"ids": [1, 49152]}}, "tokens has the token id 49152"),
        ({"text": None, "tokens": {"ids": [-1]}}, "tokens has the token id -1"),
        ({"text": None, "tokens": {"ids": [1]}, "add_special_tokens": True}, "add_special_tokens"),
        ({"output_prefix": [49152]}, "output_prefix"),
        ({"output_prefix": [5, 2]}, "output_prefix holds a stop token"),
        ({"output_prefix": [5], "n": 2}, "output_prefix needs n of 1"),
        ({"output_prefix": [5, 5], "max_tokens": 1}, "output_prefix"),
        ({"max_tokens": -1}, "max_tokens"),
        (
            {"max_tokens": 32768},
            r"prompt \(1 tokens\) and max_tokens \(32,768\) exceed the context of 32,768",
        ),
        ({"text": " a" * 32768}, r"prompt \(32,768 tokens\)"),
        ({"text": " a" * 100_000}, "text .* more tokens than the context of 32,768"),
        ({"text": "a" * 5 * 2**20}, "text .* beyond the context"),
        ({"text": "a" * 9 * 2**20}, "text .* over the limit"),
        ({"n": 0}, r"n \(0\)"),
        ({"n": validation.MAX_COMPLETIONS + 1}, r"n \(257\)"),
        ({"request_id": "r" * 2000}, "request_id"),
        ({"cache_salt": "r" * 2000}, "cache_salt"),
        ({"logprobs": {"top": 21}}, "logprobs.top"),
        ({"prompt_logprobs": {"top": -1}}, "prompt_logprobs.top"),
        ({"prompt_logprobs": {"start": 2}}, "prompt_logprobs.start"),
        ({"diffusion": {}}, "diffusion"),
        ({"constraint": {}}, "constraint"),
        *(
            ({"sampling": {name: bad}}, name)
            for name in ("temperature", "top_p", "min_p")
            for bad in (NAN, -1)
        ),
        ({"sampling": {"temperature": math.inf}}, "temperature"),
        ({"sampling": {"top_k": -1}}, "top_k"),
        ({"sampling": {"repetition_penalty": 0}}, "repetition_penalty"),
        ({"sampling": {"frequency_penalty": NAN}}, "frequency_penalty"),
        ({"sampling": {"presence_penalty": 1e9}}, "presence_penalty"),
        ({"sampling": {"logit_bias": {49152: 1}}}, "logit_bias has the token id"),
        ({"sampling": {"logit_bias": {5: NAN}}}, r"logit_bias\[5\]"),
        ({"sampling": {"logit_bias": dict.fromkeys(range(40_000), 1)}}, "logit_bias has 40,000"),
        ({"stopping": {"strings": ["a"] * 257}}, "strings has 257"),
        ({"stopping": {"strings": ["a" * 1025]}}, r"strings\[0\]"),
        ({"stopping": {"token_ids": [49152]}}, "stopping.token_ids"),
        ({"stopping": {"min_tokens": 3}, "max_tokens": 2}, "min_tokens"),
        ({"stopping": {"min_tokens": 40_000}}, "min_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_by_name_before_a_stream_starts(cluster, fields, named):
    request = pb.GenerateRequest(**{"text": "a", **fields})
    for call in (cluster.stub.Generate, lambda request: next(cluster.stub.StreamGenerate(request))):
        with pytest.raises(grpc.RpcError, match=named) as refusal:
            call(request)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_refusals_leave_another_stream_as_it_would_have_been(cluster):
    fields = {"max_tokens": 300, "seed": 1, "ignore_eos": True}
    stream = cluster.client.stream("a", **fields)
    next(stream)
    for refused in (lambda: cluster.client.generate([10**6]), lambda: cluster.client.detokenize([10**6])):
        with pytest.raises(InvalidRequest, match="outside the vocabulary"):
            refused()
    assert stream.result().completions == cluster.client.generate("a", **fields).completions


@pytest.mark.slow
def test_a_request_at_every_limit_is_served(cluster):
    answer = cluster.client.generate(
        "a",
        n=validation.MAX_COMPLETIONS,
        max_tokens=2,
        stop=[f"{number:a>{validation.MAX_STOP_LENGTH}}" for number in range(validation.MAX_STOP_STRINGS)],
        logit_bias=dict.fromkeys(range(validation.MAX_BIASES), -validation.MAX_BIAS),
    )
    assert len(answer.completions) == validation.MAX_COMPLETIONS
    assert min(token for each in answer.completions for token in each.token_ids) >= validation.MAX_BIASES


def test_a_chat_stops_at_the_end_of_its_turn_even_if_that_is_no_eos_token(
    start_cluster, make_tiny_model, tmp_path
):
    config = make_tiny_model(tmp_path, eos_token_id=0) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|endoftext|>"}))
    client, turn_end = start_cluster(model=tmp_path).client, 2
    assert client.get_model().eos_token_ids == (0,)
    chat, eager = [{"role": "user", "content": "Hi"}], {"logit_bias": {turn_end: 100}, "max_tokens": 8}
    answer = client.generate(chat, **eager)
    assert (answer.token_ids, answer.finish_reason) == ((turn_end,), "stop")
    answer = client.generate(chat, regex="(fish)+", **eager)
    assert (answer.text, answer.token_ids[-1], answer.finish_reason) == ("fish", turn_end, "stop")
    assert client.generate(chat, ignore_eos=True, **eager).finish_reason == "length"
    assert client.generate("Hi", **eager).finish_reason == "length"
