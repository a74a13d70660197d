"""Constraints through all three services. The tiny model is random, so all form comes from the grammar."""

import json
import re
from contextlib import suppress
from functools import partial

import jsonschema
import psutil
import pydantic
import pytest

from shoal.client import InvalidRequest, ShoalError, Timeout
from tests.harness import wait_until

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Describe a city, as JSON."}]
SAMPLED = {"temperature": 1, "seed": 3}
# It takes seconds to show that no two of these overlap.
SLOW = json.dumps({"oneOf": [{"const": str(number)} for number in range(22_000)]}, separators=",:")


class City(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=12)
    people: int = pydantic.Field(ge=0, le=99_999)
    coastal: bool


def digits(count):
    return {"type": "array", "items": {"enum": list(range(10))}, "minItems": count, "maxItems": count}


def compiling(cluster):
    """The grammars' processes that have a thread for a compile. They are the fork server's children."""
    servers, found = psutil.Process(cluster.workers["w1"].process.pid).children(), []
    for fork in (each for server in servers for each in server.children()):
        with suppress(psutil.NoSuchProcess):
            found += [fork] if fork.num_threads() > 1 else []
    return found


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[魚🐟]{2}<\|im_end\|>"}, r"[0-9]{3}-[魚🐟]{2}<\|im_end\|>"),
        ({"choices": ["yes", "no way"]}, "yes|no way"),
        ({"ebnf": 'root ::= "(" digit{2} ")"\r\ndigit ::= [0-9]'}, r"\([0-9]{2}\)"),
        ({"ebnf": 'start: <file_sep> %json {"type": "boolean"}'}, "<file_sep>(true|false)"),
        ({"json_schema": '\ufeff{\r\n"enum": ["a", null]\r\n}'}, '"a"|null'),
    ],
)
def test_every_kind_holds_for_each_completion(cluster, constraint, pattern):
    for completion in cluster.client.generate(CHAT, n=4, max_tokens=60, **SAMPLED, **constraint).completions:
        assert completion.finish_reason == "stop"
        assert re.fullmatch(pattern, completion.text)


def test_a_structural_tag_holds_once_it_is_triggered(cluster):
    tag = {"structures": [{"begin": "@f=", "schema": {"type": "boolean"}, "end": ";"}], "triggers": ["@"]}
    bias = {cluster.client.tokenize("@")[0]: 100}
    result = cluster.client.generate("So", structural_tag=tag, logit_bias=bias, max_tokens=20, **SAMPLED)
    *complete, _ = result.text.split("@")[1:]
    assert len(complete) >= 2
    assert all(re.match("f=(true|false);", structure) for structure in complete)


def test_sampled_documents_differ_and_stream_as_they_are_returned(cluster):
    options = {"json_schema": City, "n": 4, "max_tokens": 200, **SAMPLED}
    whole = cluster.client.generate(CHAT, **options).completions
    assert len({City.model_validate_json(each.text).name for each in whole}) == 4
    assert cluster.client.stream(CHAT, **options).result().completions == whole


def test_a_bias_cannot_make_whitespace_endless_or_stop_early(cluster):
    (newline,), (space,) = cluster.client.tokenize("\n"), cluster.client.tokenize(" ")
    bias = {newline: 100, space: 50, cluster.client.get_model().eos_token_ids[0]: 100}
    result = cluster.client.generate(CHAT, json_schema=digits(3), logit_bias=bias, max_tokens=300, **SAMPLED)
    assert result.finish_reason == "stop"
    assert len(json.loads(result.text)) == 3
    assert "\n" in result.text
    assert "\n\n" not in result.text


def test_a_cut_document_is_never_called_finished_and_can_be_continued(cluster):
    options = {"json_schema": digits(5), **SAMPLED}
    whole = cluster.client.generate(CHAT, **options)
    for length in (1, 6, len(whole.token_ids) - 1):
        cut = cluster.client.generate(CHAT, max_tokens=length, **options)
        rest = cluster.client.generate(CHAT, output_prefix=cut.token_ids, **options)
        assert (cut.finish_reason, rest.finish_reason) == ("length", "stop")
        assert cut.text + rest.text == whole.text
    with pytest.raises(InvalidRequest, match="output_prefix breaks the constraint"):
        cluster.client.generate(CHAT, output_prefix=whole.token_ids[1:2] * 40, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"$ref": "other.json"}}, "ref leads outside"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a+", "min_tokens": 3}, "stopping.min_tokens"),
        ({"regex": "a+", "ignore_eos": True}, "stopping.ignore_eos"),
        ({"regex": "a+", "after_reasoning": True}, "after_reasoning"),
    ],
)
def test_what_cannot_hold_is_refused_before_the_stream_starts(cluster, options, message):
    with pytest.raises(InvalidRequest, match=message):
        next(iter(cluster.client.stream(CHAT, max_tokens=5, **options)))
    cluster.wait_idle()


