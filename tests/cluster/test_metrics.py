"""Metrics, probes and JSON logs of all three services, and the dashboard against a real Prometheus."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import grpc
import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from shoal.client import InvalidRequest
from shoal.common.moves import Move
from shoal.common.release import THIS_RELEASE
from shoal.rpc.ports import credentials
from shoal.v1 import cluster_pb2, cluster_pb2_grpc, inference_pb2_grpc
from shoal.v1 import inference_pb2 as pb
from tests.harness import ENDLESS, PATIENCE, free_address, wait_until

pytestmark = pytest.mark.slow

DEPLOYED = Path(__file__).parents[2] / "deploy" / "observability"
KINDS = ("tokenizer", "scheduler", "worker")
KEY = "between-us"


def get(address, path, key=None):
    request = Request(f"http://{address}{path}", headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()
    except URLError:
        return None, ""


def scrape(cluster, kind):
    _, text = get(cluster.metrics[kind], "/metrics", KEY)
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def labels_of(cluster, kind, name):
    return [each.labels for each in scrape(cluster, kind) if each.name == name]


def logged(service, trace_id):
    """The lines about one call."""
    return [line for line in map(json.loads, service.log.splitlines()) if line.get("trace_id") == trace_id]


def read(cluster, kind, name, **labels):
    samples = scrape(cluster, kind)
    assert name in {each.name for each in samples}
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@pytest.fixture(scope="module")
def watched(start_module_cluster):
    """It starts without a worker. One request runs at a time, and one may wait."""
    addresses = {kind: free_address() for kind in KINDS}
    settings = {kind: {"metrics_listen": addresses[kind]} for kind in KINDS}
    settings["worker"]["max_running"] = settings["scheduler"]["max_queue"] = 1
    cluster = start_module_cluster(0, env={"SHOAL_CLUSTER_KEY": KEY, "SHOAL_LOG_FORMAT": "json"}, **settings)
    cluster.metrics, cluster.http = addresses, cluster.tokenizer.settings["http_listen"]
    cluster.before_any_worker = [get(addresses["tokenizer"], path)[0] for path in ("/health", "/ready")]
    cluster.before_any_worker.append(get(cluster.http, "/health")[0])
    cluster.add_worker()
    cluster.wait_ready().client.generate("Warm up", max_tokens=2)
    return cluster


def test_probes_are_open_and_metrics_need_the_key(watched):
    assert watched.before_any_worker == [200, 503, 503]
    for address in watched.metrics.values():
        assert [get(address, path)[0] for path in ("/health", "/ready", "/metrics")] == [200, 200, 401]
    assert [read(watched, kind, "shoal_log_lines_dropped_total") for kind in KINDS] == [0, 0, 0]
    assert get(watched.http, "/health")[0] == 200
    assert "gen_ai_server_request_duration_seconds_bucket" in get(watched.http, "/metrics")[1]


def test_a_request_is_counted_once_by_each_service(watched):
    names = {
        ("tokenizer", "gen_ai_server_request_duration_seconds_count"): 1,
        ("tokenizer", "gen_ai_server_time_to_first_token_seconds_count"): 1,
        ("tokenizer", "gen_ai_server_time_per_output_token_seconds_count"): 1,
        ("tokenizer", "shoal_calls_total"): 1,
        ("tokenizer", "shoal_completions_total"): 1,
        ("tokenizer", "shoal_prompt_length_tokens_sum"): 2,
        ("tokenizer", "shoal_answer_length_tokens_sum"): 5,
        ("tokenizer", "shoal_batcher_batches_total"): 1,
        ("scheduler", "shoal_batcher_batches_total"): 1,
        ("scheduler", "shoal_batcher_batch_size_sum"): 1,
        ("scheduler", "shoal_batcher_wait_seconds_count"): 1,
        ("worker", "shoal_prompt_tokens_total"): 2,
        ("worker", "shoal_generated_tokens_total"): 5,
    }
    times = ("request_duration", "time_to_first_token", "time_per_output_token")
    sums = [("tokenizer", f"gen_ai_server_{name}_seconds_sum") for name in times]
    before = {each: read(watched, *each) for each in (*names, *sums)}
    watched.client.generate("Hello there", max_tokens=5, ignore_eos=True)
    gained = {each: read(watched, *each) - value for each, value in before.items()}
    whole, first, pace = map(gained.pop, sums)
    assert gained == names
    assert 0 < first < first + 4 * pace <= whole

    with pytest.raises(InvalidRequest):
        watched.client.generate("Hello", temperature=-1)
    # A refused call is counted once its status has been sent, so its caller can be here first.
    assert wait_until(lambda: read(watched, "tokenizer", "shoal_calls_total", status="INVALID_ARGUMENT")) == 1
    refused = {"error_type": "INVALID_ARGUMENT", "le": "+Inf"}
    assert read(watched, "tokenizer", "gen_ai_server_request_duration_seconds_bucket", **refused) == 1


def test_the_gauges_for_autoscalers_follow_the_load_and_a_full_queue_is_429(watched):
    def load():
        requests = [read(watched, "scheduler", f"shoal_requests_{state}") for state in ("running", "waiting")]
        return *requests, read(watched, "worker", "shoal_kv_cache_usage_ratio")

    with watched.start_endless(), watched.client.stream("b", **ENDLESS):
        wait_until(lambda: watched.status().queued_requests)
        running, waiting, share = load()
        assert (running, waiting, 0 < share < 1) == (1, 1, True)
        client = openai.OpenAI(base_url=f"http://{watched.http}/v1", api_key="none", max_retries=0)
        with client, pytest.raises(openai.RateLimitError, match="the queue is full") as refused:
            client.completions.create(model="", prompt="c", stream=True)
        assert refused.value.response.headers["retry-after"] == "1"
    wait_until(lambda: load() == (0, 0, 0))
    assert read(watched, "scheduler", "shoal_workers", state="ready") == 1


def test_a_standard_retry_policy_obeys_the_hint_of_a_full_queue(watched):
    # The policy's own backoff outlasts the test, so only the server's hint can bring a second attempt.
    policy = {"maxAttempts": 5, "initialBackoff": "86400s", "maxBackoff": "86400s", "backoffMultiplier": 1}
    policy["retryableStatusCodes"] = ["RESOURCE_EXHAUSTED"]
    config = {"methodConfig": [{"name": [{"service": "shoal.v1.InferenceService"}], "retryPolicy": policy}]}
    request = pb.GenerateRequest(text="c", max_tokens=1)

    def refusals():
        return read(watched, "tokenizer", "shoal_calls_total", status="RESOURCE_EXHAUSTED")

    with grpc.insecure_channel(watched.address, [("grpc.service_config", json.dumps(config))]) as channel:
        stub, before = inference_pb2_grpc.InferenceServiceStub(channel), refusals()
        with watched.start_endless(), watched.client.stream("b", **ENDLESS):
            wait_until(lambda: watched.status().queued_requests)
            with pytest.raises(grpc.RpcError) as refusal:
                watched.stub.Generate(request)
            trailers = dict(refusal.value.trailing_metadata())
            assert trailers["shoal-error-reason"] == "QUEUE_FULL"
            stream = stub.StreamGenerate(request, timeout=PATIENCE)
            wait_until(lambda: refusals() >= before + 2)
        assert list(stream)[-1].status == pb.STREAM_STATUS_END
    [line] = logged(watched.tokenizer, trailers["shoal-trace-id"])
    assert (line["reason"], line["problem"][:17]) == ("QUEUE_FULL", "the queue is full")
    watched.wait_idle()


def test_each_refusal_is_logged_once_with_its_cause_and_peer_and_none_of_its_text(watched):
    def over_grpc(method, request):
        with pytest.raises(grpc.RpcError, match="secret") as refusal:
            method(request)
        return dict(refusal.value.trailing_metadata())["shoal-trace-id"]

    def over_http(**fields):
        client = openai.OpenAI(base_url=f"http://{watched.http}/v1", api_key="none")
        with client, pytest.raises(openai.BadRequestError, match="secret") as refusal:
            client.completions.create(model="", prompt="a", extra_body=fields)
        return refusal.value.request_id

    chat = {"messages": [{"role": "secret"}]}
    problems = {
        over_grpc(watched.stub.Generate, pb.GenerateRequest(chat=chat)): "chat.messages[0].role is ...",
        over_grpc(watched.stub.Tokenize, pb.TokenizeRequest(chat=chat)): "chat.messages[0].role is ...",
        over_http(seed="secret"): "seed must be an integer ...",
        over_http(regex="(secret"): "constraint.regex cannot be enforced ...",
    }
    for trace_id, problem in problems.items():
        [line] = logged(watched.tokenizer, trace_id)
        assert (line["status"], line["reason"], line["problem"]) == (*["INVALID_ARGUMENT"] * 2, problem)
        assert re.fullmatch(r"127\.0\.0\.1:\d+", line["peer"])
    assert "secret" not in watched.tokenizer.log


def test_finish_reasons_and_move_reasons_are_counted_from_zero(watched):
    def finished():
        reasons = ("stop", "length", "aborted", "tool_calls")
        return [read(watched, "tokenizer", "shoal_completions_total", finish_reason=each) for each in reasons]

    before = finished()
    [first] = watched.client.generate("a", max_tokens=1, temperature=0).token_ids
    watched.client.generate("a", temperature=0, stop_token_ids=[first], n=2)
    watched.finish_endless(watched.start_endless())
    wait_until(lambda: [new - old for new, old in zip(finished(), before, strict=True)] == [2, 1, 1, 0])
    assert len(labels_of(watched, "tokenizer", "shoal_completions_total")) == 4
    moved = labels_of(watched, "scheduler", "shoal_requests_moved_total")
    assert sorted(each["reason"] for each in moved) == sorted(Move)


def test_logs_are_json_with_a_requests_ids_and_none_of_its_text(watched):
    answer = watched.client.generate("my secret", max_tokens=4, request_id="a\nb")
    lines = [json.loads(line) for service in watched.services for line in service.log.splitlines()]
    assert {line["service"] for line in lines} == set(KINDS)
    [line] = [line for line in lines if line.get("request_id") == "a\nb"]
    wanted = {
        "trace_id": answer.diagnostics.trace_id,
        "status": "OK",
        "completion_tokens": 4,
        "workers": "w1",
    }
    assert wanted.items() <= line.items()
    assert "secret" not in str(lines)


def test_text_logs_carry_the_ids_and_an_id_cannot_forge_a_line(cluster):
    trace_id = cluster.client.generate("a", max_tokens=1, request_id="a\nb").diagnostics.trace_id
    assert f' request_id="a\\nb" trace_id={trace_id}\n' in cluster.tokenizer.log


def test_every_metric_and_label_that_the_alert_rules_name_is_exported(watched):
    samples = [sample for kind in KINDS for sample in scrape(watched, kind)]
    [group] = yaml.safe_load((DEPLOYED / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        # Every metric's name has an underscore, as have some labels' names. A function's is followed by "(".
        names = set(re.findall(r"\b[a-z]+_\w+\b(?!\()", rule["expr"]))
        labels = set(re.findall(r"(\w+)=~?\"", rule["expr"]))
        own = [each for each in samples if each.name in names]
        assert own
        assert names | labels <= {name for each in own for name in (each.name, *each.labels)}


@pytest.fixture
def query(watched, tmp_path):
    """Asks a Prometheus with the deployed configuration, but fixed addresses in place of Compose's DNS."""
    config = yaml.safe_load((DEPLOYED / "prometheus.yml").read_text())
    [job] = config["scrape_configs"]
    job["static_configs"] = [
        {"targets": [watched.metrics[name]], "labels": {"__meta_dns_name": name}}
        for name in job.pop("dns_sd_configs")[0]["names"]
    ]
    job |= {"authorization": {"credentials": KEY}, "scrape_interval": "200ms"}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOYED / "alerts.yml", tmp_path)
    address = free_address()
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def ask(expression):
        status, text = get(address, "/api/v1/query?" + urlencode({"query": expression}))
        assert status == 200, text
        return [each for each in json.loads(text)["data"]["result"] if each["value"][1] != "NaN"]

    with subprocess.Popen(["prometheus", *flags], cwd=tmp_path) as process:
        try:
            wait_until(lambda: get(address, "/-/ready")[0] == 200, "Prometheus")
            assert "ShoalNoWorkers" in get(address, "/api/v1/rules")[1]
            yield ask
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not on PATH")
def test_every_query_of_the_dashboard_finds_data_in_prometheus(watched, query):
    panels = json.loads((DEPLOYED / "grafana" / "dashboards" / "shoal.json").read_text())["panels"]
    queries = [
        each["expr"].replace("$__rate_interval", "1m") for panel in panels for each in panel["targets"]
    ]
    wait_until(
        lambda: {each["metric"]["service"] for each in query("up == 1")} == set(KINDS), "three scrapes"
    )
    watched.client.generate("Hello there", max_tokens=3, ignore_eos=True)
    for each in queries:
        wait_until(lambda each=each: query(each), each)


