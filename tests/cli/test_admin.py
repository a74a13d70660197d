import json
import re

import pytest
from google.protobuf.json_format import MessageToDict

from shoal.cli.main import build
from shoal.v1 import admin_pb2 as pb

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
        ("get-operation op", "GetOperation", {"operationId": "op"}),
    ],
)
def test_a_command_makes_its_call(shoal, server, monkeypatch, command, method, expected):
    monkeypatch.setenv("SHOAL_MAX_RUNNING", "7")  # A worker's setting, which configure must not send.
    assert shoal("admin", *command.split(), "--admin-key", "k", "--timeout", "100").returncode == 0
    call = server.received()
    assert {name: value for name, value in MessageToDict(call.request).items() if value} == expected
    assert (call.method, call.metadata["authorization"]) == (method, "Bearer k")
    assert call.time_remaining < 110


def test_a_relative_folder_of_weights_is_made_absolute(shoal, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    shoal("admin", "update-weights", tmp_path.name)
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
