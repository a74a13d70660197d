import grpc
from rich.console import Console

from shoal.cli.commands.top import ClusterSample, view
from shoal.client import replies
from shoal.v1 import admin_pb2
from tests.cli.processes import Terminal
from tests.client.stand_in import PATIENCE, Failure

READY = {"state": admin_pb2.WORKER_STATE_READY, "kv_capacity_tokens": 1_000}


def sample(time, **workers):
    statuses = [READY | fields | {"worker_id": name} for name, fields in workers.items()]
    return ClusterSample(replies.cluster(admin_pb2.GetClusterResponse(workers=statuses)), time)


def answering(cluster, *listing):
    return lambda request: [cluster] if isinstance(request, admin_pb2.GetClusterRequest) else listing


def test_rates_come_only_from_workers_that_were_there_to_count():
    silent = {"state": admin_pb2.WORKER_STATE_UNRESPONSIVE}
    before = sample(10, a={"generated_tokens": 100}, restarted={"generated_tokens": 900}, back=silent)
    busy = {"running_requests": 3, "kv_used_tokens": 400, "prompt_tokens": 80, "cached_prompt_tokens": 20}
    others = {name: {"generated_tokens": 50} for name in ("restarted", "back", "new")}
    now = sample(12, a=busy | {"generated_tokens": 160}, **others)
    console = Console(width=80)
    with console.capture() as shown:
        console.print(view("here", now, before))
    rows = {words[0]: words[1:] for words in map(str.split, shown.get().splitlines()) if words}
    assert rows["a"] == ["ready", "3", "0", "40%", "0%", "25%", "40", "30", "-"]
    assert rows["all"] == ["3", "0", "10%", "0%", "25%", "40", "30"]
    assert [rows[name][-2] for name in others] == ["-"] * 3


def test_the_view_follows_the_cluster_and_outlives_it(server):
    worker = READY | {"worker_id": "[red]\x1b]0;x"}
    server.script = answering(admin_pb2.GetClusterResponse(workers=[worker], queued_requests=1))
    with Terminal("top", "--admin-address", server.address, "--interval", 0.05) as terminal:
        terminal.expect("[red]\\x1b]0;x")
        server.script = answering(admin_pb2.GetClusterResponse(queued_requests=2, paused=True))
        terminal.expect("PAUSED   workers 0   queue 2")
        server.stop()
        terminal.expect("out of date")
        terminal.type("q")
        terminal.expect("\x1b[?1049l")  # The screen is given back.
        assert terminal.process.wait(PATIENCE) == 0


def test_problems_and_the_oldest_requests_show_and_a_scheduler_that_lists_none_does_no_harm(shoal, server):
    worker = {"worker_id": "w", "state": "WORKER_STATE_FAILED", "problem": "[b]full", "shoal_version": "7.1"}
    cluster = admin_pb2.GetClusterResponse(workers=[worker])
    request = {"request_id": "[red]\x1b\n", "state": "REQUEST_STATE_QUEUED", "age_seconds": 61}
    command = ("top", "--admin-address", server.address, "--interval", 0.05)
    server.script = answering(cluster, admin_pb2.ListRequestsResponse(requests=[request]))
    shown = shoal(*command).stdout
    assert shown.splitlines()[-1].split() == ["queued", "1m01s", "0", "-", "0", "[red]\\x1b\\n"]
    assert ("w failed: [b]full" in shown, "7.1" in shown) == (True, True)

    server.script = answering(cluster, Failure(grpc.StatusCode.UNIMPLEMENTED, "Method not found!"))
    result = shoal(*command)
    assert (result.returncode, "w failed" in result.stdout, "0.1.0" in result.stdout) == (0, True, True)


def test_several_pools_each_get_their_totals_their_state_and_their_adapters(shoal, server):
    pools_of = {"w1": "p1", "w2": "p2", "w3": "p1", "stray": ""}
    workers = [
        READY | {"worker_id": name, "pool": pool, "running_requests": 1} for name, pool in pools_of.items()
    ]
    adapters = [{"name": "a"}, {"name": "b", "slotted_worker_ids": ["w1"]}]
    pools = [
        {"name": "p1", "served_names": ["chat"], "adapters": adapters},
        {"name": "p2", "served_names": ["p2"], "paused": True},
    ]
    server.script = answering(admin_pb2.GetClusterResponse(workers=workers, pools=pools))
    shown = shoal("top", "--admin-address", server.address, "--interval", 0.05, "--model", "m").stdout
    rows = [line.split() for line in shown.splitlines()]
    assert [row[0] for row in rows[4:11]] == ["all", "p1", "w1", "w3", "p2", "w2", "stray"]
    assert (rows[4][1], rows[5][1]) == ("4", "2")
    assert shown.splitlines()[-3:] == [
        "p1 as chat   running   workers 2   queue 0   weights -",
        "  adapters 2 (1 in slots): b, a",
        "p2   PAUSED   workers 1   queue 0   weights -",
    ]
    assert [server.received().request.model for _ in range(2)] == ["m", "m"]


def test_a_real_clusters_cache_hits_show_in_a_pipe(shoal, cluster):
    for _ in range(2):
        cluster.client.generate([7] * 200, max_tokens=1)
    [worker] = cluster.status().workers
    assert worker.cached_prompt_tokens >= 150
    result = shoal("top", "--admin-address", cluster.admin_address, "--interval", 0.05)
    row = result.stdout.splitlines()[-1].split()
    assert (row[:2], row[-4]) == (
        ["w1", "ready"],
        f"{worker.cached_prompt_tokens / worker.prompt_tokens:.0%}",
    )
