import json
import re

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from shoal.cli.main import build
from shoal.v1 import admin_pb2 as pb
from tests.client.stand_in import Failure
from tests.harness import wait_until

HOSTILE, SPELT_OUT = "[red]\x1b]0;x\nforged\u202e", "[red]\\x1b]0;x\\nforged\\u202e"
ONE_FAILED = pb.ControlResponse(
    done=True,
    results=[
        {"worker_id": "[bold]w1", "success": True, "message": ":smile: [/]"},
        {"worker_id": "w2", "message": "no\x1b answer " + "x" * 200},
    ],
)


@pytest.fixture(autouse=True)
def _answering(server, monkeypatch):
    server.script = [pb.ControlResponse(success=True, done=True)]
    monkeypatch.setenv("SHOAL_ADMIN_ADDRESS", server.address)


def test_every_call_has_a_command():
    methods = pb.DESCRIPTOR.services_by_name["AdminService"].methods
    names = {re.sub(r"(?<=.)([A-Z])", r"-\1", method.name).lower() for method in methods}
    assert set(build().commands["admin"].commands) == names


@pytest.mark.parametrize(
    ("command", "method", "expected"),
    [
        ("flush-cache --worker-timeout 2", "FlushCache", {"options": {"timeout": "2s"}}),
        ("update-weights a/b --version v2", "UpdateWeights", {"source": "a/b", "version": "v2"}),
        ("pause --mode abort", "Pause", {"mode": "PAUSE_MODE_ABORT"}),
        ("resume --no-wait", "Resume", {"options": {"noWait": True}}),
        ("release-memory", "ReleaseMemory", {}),
        ("abort-requests --id-prefix r", "AbortRequests", {"idPrefix": "r"}),
        ("abort-requests --all", "AbortRequests", {"all": True}),
        (
            "configure --max-batch-size 3 --reset",
            "Configure",
            {"batching": {"maxBatchSize": 3}, "reset": True},
        ),
        ("prepare-grammar --regex a+", "PrepareGrammar", {"constraint": {"regex": "a+"}}),
        ("profile --steps 4", "Profile", {"steps": 4}),
        ("drain w1 w2 --undo", "Drain", {"workerIds": ["w1", "w2"], "undo": True}),
        ("pause --model m", "Pause", {"mode": "PAUSE_MODE_FREEZE", "options": {"model": "m"}}),
        ("load-adapter a/b --name n", "LoadAdapter", {"source": "a/b", "name": "n"}),
        ("unload-adapter n", "UnloadAdapter", {"name": "n"}),
        ("move-name n --model m", "MoveName", {"name": "n", "options": {"model": "m"}}),
        ("retire-model m", "RetireModel", {"options": {"model": "m"}}),
        ("get-operation op", "GetOperation", {"operationId": "op"}),
    ],
)
def test_a_command_makes_its_call(shoal, server, monkeypatch, command, method, expected):
    monkeypatch.setenv("SHOAL_MAX_RUNNING", "7")  # A worker's setting, which configure must not send.
    monkeypatch.setenv("SHOAL_MODEL", "for the services")
    assert shoal("admin", *command.split(), "--admin-key", "k", "--timeout", "100").returncode == 0
    call = server.received()
    assert {name: value for name, value in MessageToDict(call.request).items() if value} == expected
    assert (call.method, call.metadata["authorization"]) == (method, "Bearer k")
    assert call.time_remaining < 110


@pytest.mark.parametrize("command", ["update-weights", "load-adapter --name n"])
def test_a_relative_folder_is_made_absolute(shoal, server, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path.parent)
    shoal("admin", *command.split(), tmp_path.name)
    assert server.received().request.source == str(tmp_path)


def test_a_failure_shows_each_workers_words_as_they_are(shoal, server):
    server.script = [ONE_FAILED]
    result = shoal("admin", "flush-cache")
    assert (result.returncode, result.stderr) == (1, "error: failed on 1 of 2 workers\n")
    assert [line.split() for line in result.stdout.splitlines()[1:]] == [
        ["[bold]w1", "ok", ":smile:", "[/]"],
        ["w2", "FAILED", "no\\x1b", "answer", "x" * 200],
    ]


