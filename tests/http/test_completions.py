"""/v1/completions and /v1/models."""

import json
from functools import partial

import openai
import pytest
from openai.types import Completion

PROMPTS = ["The capital of France is", "東京 🐟 is"]
SAMPLED = {"temperature": 1, "seed": 5, "max_tokens": 5}


@pytest.fixture
def create(api, model):
    return partial(api.completions.create, model=model)


def test_every_form_of_prompt_gets_what_it_gets_over_grpc(create, cluster):
    ids = [cluster.client.tokenize(each) for each in PROMPTS]
    wanted = [
        each.text
        for prompt in PROMPTS
        for each in cluster.client.generate(prompt, n=2, **SAMPLED).completions
    ]
    for prompt, count in ((PROMPTS[0], 1), (ids[0], 1), (PROMPTS, 2), (ids, 2)):
        answer = create(prompt=prompt, n=2, best_of=2, **SAMPLED)
        Completion.model_validate(answer.to_dict(), strict=True)
        assert [(each.index, each.text) for each in answer.choices] == list(enumerate(wanted[: 2 * count]))
        assert answer.usage.prompt_tokens == sum(map(len, ids[:count]))
        assert answer.usage.completion_tokens == 10 * count


@pytest.mark.parametrize("as_ids", [False, True])
def test_an_echo_scores_the_prompt(create, cluster, as_ids):
    text = PROMPTS[1]
    wanted = cluster.client.generate(text, prompt_logprobs=True, logprobs=True, **SAMPLED)
    prompt = cluster.client.tokenize(text) if as_ids else text
    [choice] = create(prompt=prompt, echo=True, logprobs=2, **SAMPLED).choices
    scores = choice.logprobs
    assert choice.text == text + wanted.text
    assert scores.token_logprobs == [None, *wanted.prompt.logprobs, *wanted.completions[0].logprobs]
    assert scores.tokens[0].startswith("bytes:\\xe6")
    for token, score, top, offset in zip(
        scores.tokens[1:],
        scores.token_logprobs[1:],
        scores.top_logprobs[1:],
        scores.text_offset[1:],
        strict=True,
    ):
        assert (top[token], len(top) in (2, 3)) == (score, True)
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)

    [alone] = create(prompt=prompt, echo=True, logprobs=0, max_tokens=0).choices
    assert (alone.text, alone.logprobs.token_logprobs) == (text, [None, *wanted.prompt.logprobs])
    assert create(prompt=prompt, echo=True, **SAMPLED).choices[0].text == choice.text


def test_a_stream_of_several_prompts_joins_to_the_whole_answer(create):
    options = {"prompt": PROMPTS, "n": 2, "echo": True, "logprobs": 1, **SAMPLED}
    whole = create(**options)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = create(stream=True, stream_options=usage, **options)
    for wanted in whole.choices:
        pieces = [each.choices[0] for each in chunks if each.choices[0].index == wanted.index]
        assert "".join(each.text for each in pieces) == wanted.text
        for name, column in wanted.logprobs.to_dict().items():
            assert [value for each in pieces for value in getattr(each.logprobs, name)] == column
    counts = [each.usage.completion_tokens for each in chunks]
    assert 0 < min(counts) <= max(counts) == last.usage.completion_tokens == 20


def test_every_streamed_echo_has_the_prompts_scores_when_nothing_is_generated(create):
    options = {"prompt": PROMPTS[0], "n": 2, "echo": True, "logprobs": 0, "max_tokens": 0}
    streamed = [each.choices[0].logprobs for each in create(stream=True, **options)]
    assert streamed == [each.logprobs for each in create(**options).choices]


def test_the_end_of_sequence_can_be_ignored_or_put_off(create):
    def made(**extras):
        answer = create(prompt="a", logit_bias={"2": 100}, max_tokens=6, extra_body=extras)
        return answer.usage.completion_tokens, answer.choices[0].finish_reason

    assert [made(), made(min_tokens=3), made(ignore_eos=True)] == [(1, "stop"), (4, "stop"), (6, "length")]


def test_a_stream_is_server_sent_events_that_any_line_reader_can_split(api, model):
    options = {"prompt": "a\u2028b\x85\n", "echo": True, "max_tokens": 0, "stream": True}
    with api.completions.with_streaming_response.create(model=model, **options) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        first, *rest = response.text().splitlines()
    assert json.loads(first.removeprefix("data: "))["choices"][0]["text"] == options["prompt"]
    assert rest == ["", "data: [DONE]", ""]


def test_the_model_is_listed(api, cluster, model):
    [listed] = api.models.list()
    assert (listed.id, listed.max_model_len) == (model, cluster.client.get_model().context_length)
    assert api.models.retrieve(model) == listed
    with pytest.raises(openai.NotFoundError, match="'org/other' is not served"):
        api.models.retrieve("org/other")
