import asyncio
import json
import os
import shutil
import signal
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from grpc import StatusCode

from shoal.cli.commands.batch.concurrency import AdaptiveSemaphore
from shoal.cli.commands.batch.digests import digests_of
from shoal.cli.commands.batch.runner import LOOKAHEAD
from shoal.cli.input.records import JsonRecord
from shoal.v1 import inference_pb2 as pb
from tests.cli.processes import SHOAL
from tests.client.stand_in import HANG, Failure
from tests.harness import wait_until

CHAT = [{"role": "user", "content": "Hello"}]
# Inputs, and the outputs that the first release wrote for them, by the flags that it was given.
RELEASED = Path(__file__).parent / "released_batches"
RELEASED_FLAGS = {
    "mixed": [],
    "flags": ["--chat", "--max-tokens", 4, "--temperature", 0.5, "--json-schema", '{"type": "string"}'],
}
FULL = Failure(StatusCode.RESOURCE_EXHAUSTED, "full", (RetryInfo(retry_delay=timedelta(milliseconds=1)),))


def named(fingerprint):
    """Weights under a label that is used again and again."""
    return {"version": "latest", "fingerprint": fingerprint}


class Job:
    """A server that answers each prompt with itself, after playing whatever `mishaps` holds for it.

    `meanwhile` holds what to do while a prompt is being answered.
    """

    def __init__(self, folder, server):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.command = ["batch", self.source, "-o", self.output, "--address", server.address]
        self.asked, self.mishaps = [], {}
        self.weights, self.meanwhile = ["v1"], {}
        server.script = self._script

    def _script(self, request):
        if not isinstance(request, pb.GenerateRequest):
            return []
        self.asked.append(request.text)
        if mishaps := self.mishaps.get(request.text):
            return [mishaps.pop(0)]
        self.meanwhile.pop(request.text, lambda: None)()
        spans = [named(each) for each in self.weights]
        completion = {"text": request.text, "finish_reason": 1, "weights": spans}
        return [pb.GenerateResponse(completions=[completion])]

    def write(self, lines):
        self.source.write_text("".join(json.dumps(each) + "\n" for each in lines))

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def texts(self):
        return [each.get("text") for each in self.results()]


@pytest.fixture
def job(tmp_path, server):
    job = Job(tmp_path, server)
    job.write("abc")
    return job