def test_json_holds_the_whole_result_of_a_failure(shoal, server):
    server.script = [ONE_FAILED]
    result = shoal("admin", "flush-cache", "--json")
    assert result.returncode == 1
    assert [each["success"] for each in json.loads(result.stdout)["results"]] == [True, False]


def test_a_failure_without_workers_gives_its_message(shoal, server):
    server.script = [pb.ControlResponse(done=True, message="there are no workers")]
    result = shoal("admin", "resume")
    assert (result.returncode, result.stderr) == (1, "error: there are no workers\n")


def test_an_unfinished_operation_is_not_a_failure(shoal, server):
    server.script = [pb.ControlResponse(operation_id="op7")]
    result = shoal("admin", "pause", "--no-wait")
    assert result.returncode == 0
    assert result.stdout.endswith("shoal admin get-operation op7\n")


def test_a_real_cluster_is_listed(shoal, cluster):
    command = ("admin", "get-cluster", "--admin-address", cluster.admin_address)
    workers = json.loads(shoal(*command, "--json").stdout)["workers"]
    rows = [line.split()[:2] for line in shoal(*command).stdout.splitlines()]
    assert workers
    assert all([each["worker_id"], "ready"] in rows for each in workers)


def test_failed_and_refused_workers_are_listed_with_their_reasons(shoal, server):
    workers = [
        {
            "worker_id": "w1",
            "state": "WORKER_STATE_FAILED",
            "problem": "out of memory",
            "shoal_version": "7.1",
        },
        {"worker_id": "w2", "state": "WORKER_STATE_REFUSED", "problem": "another --model"},
    ]
    server.script = [pb.GetClusterResponse(workers=workers)]
    lines = shoal("admin", "get-cluster").stdout.splitlines()
    assert lines[1].split()[-1] == "7.1"
    assert {"w1 failed: out of memory", "w2 refused: another --model"} <= set(lines)
    assert "workers: 1;" in lines[-2]


@pytest.mark.parametrize("success", [True, False])
def test_what_a_result_says_beyond_its_workers_messages_is_shown(shoal, server, success):
    results = [{"worker_id": "w1", "success": success, "message": "paused"}]
    for rest in ([], ["embed: there are no workers"]):
        message = " | ".join(["paused", *rest])
        server.script = [pb.ControlResponse(done=True, success=success, results=results, message=message)]
        assert shoal("admin", "pause").stdout.splitlines()[2:] == rest


def test_an_empty_model_is_refused_instead_of_meaning_every_pool(shoal, server):
    result = shoal("admin", "pause", "--model", "")
    assert (result.returncode, "'--model': it is empty" in result.stderr, server.calls.empty()) == (
        2,
        True,
        True,
    )


def test_pools_are_named_only_where_there_are_several(shoal, server):
    adapter = {"name": HOSTILE, "source": "/a", "fingerprint": "f" * 32, "problems": {"w1": "no folder"}}
    chat = {"name": "p1", "served_names": ["chat"], "adapters": [adapter]}
    embed = {"name": "p2", "served_names": ["a", "b"], "paused": True, "queued_requests": 4}
    workers = [{"worker_id": "w1", "pool": "p1"}]
    server.script = [pb.GetClusterResponse(workers=workers, pools=[chat, embed])]
    lines = shoal("admin", "get-cluster").stdout.splitlines()
    assert [line.split()[:2] for line in lines[:2]] == [["worker", "pool"], ["w1", "p1"]]
    assert f"w1 lacks the adapter {SPELT_OUT}: no folder" in lines
    assert [SPELT_OUT, "f" * 12, "-", "/a"] in [line.split() for line in lines]
    assert lines[-3:-1] == [
        "pool p2, served as a, b",
        "paused; workers: 0; queued requests: 4; weights: none",
    ]

    server.script = [pb.GetClusterResponse(workers=workers, pools=[{"name": "p1"}])]
    with_its_pool = shoal("admin", "get-cluster").stdout
    server.script = [pb.GetClusterResponse(workers=[{"worker_id": "w1"}])]
    assert with_its_pool == shoal("admin", "get-cluster").stdout


