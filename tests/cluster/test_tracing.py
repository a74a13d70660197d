"""Traces, as an OTLP collector receives them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
import openai
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from shoal.client import Client, InvalidRequest
from shoal.v1 import admin_pb2
from shoal.v1 import inference_pb2 as pb
from tests.adapters import make_adapter
from tests.embedders import make_embedder
from tests.harness import ENDLESS, free_address, is_serving, wait_until

pytestmark = pytest.mark.slow

CALL = "shoal.v1.InferenceService/Generate"
TREE = {
    (CALL, "shoal-tokenizer", None),
    ("encode", "shoal-tokenizer", CALL),
    ("schedule", "shoal-scheduler", CALL),
    ("queue", "shoal-scheduler", "schedule"),
    ("dispatch", "shoal-scheduler", "schedule"),
    ("generate", "shoal-worker", "schedule"),
    ("prefill", "shoal-worker", "generate"),
    ("decode", "shoal-worker", "generate"),
}


@dataclass
class Seen:
    service: str
    span: object

    @property
    def attributes(self):
        return {
            each.key: getattr(each.value, each.value.WhichOneof("value")) for each in self.span.attributes
        }


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for group in request.resource_spans:
            service = next(
                each.value.string_value for each in group.resource.attributes if each.key == "service.name"
            )
            self.spans += [Seen(service, span) for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id, count):
        def spans():
            return [each for each in self.spans if each.span.trace_id.hex() == trace_id]

        wait_until(lambda: len(spans()) >= count, f"{count} spans")
        return spans()


def tree(spans):
    names = {each.span.span_id: each.span.name for each in spans}
    return {(each.span.name, each.service, names.get(each.span.parent_span_id)) for each in spans}


def named(spans, name):
    return next(each for each in spans if each.span.name == name)


def outcome(seen, status_attribute):
    return seen.span.status.code, seen.attributes.get("error.type"), seen.attributes[status_attribute]


def continuing(digit, sampled="01"):
    return [("traceparent", f"00-{digit * 32}-{'f' * 16}-{sampled}")]


@pytest.fixture(scope="module")
def traced(start_module_cluster):
    collector, server, address = Collector(), grpc.server(ThreadPoolExecutor(2)), free_address()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    server.add_insecure_port(address)
    server.start()
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    cluster = start_module_cluster(workers=2, env=env)
    cluster.collector, cluster.collector_server = collector, server
    yield cluster
    server.stop(0)


def test_one_request_is_one_trace_that_continues_the_callers_and_holds_no_text(traced):
    request = pb.GenerateRequest(text="my secret", max_tokens=5, sampling={"seed": 3}, request_id="traced")
    answer, call = traced.stub.Generate.with_call(request, metadata=continuing("1"))
    assert answer.diagnostics.trace_id == dict(call.trailing_metadata())["shoal-trace-id"] == "1" * 32
    spans = traced.collector.trace("1" * 32, len(TREE))
    assert (tree(spans), len(spans)) == (TREE, len(TREE))
    assert {each.span.status.code for each in spans} == {Status.STATUS_CODE_UNSET}
    assert all(each.span.start_time_unix_nano <= each.span.end_time_unix_nano for each in spans)
    root = named(spans, CALL)
    assert root.span.parent_span_id.hex() == "f" * 16
    wanted = {
        "rpc.system.name": "grpc",
        "rpc.response.status_code": "OK",
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.seed": 3,
        "gen_ai.request.max_tokens": 5,
        "gen_ai.response.id": "traced",
        "gen_ai.usage.input_tokens": 2,
        "gen_ai.usage.output_tokens": 5,
    }
    assert wanted.items() <= root.attributes.items()
    said = "".join(str(each.span) for each in spans) + "".join(each.log for each in traced.services)
    assert ("secret" in said, answer.completions[0].text in said) == (False, False)

    decode = named(spans, "decode").attributes
    assert decode["shoal.guesses"] >= decode["shoal.accepted_guesses"] == 5 - answer.usage.decode_passes

    request_span = named(spans, "schedule").span.span_id
    batches = wait_until(lambda: [each for each in traced.collector.spans if each.span.name == "batch"])
    assert [link.span_id for each in batches for link in each.span.links] == [request_span]
    assert not any("Health" in each.span.name for each in traced.collector.spans)


def test_an_http_request_is_the_same_trace_with_a_span_for_each_of_several_prompts(traced):
    url = f"http://{traced.tokenizer.settings['http_listen']}/v1"
    with openai.OpenAI(base_url=url, api_key="none") as client:
        for digit, prompt in (("a", "one"), ("b", ["one", "two"])):
            headers = dict(continuing(digit))
            client.completions.create(model="", prompt=prompt, max_tokens=2, extra_headers=headers)
    call, spans = "POST /v1/completions", traced.collector.trace("a" * 32, len(TREE))
    assert tree(spans) == {tuple(call if part == CALL else part for part in each) for each in TREE}
    wanted = {
        "http.response.status_code": 200,
        "http.route": "/v1/completions",
        "gen_ai.usage.input_tokens": 1,
    }
    assert wanted.items() <= named(spans, call).attributes.items()
    spans = traced.collector.trace("b" * 32, 2 * len(TREE) + 1)
    assert len({each.attributes["gen_ai.response.id"] for each in spans if each.span.name == "prompt"}) == 2


def test_a_cancelled_request_and_a_refused_one_leave_closed_spans_with_a_status(traced):
    request = pb.GenerateRequest(text="a", stopping={"ignore_eos": True})
    call = traced.stub.StreamGenerate(request, metadata=continuing("2"))
    assert [next(call).status for _ in range(2)] == [pb.STREAM_STATUS_START, pb.STREAM_STATUS_DATA]
    call.cancel()
    spans = traced.collector.trace("2" * 32, len(TREE))
    root = named(spans, "shoal.v1.InferenceService/StreamGenerate")
    assert outcome(root, "rpc.response.status_code") == (Status.STATUS_CODE_UNSET, None, "CANCELLED")
    for name in ("schedule", "generate", "decode"):
        seen = named(spans, name)
        assert (seen.span.status.code, seen.attributes["error.type"]) == (
            Status.STATUS_CODE_ERROR,
            "CANCELLED",
        )

    with pytest.raises(InvalidRequest) as refusal:
        traced.client.generate("a", temperature=-1)
    [seen] = traced.collector.trace(refusal.value.trace_id, 1)
    assert outcome(seen, "rpc.response.status_code") == (Status.STATUS_CODE_UNSET, None, "INVALID_ARGUMENT")


def test_a_4xx_reply_is_not_the_servers_error_and_a_5xx_is(traced):
    tokenizer = traced.add_tokenizer(scheduler=free_address(), scheduler_wait=0)
    wait_until(lambda: is_serving(tokenizer.settings["listen"]))
    url = f"http://{tokenizer.settings['http_listen']}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        for digit, model in (("c", "another"), ("d", "")):
            with pytest.raises(openai.APIStatusError):
                client.completions.create(model=model, prompt=[[5]], extra_headers=dict(continuing(digit)))
    [refused], [failed] = (traced.collector.trace(digit * 32, 1) for digit in "cd")
    tokenizer.kill()
    assert outcome(refused, "http.response.status_code") == (Status.STATUS_CODE_UNSET, None, 404)
    assert outcome(failed, "http.response.status_code") == (Status.STATUS_CODE_ERROR, "UNAVAILABLE", 503)
    assert [each.attributes["shoal.error.reason"] for each in (refused, failed)] == [
        "NOT_FOUND",
        "NO_SCHEDULER",
    ]


def test_two_requests_at_once_through_two_tokenizers_have_separate_complete_traces(traced):
    address = traced.add_tokenizer().settings["listen"]
    wait_until(lambda: is_serving(address, "shoal.v1.InferenceService"))
    with Client(address) as other:
        futures = [client.submit("a", max_tokens=50) for client in (traced.client, other)]
        ids = {each.result().diagnostics.trace_id for each in futures}
    assert [tree(traced.collector.trace(each, len(TREE))) for each in ids] == [TREE, TREE]


def test_a_move_is_an_event_and_the_trace_goes_on_at_the_next_worker(traced):
    with traced.client.stream("a", request_id="mover", **ENDLESS) as stream:
        next(stream)
        traced.admin.drain(first := traced.busy_worker())
        wait_until(
            lambda: any(
                each.kv_used_tokens > 64 for each in traced.status().workers if each.worker_id != first
            )
        )
        made = sum(each.generated_tokens for each in traced.status().workers)
        wait_until(lambda: sum(each.generated_tokens for each in traced.status().workers) > made + 50)
        traced.client.abort("mover")
        spans = traced.collector.trace(stream.result().diagnostics.trace_id, 2 * len(TREE) - 2)
    traced.admin.drain(first, undo=True)
    assert {event.name for each in spans for event in each.span.events} == {"recalled", "moved"}
    assert {each.attributes["shoal.worker.id"] for each in spans if each.span.name == "generate"} == {
        "w1",
        "w2",
    }
    assert {each.attributes["shoal.weights.format"] for each in spans if each.span.name == "generate"} == {
        "BF16"
    }


def test_a_control_call_has_a_child_span_for_each_worker_and_an_unsampled_call_has_none(traced):
    traced.stub.Generate(pb.GenerateRequest(text="a", max_tokens=1), metadata=continuing("4", sampled="00"))
    traced.admin_stub.FlushCache(admin_pb2.FlushCacheRequest(), metadata=continuing("3"))
    spans, call = traced.collector.trace("3" * 32, 5), "shoal.v1.AdminService/FlushCache"
    assert tree(spans) == {
        (call, "shoal-scheduler", None),
        ("control", "shoal-scheduler", call),
        ("shoal.v1.WorkerService/Control", "shoal-worker", "control"),
    }
    assert {each.attributes["shoal.worker.id"] for each in spans if each.span.name == "control"} == {
        "w1",
        "w2",
    }
    assert traced.collector.trace("4" * 32, 0) == []


def test_spans_name_the_pool_and_the_adapter_and_each_job_of_an_embedding_has_its_own(traced, tmp_path):
    pool = str(traced.model)
    assert traced.admin.load_adapter(make_adapter(tmp_path / "adapter", traced.model), "tuned").success
    trace_id = traced.client.generate("a", model="tuned", max_tokens=2).diagnostics.trace_id
    root = wait_until(
        lambda: [each for each in traced.collector.trace(trace_id, 1) if each.span.name == CALL]
    )[0]
    wanted = {"gen_ai.request.model": "tuned", "shoal.adapter.name": "tuned", "shoal.pool": pool}
    assert wanted.items() <= root.attributes.items()

    traced.add_worker(model=make_embedder(tmp_path / "embedder"), pool="embed")
    wait_until(lambda: "embed" in [each.name for each in traced.client.list_models() if each.ready])
    spans = traced.collector.trace(traced.client.embed(["my secret"] * 33).diagnostics.trace_id, 12)
    assert sorted(each.attributes["shoal.inputs"] for each in spans if each.span.name == "pool") == [1, 32]
    wanted = {"gen_ai.operation.name": "embeddings", "shoal.pool": "embed", "shoal.inputs": 33}
    assert wanted.items() <= named(spans, "shoal.v1.InferenceService/Embed").attributes.items()
    assert "secret" not in "".join(str(each.span) for each in spans)


def test_a_collector_that_is_down_harms_no_request_floods_no_log_and_holds_up_no_exit(traced):
    traced.collector_server.stop(0).wait()

    def complained():
        assert traced.client.generate("a", max_tokens=2).token_ids
        return "traces are not being exported" in traced.tokenizer.log

    wait_until(complained)
    for _ in range(100):
        complained()
    traced.tokenizer.terminate()
    assert traced.tokenizer.exit_code() == 0
    assert traced.tokenizer.log.count("WARNING") + traced.tokenizer.log.count("ERROR") == 1
