"""`shoal up` and `shoal tokenizer` with several models, and the example that uses three."""

import json
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest

from shoal.cli.commands.up import command as planning
from shoal.cli.commands.up import local_cluster, placement
from shoal.cli.commands.up.measuring import memory_need
from shoal.cli.commands.up.placement import CardMemory, MemoryNeed
from shoal.cli.output.terminal import CommandError
from shoal.client import Admin, replies
from shoal.common.settings import WorkerSettings
from shoal.v1.admin_pb2 import WORKER_STATE_READY, GetClusterResponse
from shoal.worker.host.card_memory import process_bytes
from tests.cli.processes import up
from tests.cli.test_up import ANY_PORTS, plan
from tests.embedders import MINILM, MS_MARCO, fetch_embedder, make_embedder

GB = 10**9
THREE = ANY_PORTS | {"model": "chat\nembed\nrank"}
NEEDS = {"chat": MemoryNeed(18 * GB, None), "embed": MemoryNeed(2 * GB, GB), "rank": MemoryNeed(3 * GB, GB)}


@pytest.fixture
def cards(monkeypatch):
    def install(count, free=80 * GB):
        monkeypatch.setattr(placement, "_count_gpus", lambda: count)
        measured = NEEDS, dict.fromkeys(range(count), CardMemory(free, 100 * GB))
        monkeypatch.setattr(placement, "_measure", lambda *_: measured)

    return install


@pytest.fixture
def started(monkeypatch):
    """The settings with which tokenizers would have run."""
    settings = []
    monkeypatch.setitem(sys.modules, "shoal.tokenizer.main", type("Main", (), {"run": settings.append}))
    return settings


@pytest.mark.parametrize(
    ("value", "expected"), [("/my models/a,b", ["/my models/a,b"]), ("a b\r\nc\n", ["a b", "c"])]
)
def test_the_variables_of_models_and_names_split_only_at_line_ends(
    shoal, started, monkeypatch, value, expected
):
    monkeypatch.setenv("SHOAL_MODEL", value)
    monkeypatch.setenv("SHOAL_SERVED_MODEL_NAME", value)
    assert shoal("tokenizer").returncode == 0
    each = started[0].each_model()
    assert [one.model for one in each] == [one.served_model_name for one in each] == expected


def test_with_one_model_the_last_of_repeated_names_counts(shoal, started):
    result = shoal("tokenizer", "--model", "a", "--served-model-name", "x", "--served-model-name", "y")
    assert (started[0].served_model_name, "only the last counts" in result.stderr) == ("y", True)


def test_a_worker_refuses_a_list_of_models_and_up_refuses_a_pool(shoal, monkeypatch):
    assert "--pool is for `shoal worker`" in shoal("up", "--pool", "p").stderr
    monkeypatch.setenv("SHOAL_MODEL", "a\nb")
    assert "--model a, b: a worker serves one model" in shoal("worker").stderr


def test_each_model_gets_its_workers_and_all_the_cores(cards, monkeypatch):
    cards(0)
    monkeypatch.setattr(planning, "usable_cores", lambda: 8)
    flags = {"worker_id": "w", "metrics_listen": "127.0.0.1:0", "quantize": "int8", "context_length": 4096}
    workers = plan(2, THREE | flags).workers
    assert [each.model for each in workers] == ["chat", "chat", "embed", "embed", "rank", "rank"]
    assert {(each.threads, each.quantize) for each in workers} == {(4, "int8")}
    assert [each.context_length for each in workers] == [4096] * 2 + [None] * 4
    assert len({each.worker_id for each in workers}) == len({each.metrics_listen for each in workers}) == 6