def test_requests_show_pools_and_adapters_where_those_tell_them_apart(shoal, server):
    def headings(*requests):
        server.script = [pb.ListRequestsResponse(requests=requests)]
        return {"pool", "adapter"} & set(shoal("admin", "list-requests").stdout.split())

    assert headings({"pool": "a"}, {"pool": "a"}) == set()
    assert headings({"pool": "a"}, {"pool": "b", "adapter": "x"}) == {"pool", "adapter"}


def test_requests_are_gathered_from_every_page_and_an_id_stays_on_its_line(shoal, server):
    def page(request):
        listed = [{"request_id": HOSTILE if request.page_token else "first"}]
        return [
            pb.ListRequestsResponse(requests=listed, next_page_token="" if request.page_token else "more")
        ]

    server.script = page
    result = shoal("admin", "list-requests")
    assert [line.split()[-1] for line in result.stdout.splitlines()] == ["id", "first", SPELT_OUT]
    limited = shoal("admin", "list-requests", "--limit", 1, "--json")
    assert [each["request_id"] for each in json.loads(limited.stdout)["requests"]] == ["first"]
    assert (result.stderr, "there are more" in limited.stderr) == ("", True)


def test_an_operation_under_way_shows_its_stage_and_each_worker(shoal, server):
    operation = pb.Operation(method="UpdateWeights", arguments={"version": HOSTILE}, seconds=75)
    operation.state, operation.stage = pb.OPERATION_STATE_RUNNING, "loading on w2"
    operation.results.add(worker_id="w1", success=True, message="ready")
    operation.pending_worker_ids.append("w2")
    server.script = [pb.ListOperationsResponse(operations=[operation])]
    asked, _, *progress = shoal("admin", "list-operations").stdout.splitlines()
    assert asked.endswith(f"UpdateWeights version={SPELT_OUT}")
    assert progress == ["  running for 1m15s: loading on w2", "  w1  ok  ready", "  w2  pending"]


@pytest.mark.parametrize("command", ["list-operations", "list-requests"])
def test_a_scheduler_that_cannot_list_is_named_as_too_old(shoal, server, command):
    server.script = [Failure(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")]
    result = shoal("admin", command)
    assert (result.returncode, "release 0.1.0" in result.stderr) == (1, True)


def test_a_real_request_is_listed_and_its_abort_is_on_record(shoal, cluster, monkeypatch):
    def listed(kind):
        return json.loads(shoal("admin", f"list-{kind}", "--json").stdout)[kind]

    monkeypatch.setenv("SHOAL_ADMIN_ADDRESS", cluster.admin_address)
    with cluster.start_endless(request_id=HOSTILE, priority=3) as stream:
        [request] = wait_until(lambda: [each for each in listed("requests") if each["output_tokens"]])
        shoal("admin", "abort-requests", "--id-prefix", HOSTILE)
        trace_id = stream.result().diagnostics.trace_id
    wanted = {
        "request_id": HOSTILE,
        "state": "running",
        "priority": 3,
        "worker_id": "w1",
        "trace_id": trace_id,
    }
    assert wanted.items() <= request.items()

    abort = listed("operations")[-1]
    assert (abort["arguments"], abort["state"]) == ({"id_prefix": HOSTILE}, "succeeded")
    assert abort["caller"]["address"].startswith("127.0.0.1:")
    logged = (
        rf"AbortRequests succeeded peer={abort['caller']['address']} .*forged.* seconds=.*{abort['trace_id']}"
    )
    wait_until(lambda: re.search(logged, cluster.scheduler.log))
    assert ("\nforged" in cluster.scheduler.log, "\x1b" in cluster.scheduler.log) == (False, False)
    cluster.wait_idle()
    assert shoal("admin", "list-requests").stdout == "no requests\n"