def test_a_document_that_breaks_a_checked_keyword_is_an_error_at_its_end_however_it_is_made(cluster):
    unique, repeats = digits(4) | {"uniqueItems": True}, []
    for seed in range(8):
        generate = partial(cluster.client.generate, CHAT, temperature=1, seed=seed)
        unchecked = generate(json_schema=digits(4))  # Its masks are the same.
        repeats.append(len(set(json.loads(unchecked.text))) < 4)
        if not repeats[-1]:
            assert generate(json_schema=unique).completions == unchecked.completions
            continue
        document = unchecked.token_ids[:-1]
        # It fails once its text is settled, which is before its bracket if nothing else may come there.
        assert generate(json_schema=unique, max_tokens=len(document) - 1).finish_reason == "length"
        for prefix in ([], document[:3], document):
            with pytest.raises(ShoalError, match="uniqueItems at #") as failure:
                generate(json_schema=unique, output_prefix=prefix)
            assert (failure.value.code.name, failure.value.reason) == (
                "FAILED_PRECONDITION",
                "SCHEMA_MISMATCH",
            )
    assert set(repeats) == {True, False}
    cluster.wait_idle()


def test_every_reply_says_what_a_tool_that_is_not_strict_was_not_held_to(cluster):
    parameters = {"type": "object", "properties": {"q": {"type": "string", "pattern": "a(?=b)"}}}
    tools = [{"type": "function", "function": {"name": "search", "parameters": parameters}}]
    for _ in ("compiled", "cached"):
        result = cluster.client.generate(CHAT, tools=tools, tool_choice="required", max_tokens=3)
        assert result.diagnostics.unenforced == ('tool "search": pattern at #/properties/q',)


def test_a_constrained_request_shares_a_batch_with_free_and_failing_ones(cluster):
    requests = [
        {"json_schema": digits(40), "temperature": 0},
        {"ignore_eos": True, "max_tokens": 99, **SAMPLED},
    ]
    alone = [cluster.client.generate(CHAT, **options).token_ids for options in requests]
    futures = [cluster.client.submit(CHAT, **options) for options in requests]
    with pytest.raises(ShoalError, match="the grammar failed midway") as failure:
        cluster.client.generate(CHAT, ebnf='start: /[ab]{9}/ <|im_end|> "c"')
    assert failure.value.code.name == "INTERNAL"
    assert [future.result().token_ids for future in futures] == alone


def test_a_slow_grammar_holds_up_nobody_and_can_be_aborted(cluster):
    slow = cluster.client.submit(CHAT, json_schema=SLOW, request_id="slow")
    wait_until(lambda: compiling(cluster), "the compile to start")
    assert cluster.status().workers[0].kv_used_tokens == 0
    assert len(cluster.client.generate(CHAT, max_tokens=30, ignore_eos=True).token_ids) == 30
    assert cluster.client.generate(CHAT, choices=["new beside the slow one"]).finish_reason == "stop"

    assert cluster.client.abort("slow")
    assert (slow.result().finish_reason, slow.result().token_ids) == ("aborted", ())
    wait_until(lambda: not compiling(cluster), "the compile to end")
    cluster.wait_idle()


def test_flush_cache_forgets_a_prepared_grammar(cluster):
    def forgotten():
        return int(re.search(r"(\d+) grammar", cluster.admin.flush_cache().results[0].message)[1])

    forgotten()
    assert cluster.admin.prepare_grammar(json_schema=City).success
    cluster.client.generate(CHAT, json_schema=City, max_tokens=1)
    assert [forgotten(), forgotten()] == [1, 0]


@pytest.fixture(scope="module")
def small(start_module_cluster):
    return start_module_cluster(worker={"kv_cache_tokens": 1024, "grammar_timeout": 1})


class TestAClusterOfItsOwn:
    """In this order: each test leaves the workers that the next needs."""

    def test_documents_survive_preemption(self, small):
        options = {"regex": "[0-9]{200}", "n": 8, **SAMPLED}
        crowded = small.client.generate(CHAT, **options)
        assert crowded.diagnostics.preemptions > 0
        assert all(re.fullmatch("[0-9]{200}", each.text) for each in crowded.completions)

    def test_a_compile_has_a_deadline(self, small):
        with pytest.raises(Timeout, match="took more than 1 s to compile"):
            small.client.generate(CHAT, json_schema=SLOW)
        small.wait_idle()

    def test_one_valid_document_though_the_worker_dies(self, small):
        small.add_worker()
        long = digits(450) | {"x-guidance": {"whitespace_flexible": False}}
        prepared = small.wait_ready().admin.prepare_grammar(json_schema=long)
        assert [each.success for each in prepared.results] == [True, True]

        stream = small.client.stream(CHAT, json_schema=long, **SAMPLED)
        received = 0
        while received < 10:
            received += len(next(stream).token_ids)
        small.workers[small.busy_worker()].kill()
        result = stream.result()
        assert (result.finish_reason, result.diagnostics.moves) == ("stop", 1)
        jsonschema.validate(json.loads(result.text), long)

    def test_a_worker_without_grammars_refuses_and_says_why(self, small):
        others = list(small.workers.values())
        small.add_worker(grammar_backend="none")
        small.wait_ready()
        prepared = small.admin.prepare_grammar(regex="a")
        assert not prepared.success
        assert sorted(each.success for each in prepared.results) == [False, True]

        for worker in others:
            worker.kill()
        small.wait_ready()
        with pytest.raises(InvalidRequest, match="--grammar-backend none"):
            small.client.generate(CHAT, regex="a")
        assert small.client.generate(CHAT, max_tokens=2, ignore_eos=True).finish_reason == "length"


def test_the_real_model_fills_in_a_schema(real_cluster):
    chat = [{"role": "user", "content": "Describe the capital of France as JSON: name, people, coastal."}]
    result = real_cluster.client.generate(chat, json_schema=City, temperature=0, max_tokens=100)
    assert City.model_validate_json(result.text).name in ("Paris", "France")