def test_each_workers_weights_and_release_are_shown_until_they_change_or_it_leaves(
    watched, make_tiny_model, tmp_path
):
    """It is the last, since it leaves the cluster without a worker."""

    def shown():
        return labels_of(watched, "scheduler", "shoal_worker_info")

    def reported():
        [worker] = watched.status().workers
        weights = {
            "weights_version": worker.weights_version,
            "weights_fingerprint": worker.weights_fingerprint,
        }
        names = {"worker": "w1", "model": str(watched.model)}
        return [{"state": "ready", "shoal_version": THIS_RELEASE.version, **names, **weights}]

    for kind in KINDS:
        assert labels_of(watched, kind, "shoal_build_info") == [{"version": THIS_RELEASE.version}]
    assert shown() == (old := reported())
    with watched.start_endless():  # The update waits for it.
        watched.admin.update_weights(str(make_tiny_model(tmp_path, seed=1)), version="next", no_wait=True)
        wait_until(lambda: read(watched, "scheduler", "shoal_weights_updating"))
    wait_until(lambda: not read(watched, "scheduler", "shoal_weights_updating"))
    assert shown() == reported() != old

    identity = cluster_pb2.JoinRequest(worker_id="stranger", port=int(free_address().partition(":")[2]))
    with grpc.insecure_channel(watched.scheduler_address) as channel, pytest.raises(grpc.RpcError):
        next(cluster_pb2_grpc.SchedulerServiceStub(channel).Join(identity, metadata=credentials(KEY)))
    assert read(watched, "scheduler", "shoal_workers", state="refused") == 1
    watched.workers["w1"].kill()
    wait_until(lambda: shown() == [])