@pytest.mark.parametrize(
    ("gpus", "flags", "placed"),
    [
        (1, {}, [(0, 0.73), (0, 0.03), (0, 0.04)]),
        (2, {}, [(0, None), (1, 0.395), (1, 0.405)]),
        (3, {}, [(0, None), (1, None), (2, None)]),
        (2, {"tensor_parallel": 2}, [(0, 0.76), (1, 0.03), (0, 0.04)]),
        (3, {"device": "cuda:2"}, [(2, 0.73), (2, 0.03), (2, 0.04)]),
        (1, {"memory_share": 0.3}, [(0, 0.3)] * 3),
        (1, {"kv_cache_tokens": 4096}, [(0, None)] * 3),
    ],
)
def test_models_that_share_a_gpu_divide_it_in_favour_of_the_generator(cards, gpus, flags, placed):
    cards(gpus)
    workers = plan(1, THREE | flags).workers
    assert [(each.device, each.memory_share) for each in workers] == [
        (f"cuda:{n}", share) for n, share in placed
    ]


def test_models_that_cannot_share_a_gpu_are_refused_with_their_sizes(cards):
    cards(1, free=22 * GB)
    with pytest.raises(CommandError, match=r"cuda:0 has 22,000 MB free.* chat \(18,000 MB\), embed"):
        plan(1, THREE)
    with pytest.raises(CommandError, match=r"3 workers would share a GPU.* 0\.33 or less, or leave it out"):
        plan(1, THREE | {"memory_share": 0.5})


def test_a_models_need_is_its_weights_and_only_a_generators_is_unbounded(tiny_model, tmp_path):
    models = [tiny_model, make_embedder(tmp_path / "embedder")]
    generator, embedder = (memory_need(WorkerSettings(model=str(each))) for each in models)
    weights = (tiny_model / "model.safetensors").stat().st_size
    assert generator.least - process_bytes(with_nccl=False) == pytest.approx(weights, rel=0.05)
    assert (generator.most_beyond, embedder.most_beyond > 0) == (None, True)


def test_up_waits_for_a_worker_wherever_a_moved_name_leads(cards, monkeypatch):
    cards(0)
    cluster = plan(1, ANY_PORTS | {"model": "new\nembed", "served_model_name": "chat"})
    pools = [{"name": "v2", "served_names": ["chat"]}, {"name": "embed", "served_names": ["embed"]}]
    status = GetClusterResponse(pools=[*pools, {"name": "left", "served_names": ["left"]}])
    monkeypatch.setattr(local_cluster, "probe", lambda *_: "")
    monkeypatch.setattr(type(cluster), "_status", lambda _: replies.cluster(status))
    for pool, is_ready in [("embed", False), ("v2", True)]:
        status.workers.add(pool=pool, state=WORKER_STATE_READY)
        assert cluster.is_ready() == is_ready


@pytest.mark.slow
def test_three_models_start_without_a_refusal_and_the_example_uses_them(
    tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("SHOAL_TLS", "true")  # for another cluster; it must not keep this one from starting
    models = [str(each) for each in (fetch_embedder(MINILM), tiny_model, fetch_embedder(MS_MARCO))]
    flags = [f"--model={each}" for each in models] + ["--served-model-name=embed", "--served-model-name=chat"]
    with (tmp_path / "log").open("w") as log, up(*flags, "--admin-key=k", stderr=log) as cluster:
        assert f"serving embed, chat, {models[2]}\n" in cluster.banner
        monkeypatch.delenv("SHOAL_TLS")
        with Admin(cluster.admin_address, admin_key="k") as admin:
            states = {each.pool: each.state for each in admin.get_cluster().workers}
        assert states == dict.fromkeys(models, "ready")
        monkeypatch.setenv("SHOAL_ADDRESS", cluster.address)
        monkeypatch.setattr(sys, "argv", ["retrieve_and_answer.py"])
        runpy.run_path("examples/retrieve_and_answer.py", run_name="__main__")
    best, _, _, *answer = capsys.readouterr().out.splitlines()
    assert ("pier 4" in best, any(answer)) == (True, True)
    assert "refus" not in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="the suggested command is curl's")
def test_a_cluster_of_one_embedder_suggests_a_command_that_embeds(tmp_path):
    with up("--model", make_embedder(tmp_path / "embedder"), "--api-key", "secret") as cluster:
        suggested = shlex.split(cluster.banner.splitlines()[-1].replace("YOUR_KEY", "secret"))
        answer = json.loads(subprocess.check_output([*suggested, "--silent", "--noproxy", "*"]))
    assert len(answer["data"]) == 1