def test_every_kind_of_line_gets_what_the_client_gets(shoal, cluster, job):
    options = {"max_tokens": 6, "temperature": 0}
    body = {"model": "theirs", "messages": CHAT, **options}
    job.write(
        [
            {"id": 7, "prompt": "Hello", "metadata": {"mine": 1}, "logit_bias": {"99": 100}, **options},
            {"messages": CHAT, **options},
            {"prompt": [5, 6], "json_schema": {"const": 12}, "temperature": 0},
            {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": body},
        ]
    )
    result = shoal(*job.command, "--address", cluster.address, "--any-model")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    prompt, chat, constrained, theirs = job.results()
    assert (prompt["id"], prompt["metadata"], prompt["token_ids"]) == (7, {"mine": 1}, [99] * 6)
    assert json.loads(constrained["text"]) == 12
    assert (theirs["custom_id"], theirs["error"], theirs["response"]["status_code"]) == ("c", None, 200)
    message = theirs["response"]["body"]["choices"][0]["message"]
    assert chat["text"] == message["content"] == cluster.client.generate(CHAT, **options).text
    status = cluster.status()
    weights = {"version": status.weights_version, "fingerprint": status.weights_fingerprint}
    assert [each["weights"] for each in job.results()] == [[weights]] * 4
    assert "weights" not in result.stderr


def test_flags_are_defaults_that_a_line_overrules(shoal, job, server):
    job.write(["a", {"prompt": "b", "max_tokens": 1.0, "choices": ["x"]}])
    shoal(*job.command, "--max-tokens", 9, "--regex", "y", "--chat", "--concurrency", 1)
    _, one, two = (server.received().request for _ in range(3))
    assert (one.chat.messages[0].content, one.max_tokens, one.constraint.regex) == ("a", 9, "y")
    assert (two.max_tokens, two.constraint.WhichOneof("kind")) == (1, "choices")


def test_a_bad_line_gets_its_number_and_the_rest_run(shoal, job):
    job.mishaps["no"] = [Failure(StatusCode.INVALID_ARGUMENT, "too long")]
    lines = ['"a"', "", "{oops", '{"promt": "x"}', '"no"', '{"custom_id": "c", "url": "/v1/x"}', "7", '"b"']
    job.source.write_text("\n".join(lines))
    for _ in range(2):  # The second run has nothing to do, and must give the same verdict.
        result = shoal(*job.command)
        assert result.returncode == 1
        assert "5 of 7 requests failed, first on line 3" in result.stderr
    assert job.texts() == ["a", None, None, None, None, None, "b"]
    errors = {each["error"]["line"]: each["error"]["message"] for each in job.results() if "error" in each}
    expected = {
        3: "not valid JSON",
        4: "did you mean prompt",
        5: "too long",
        6: "url must be",
        7: "an object",
    }
    assert errors.keys() == expected.keys()
    assert all(expected[line] in errors[line] for line in errors)


def test_overload_and_absence_are_retried(shoal, job):
    job.mishaps = {"a": [FULL, FULL], "b": [Failure(StatusCode.UNAVAILABLE, "draining")]}
    assert shoal(*job.command).returncode == 0
    assert (job.texts(), sorted(job.asked)) == (list("abc"), list("aaabbc"))


async def test_a_full_queue_is_kept_full_without_starving_early_lines():
    slots, inside, order, crowds, refusals = AdaptiveSemaphore(50), set(), [], [], []

    async def send(place):
        while True:
            async with slots.take(place):
                if len(inside) < 4:
                    inside.add(place)
                    crowds.append(len(inside))
                    for _ in range(10):
                        await asyncio.sleep(0)
                    inside.remove(place)
                    order.append(place)
                    return slots.answered()
                refusals.append(place)
                slots.refused()

    await asyncio.gather(*map(send, range(200)))
    assert max(abs(place - rank) for rank, place in enumerate(order)) <= 4
    assert (len(refusals) < 110, crowds.count(4) >= 40) == (True, True)


@pytest.mark.parametrize("mishap", [FULL, Failure(StatusCode.UNAUTHENTICATED, "wrong key")])
def test_what_is_no_fault_of_a_lines_stops_the_run_and_is_not_recorded(shoal, job, mishap):
    job.mishaps["b"] = [mishap]
    result = shoal(*job.command, "--retry-for", 0, "--concurrency", 1)
    assert (result.returncode, result.stderr.count("\n"), job.texts()) == (1, 1, ["a"])
    assert mishap.message in result.stderr
    assert (shoal(*job.command).returncode, job.texts()) == (0, list("abc"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_slow_line_bounds_the_run_and_an_interruption_loses_nothing(shoal, job, number):
    prompts = [str(each) for each in range(100)]
    job.write(prompts)
    job.mishaps["20"] = [HANG]
    with subprocess.Popen([*SHOAL, *job.command, "--concurrency", "2"], stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: len(job.asked) >= 20 + 2 * LOOKAHEAD)
            assert "another run is writing" in shoal(*job.command, "--overwrite").stderr
        finally:
            process.send_signal(number)
        said = process.stderr.read()
    if number == signal.SIGINT:
        assert (process.returncode, said.partition(b";")[0]) == (130, b"stopped after 20 of 100 results")
    assert (len(job.asked), job.texts()) == (20 + 2 * LOOKAHEAD, prompts[:20])
    job.asked.clear()
    assert shoal(*job.command).returncode == 0
    assert (job.texts(), sorted(job.asked)) == (prompts, sorted(prompts[20:]))


def test_an_output_that_is_torn_anywhere_is_completed(shoal, job):
    job.write(["é", "你"])
    shoal(*job.command)
    whole = job.output.read_bytes()
    line = whole.index(b"\n")
    for cut in (0, 1, 20, whole.index("é".encode()) + 1, line, line + 1, line + 30, len(whole) - 1):
        job.output.write_bytes(whole[:cut])
        assert (shoal(*job.command).returncode, job.output.read_bytes()) == (0, whole)


def test_an_output_that_an_editor_left_a_blank_line_in_resumes(shoal, job):
    shoal(*job.command)
    job.output.write_bytes(before := job.output.read_bytes() + b"\n")
    job.write("abcd")
    assert (shoal(*job.command).returncode, sorted(job.asked)) == (0, list("abcd"))
    assert json.loads(job.output.read_bytes().removeprefix(before))["index"] == 3


def test_an_input_that_was_saved_again_or_has_grown_resumes(shoal, job):
    shoal(*job.command)
    job.source.write_text(json.dumps(list("abcd"), indent=2), encoding="utf-16")
    assert (shoal(*job.command).returncode, job.texts(), sorted(job.asked)) == (0, list("abcd"), list("abcd"))


@pytest.mark.parametrize(("lines", "flags"), [("axc", []), ("ab", []), ("abc", ["--seed", 1])])
def test_an_output_of_other_requests_is_left_alone(shoal, job, lines, flags):
    shoal(*job.command)
    job.write(lines)
    result = shoal(*job.command, *flags)
    assert (result.returncode, job.texts()) == (1, list("abc"))
    assert "was made from other requests or flags" in result.stderr
    assert (shoal(*job.command, *flags, "--overwrite").returncode, job.texts()) == (0, list(lines))


def test_neither_the_input_nor_a_strangers_file_is_touched(shoal, job):
    job.output.write_text("notes, with no newline")
    assert (shoal(*job.command).returncode, job.output.read_text()) == (1, "notes, with no newline")
    job.output.unlink()
    job.output.hardlink_to(job.source)
    assert "is the input" in shoal(*job.command, "--overwrite").stderr
    assert job.source.read_text() == '"a"\n"b"\n"c"\n'


def test_a_pipe_works_at_both_ends_and_carries_no_control_character(shoal, job):
    text = "\x1b[2J\x9b\u2028é"
    result = shoal("batch", "-", "-o", "-", *job.command[-2:], stdin=json.dumps(text))
    assert result.stdout.removesuffix("\n").isprintable()
    assert json.loads(result.stdout)["text"] == text


LONG_INPUT = [{"prompt": f"{number:03}", "id": "x" * 2_000} for number in range(60)]


@pytest.mark.parametrize(
    ("changed", "results", "cause"),
    [
        (LONG_INPUT[:40], 40, "it ends after 40 requests"),
        ([*LONG_INPUT[:40], "other", *LONG_INPUT[41:]], 40, "line 41 is not what it was"),
        ([LONG_INPUT[1], *LONG_INPUT[1:]], 60, "line 1 is not what it was"),
        ([*LONG_INPUT, "more"], 60, "it has grown, from line 61 on"),
    ],
)
@pytest.mark.slow
def test_an_input_that_changes_during_the_run_is_an_error(shoal, job, changed, results, cause):
    def change():
        with job.source.open("r+") as file:  # Never empty in between, so that the cause is certain.
            file.write("".join(json.dumps(each) + "\n" for each in changed))
            file.truncate()

    job.write(LONG_INPUT)
    job.meanwhile["000"] = change
    result = shoal(*job.command, "--concurrency", 1)
    assert (result.returncode, job.texts()) == (1, [each["prompt"] for each in LONG_INPUT[:results]])
    assert f"changed during the run: {cause} (the output has results for {results} of the 60" in result.stderr
    job.write(LONG_INPUT)
    assert (shoal(*job.command).returncode, len(job.texts()), len(job.asked)) == (0, 60, 60)


def test_an_array_that_is_cut_during_the_run_is_an_error(shoal, job):
    job.source.write_text(json.dumps([each | {"id": "x" * 10_000} for each in LONG_INPUT]))
    job.meanwhile["000"] = lambda: os.truncate(job.source, 405_000)
    result = shoal(*job.command, "--concurrency", 1)
    assert (result.returncode, len(job.texts())) == (1, 40)
    assert "changed during the run" in result.stderr


def lines_with(inner):
    """Each place where an object reaches the grammar or the prompt as text."""
    schema = {"type": "object", "properties": inner}
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": inner}]}
    use = {"type": "tool_use", "id": "1", "name": "f", "input": inner}
    bodies = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
        {"chat_template_kwargs": {"documents": [inner]}},
    ]
    return [
        {"prompt": "a", "json_schema": schema},
        {"prompt": "a", "json_schema": {"properties": {"metadata": schema}}},
        {"messages": CHAT, "tools": [{"name": "f", "parameters": schema}]},
        {"messages": [*CHAT, call]},
        *({"url": "/v1/chat/completions", "body": {"messages": CHAT} | each} for each in bodies),
        {
            "url": "/v1/responses",
            "body": {"input": "a", "text": {"format": {"type": "json_schema", "schema": schema}}},
        },
        {"url": "/v1/messages", "body": {"messages": [{"role": "assistant", "content": [use]}]}},
    ]


IN_ORDER, REORDERED = lines_with({"a": {}, "b": {}}), lines_with({"b": {}, "a": {}})


@pytest.mark.parametrize(
    ("before", "after"),
    [*zip(IN_ORDER, REORDERED, strict=True), *zip(REORDERED, IN_ORDER, strict=True)],
)
def test_a_reordering_that_can_change_the_answer_is_seen(shoal, job, before, after):
    job.write([before])
    assert [shoal(*job.command).returncode for _ in range(2)] == [0, 0]
    job.write([after])
    assert "was made from other requests" in shoal(*job.command).stderr


def test_a_reordering_that_cannot_change_the_answer_resumes(shoal, job):
    body = {"temperature": 0, "messages": CHAT, "logit_bias": {"2": 1, "1": 1}}
    lines = [{"url": "/v1/chat/completions", "body": body, "metadata": {"b": 1, "a": {"d": 1, "c": 1}}}]
    lines.append(
        {"url": "/v1/responses", "body": {"input": CHAT, "reasoning": {"summary": "auto", "effort": "low"}}}
    )
    lines.append(
        {"url": "/v1/messages", "body": {"messages": CHAT, "system": [{"type": "text", "text": "a"}]}}
    )
    job.write(lines)
    shoal(*job.command)
    job.source.write_text(json.dumps(lines, sort_keys=True))
    assert (shoal(*job.command).returncode, len(job.asked)) == (0, 3)


def test_a_bad_line_that_was_mended_does_not_keep_its_error(shoal, job):
    job.source.write_text("hello")
    shoal(*job.command)
    job.write(["hello"])
    assert "was made from other requests" in shoal(*job.command).stderr


@pytest.mark.parametrize(("name", "status"), [("mixed", 1), ("flags", 0)])
def test_an_output_of_the_first_release_resumes_and_none_of_it_is_redone(shoal, job, name, status):
    written = shutil.copyfile(RELEASED / f"{name}.out.jsonl", job.output).read_bytes()
    job.source.write_bytes((RELEASED / f"{name}.in.jsonl").read_bytes() + b'"new"\n')
    for _ in range(2):
        result = shoal(*job.command, *RELEASED_FLAGS[name])
        assert (result.returncode, len(job.asked)) == (status, 1), result.stderr
        assert json.loads(job.output.read_bytes().removeprefix(written))["weights"] == [named("v1")]
        assert "earlier results do not name their weights" in result.stderr
        assert ("1 of them came from an earlier release" in result.stderr) == (name == "mixed")


def test_digests_keep_their_values():
    line = JsonRecord(1, {"prompt": "a", "json_schema": {"type": "object", "properties": {"b": {}, "a": {}}}})
    found = [digests_of(each, b"\0\0").exact for each in (line, JsonRecord(1, "{oops", "not valid JSON"))]
    assert found == ["123b2a6e8b95e481", "be583b15bf5a86fd"]


def test_defaults_for_openai_lines_are_refused_before_anything_runs_with_advice_that_works(shoal, job):
    job.write(["a", {"url": "/v1/completions", "body": {"prompt": "b"}}])
    result = shoal(*job.command, "--max-tokens", 5, "--temperature", 0)
    assert (result.returncode, job.asked, job.output.exists()) == (1, [], False)
    assert "line 2 is an OpenAI request" in result.stderr
    assert "leave out the flags or variables that set max_tokens, temperature, and" in result.stderr
    assert "again" not in result.stderr
    assert shoal(*job.command).returncode == 0


def test_each_result_names_its_weights_and_the_summary_says_when_they_are_mixed(shoal, job):
    job.write(["a", {"url": "/v1/completions", "body": {"prompt": "b"}}, "c"])
    job.meanwhile = {"b": lambda: job.weights.append("v2"), "c": lambda: job.weights.remove("v1")}
    for _ in range(2):  # The second run knows it from the output.
        result = shoal(*job.command, "--concurrency", 1)
        assert result.returncode == 0
        assert "mix 2 versions of the weights: 2 from latest (v1), 2 from latest (v2)" in result.stderr
    first, second = named("v1"), named("v2")
    assert [each["weights"] for each in job.results()] == [[first], [first, second], [second]]


def test_the_files_of_openai_and_azure_run_as_they_are(shoal, cluster, job):
    chat = {"model": "gpt-4o", "messages": CHAT, "max_tokens": 6, "temperature": 0}
    response = {"model": "gpt-4o", "input": "Hello", "max_output_tokens": 6, "temperature": 0}
    bodies = {
        "/v1/chat/completions": chat | {"reasoning_effort": "low", "store": True},
        "/chat/completions": chat | {"stream": False},
        "/openai/deployments/mine/chat/completions?api-version=2025-03-01": chat,
        "/v1/responses": response,
        "/responses": response,
    }
    job.write({"custom_id": url, "method": "POST", "url": url, "body": body} for url, body in bodies.items())
    result = shoal(*job.command, "--address", cluster.address, "--any-model")
    assert result.returncode == 0, result.stderr
    answers = [each["response"]["body"] for each in job.results()]
    texts = [each["choices"][0]["message"]["content"] for each in answers[:3]]
    texts += [each["output"][0]["content"][0]["text"] for each in answers[3:]]
    assert texts == [cluster.client.generate(CHAT, max_tokens=6, temperature=0).text] * 5


def test_an_unknown_field_of_a_body_is_named_or_with_strict_fields_refused(shoal, job):
    job.write([{"url": "/v1/completions", "body": {"prompt": "a", "temprature": 0}}] * 2)
    named = "temprature (did you mean temperature?)"
    result = shoal(*job.command)
    assert (result.returncode, result.stderr.count(named)) == (0, 1)
    assert [each["ignored"] for each in job.results()] == [[named]] * 2
    result = shoal(*job.command, "--strict-fields", "--overwrite")
    assert (result.returncode, "did you mean temperature?" in result.stderr) == (1, True)
    assert [each["response"]["body"]["error"]["param"] for each in job.results()] == ["temprature"] * 2
