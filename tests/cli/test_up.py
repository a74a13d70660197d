"""`shoal up`, with real services on the tiny model."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shoal.cli.commands.up import placement, planning
from shoal.cli.output.terminal import CommandError
from shoal.client import Client
from shoal.common.addresses import split_address
from tests.cli.processes import FREE_PORTS, SHOAL, gone, up
from tests.cluster.test_metrics import get
from tests.harness import PATIENCE, free_address, is_serving, wait_until

ANY_PORTS = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0", "http_listen": "127.0.0.1:0"}


def plan(workers, flags):
    with ExitStack() as reservations:
        return planning.plan(workers, flags, reservations)


@pytest.mark.parametrize(
    ("workers", "threads", "share"), [(1, None, 8), (3, None, 2), (9, None, 1), (3, 5, 5)]
)
def test_workers_share_the_cores_unless_told_otherwise(monkeypatch, workers, threads, share):
    monkeypatch.setattr(planning, "usable_cores", lambda: 8)
    *_, replicas = plan(workers, {**ANY_PORTS, "threads": threads})
    assert [each.threads for each in replicas] == [share] * workers


def test_services_are_pointed_at_the_scheduler_and_workers_get_their_own_names():
    tokenizer, scheduler, replicas = plan(2, {**ANY_PORTS, "worker_id": "w"})
    assert {each.scheduler for each in (tokenizer, *replicas)} == {scheduler.scheduler_listen}
    assert len({tokenizer.listen, scheduler.admin_listen, scheduler.scheduler_listen, "127.0.0.1:0"}) == 4
    assert [each.worker_id for each in replicas] == ["w-1", "w-2"]


def test_each_service_gets_a_metrics_port_of_its_own():
    tokenizer, scheduler, replicas = plan(2, {**ANY_PORTS, "metrics_listen": "127.0.0.1:0"})
    assert len({each.metrics_listen for each in (tokenizer, scheduler, *replicas)} - {"127.0.0.1:0"}) == 4


@pytest.mark.parametrize(
    ("gpus", "flags", "devices"),
    [
        (0, {}, ["auto"] * 3),
        (4, {}, ["cuda:0", "cuda:1", "cuda:2"]),
        (8, {"device": "cuda", "tensor_parallel": 2}, ["cuda:0", "cuda:2", "cuda:4"]),
        (2, {"kv_cache_tokens": 4096}, ["cuda:0", "cuda:1", "cuda:0"]),
        (4, {"kv_cache_tokens": 4096, "device": "cuda:3"}, ["cuda:3"] * 3),
        (2, {"memory_share": 0.5}, ["cuda:0", "cuda:1", "cuda:0"]),
        (2, {"memory_share": 0.33, "tensor_parallel": 2}, ["cuda:0"] * 3),
        (3, {"memory_share": 0.9}, ["cuda:0", "cuda:1", "cuda:2"]),
        (4, {"device": "cpu"}, ["cpu"] * 3),
        (4, {"backend": "cpu"}, ["auto"] * 3),
    ],
)
def test_workers_take_the_gpus_in_turn(monkeypatch, gpus, flags, devices):
    monkeypatch.setattr(placement, "_count_gpus", lambda: gpus)
    assert [each.device for each in plan(3, ANY_PORTS | flags)[2]] == devices


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "2 would share a GPU.* all its free memory; set --memory-share 0.5 or less, or use --workers 2"),
        ({"memory_share": 0.6, "kv_cache_tokens": 4096}, "--memory-share 0.6 of it; set --memory-share 0.5"),
        ({"memory_share": 0.5, "device": "cuda:1"}, "3 would share a GPU.* set --memory-share 0.33 or less"),
    ],
)
def test_workers_that_share_a_gpu_need_shares_that_fit_it(monkeypatch, flags, cause):
    monkeypatch.setattr(placement, "_count_gpus", lambda: 2)
    with pytest.raises(CommandError, match=cause):
        plan(3, ANY_PORTS | flags)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a service listen on a reserved port")
def test_a_chosen_port_is_kept_for_its_service_before_it_starts_and_while_it_restarts():
    with ExitStack() as reservations:
        tokenizer, *_ = planning.plan(1, ANY_PORTS, reservations)
        address = split_address(tokenizer.listen)
        for _ in ("start", "restart"):
            with socket.socket() as other, pytest.raises(OSError, match="in use"):
                other.bind(address)
            socket.create_server(address).close()  # as a service listens
    with socket.socket() as other:
        other.bind(address)


def test_a_port_that_is_in_use_or_given_twice_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as owner:
        address = f"127.0.0.1:{owner.getsockname()[1]}"
        with pytest.raises(CommandError, match=f"--listen {address}: cannot listen there: .* in use$"):
            plan(1, ANY_PORTS | {"listen": address})
    with pytest.raises(CommandError, match=f"--listen {address}: cannot listen there: .* in use$"):
        plan(1, ANY_PORTS | {"listen": address, "admin_listen": address})


def test_several_workers_cannot_share_a_port():
    with pytest.raises(CommandError, match="--worker-listen names one port"):
        plan(2, {**ANY_PORTS, "worker_listen": "127.0.0.1:5000"})


@pytest.mark.slow
def test_a_cluster_serves_outlives_a_worker_and_drains_on_ctrl_c(tiny_model):
    with up("--model", tiny_model, "--api-key", "secret", "--cluster-key", "secret") as cluster:
        assert not any("secret" in word for child in cluster.children() for word in child.cmdline())
        suggested = shlex.split(cluster.banner.splitlines()[-1].replace("YOUR_KEY", "secret"))
        subprocess.run([*suggested, "--max-tokens", "2"], check=True, cwd="/", stdout=subprocess.DEVNULL)

        with Client(cluster.address, api_key="secret") as client:
            [first] = client.generate("Hello", max_tokens=1).diagnostics.worker_ids
            [worker] = cluster.children("worker")
            worker.kill()
            assert client.generate("Hello", max_tokens=1).diagnostics.worker_ids[-1] != first

            # The worker is held still, so that the drain begins with the request open.
            children, [worker] = cluster.children(), cluster.children("worker")
            stream = client.stream("Hello", max_tokens=200, ignore_eos=True)
            next(stream)
            worker.suspend()
            os.killpg(cluster.process.pid, signal.SIGINT)
            wait_until(lambda: not is_serving(cluster.address, "shoal.v1.InferenceService"))
            worker.resume()
            assert stream.result().usage.completion_tokens == 200
        assert cluster.process.wait() == 0
        assert gone(children)


@pytest.mark.slow
def test_a_cluster_whose_log_nobody_reads_serves_restarts_a_worker_and_stops(tiny_model):
    metrics = free_address(ports=3)  # The scheduler and the worker take the next two.
    with up("--model", tiny_model, "--metrics-listen", metrics, stderr=subprocess.PIPE) as cluster:
        with Client(cluster.address) as client:
            for _ in range(120):  # A line spells each of these characters out in 12 bytes.
                client.generate("Hello", max_tokens=1, request_id="\N{FISH}" * 1024, timeout=PATIENCE)
            page = get(metrics, "/metrics")[1]
            assert float(re.search(r"^shoal_log_lines_dropped_total (.*)", page, re.MULTILINE)[1]) > 0
            [worker] = cluster.children("worker")
            worker.kill()
            assert client.generate("Hello", max_tokens=1, timeout=PATIENCE).usage.completion_tokens == 1
        children = cluster.children()
        cluster.process.terminate()
        assert cluster.process.wait(PATIENCE) == 0
        assert gone(children)


@pytest.mark.slow
def test_nothing_outlives_a_supervisor_that_is_killed(tiny_model):
    with up("--model", tiny_model, "--workers", 2) as cluster:
        children = cluster.children()
        assert len(children) == 4
        cluster.process.kill()
        wait_until(lambda: gone(children))


@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_a_stuck_service(tiny_model):
    with up("--model", tiny_model, "--drain-timeout", 3600) as cluster:
        children, [tokenizer], [worker] = map(cluster.children, (None, "tokenizer", "worker"))
        worker.suspend()
        cluster.process.terminate()
        wait_until(lambda: gone([tokenizer]))
        assert cluster.process.poll() is None
        cluster.process.terminate()
        assert cluster.process.wait() == 0
        assert gone(children)


def test_a_model_that_is_not_there_gets_one_line(tmp_path):
    result = subprocess.run(
        [*SHOAL, "up", *FREE_PORTS, "--model", tmp_path / "no"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "is not a folder" in result.stderr


@pytest.mark.slow
def test_a_service_that_cannot_start_ends_the_cluster_with_its_reason(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config.update(model_type="mamba", architectures=["MambaForCausalLM"])
    (model / "config.json").write_text(json.dumps(config))
    # The pipes close only when every process that inherited them has ended.
    result = subprocess.run([*SHOAL, "up", *FREE_PORTS, "--model", model], capture_output=True, text=True)
    last = result.stderr.splitlines()[-1]
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (1, "", False)
    assert "could not start" in last
    assert "mamba" in last.lower()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(403, "GatedRepo", "is gated: accept its terms"), (404, "RepoNotFound", "nor a model on the hub")],
)
@pytest.mark.slow
def test_a_model_that_the_hub_withholds_gets_one_line(tmp_path, status, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | variables
        command = [*SHOAL, "up", *FREE_PORTS, "--model", "some/model"]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    notice, error = result.stderr.splitlines()
    assert (result.returncode, notice) == (1, "fetching some/model from the model hub")
    assert message in error
