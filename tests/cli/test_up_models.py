"""`shoal up` and `shoal tokenizer` with several models, and the example that uses three."""

import asyncio
import json
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest

from shoal.cli.commands.up import local_cluster, placement, planning, supervisor
from shoal.cli.commands.up.measuring import memory_need
from shoal.cli.commands.up.placement import CardMemory, MemoryNeed
from shoal.cli.output.terminal import CommandError
from shoal.client import Admin, replies
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.v1.admin_pb2 import WORKER_STATE_READY, GetClusterResponse
from shoal.worker.host.card_memory import process_bytes
from tests.cli.processes import FREE_PORTS, SHOAL, up
from tests.cli.test_up import ANY_PORTS, plan
from tests.embedders import MINILM, MS_MARCO, fetch_embedder, make_embedder
from tests.gguf_files import write_gguf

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
    assert (generator.most_extra, embedder.most_extra > 0) == (None, True)


def test_a_drafts_weights_count_in_the_form_in_which_they_load(tiny_model, tmp_path):
    def need(**flags):
        return memory_need(WorkerSettings(model=str(tiny_model), **flags)).least

    cuda = process_bytes(with_nccl=False)
    whole, rounded = need() - cuda, need(quantize="int8") - cuda
    assert rounded < whole
    assert need(draft_model=str(tiny_model)) == cuda + 2 * whole
    assert need(draft_model=str(tiny_model), draft_quantize="int8") == cuda + whole + rounded
    assert need(draft_model=str(tiny_model), quantize="int8") == cuda + 2 * rounded
    gguf = str(write_gguf(tiny_model, tmp_path / "draft.gguf", "Q4_0"))
    assert need(draft_model=gguf, quantize="int8") - rounded == need(draft_model=gguf) - whole
    with pytest.raises(SetupError, match=r"^--draft-model: '/no/such' is not a folder"):
        need(draft_model="/no/such")


def test_a_draft_counts_whole_beside_a_split_model_and_not_at_all_beside_an_embedder(tiny_model, tmp_path):
    def draft_bytes(model, **flags):
        worker = WorkerSettings(model=str(model), backend="reference", **flags)
        return memory_need(replace(worker, draft_model=str(tiny_model))).least - memory_need(worker).least

    assert draft_bytes(tiny_model, tensor_parallel=2) == draft_bytes(tiny_model) > 0
    assert draft_bytes(make_embedder(tmp_path / "embedder")) == 0


@pytest.mark.slow
def test_only_the_first_of_several_models_loads_the_draft(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_DRAFT_MODEL", str(tiny_model))
    models = [f"--model={each}" for each in (tiny_model, make_embedder(tmp_path / "embedder"))]
    with (tmp_path / "log").open("w") as log, up(*models, stderr=log):
        logged = (tmp_path / "log").read_text()
    assert logged.count(f"the draft model {tiny_model} has a KV cache") == 1
    assert "no use for" not in logged


@pytest.mark.parametrize("by_variable", [False, True])
def test_the_draft_is_fetched_first_and_reaches_only_the_first_models_workers(
    shoal, cards, monkeypatch, by_variable
):
    cards(0)
    flags = ["--draft-model=small", "--draft-quantize=int4"]
    if by_variable:
        flags = []
        monkeypatch.setenv("SHOAL_DRAFT_MODEL", "small")
        monkeypatch.setenv("SHOAL_DRAFT_QUANTIZE", "int4")
    clusters, launched = [], []
    monkeypatch.setattr(supervisor, "run", lambda cluster, _: clusters.append(cluster))
    result = shoal(
        "up", "--model=chat", "--model=embed", "--revision=v2", "--device=cpu", *flags, *FREE_PORTS
    )
    assert result.returncode == 0

    async def launch(*command, env, **_):
        names = ("MODEL", "REVISION") + ("DRAFT_MODEL", "DRAFT_QUANTIZE") * (command[-1] == "worker")
        launched.append((command[-1], *(env[f"SHOAL_{name}"] for name in names)))
        return mock.Mock(returncode=0, wait=mock.AsyncMock(return_value=0))

    monkeypatch.setattr(asyncio, "create_subprocess_exec", launch)
    asyncio.run(supervisor._fetch_models(clusters[0]))
    for worker in clusters[0].workers:
        asyncio.run(supervisor.Child("worker", worker).run())
    assert launched == [
        *(("fetch", "small", ""), ("fetch", "chat", "v2"), ("fetch", "embed", "")),
        *(("worker", "chat", "v2", "small", "int4"), ("worker", "embed", "", "", "")),
    ]


def test_a_wrong_draft_is_named_before_any_service_starts(tiny_model):
    command = [*SHOAL, "up", *FREE_PORTS, f"--model={tiny_model}", "--draft-model=/no/such", "--device=cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("error: --draft-model: '/no/such' is not a folder or a model hub name")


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
