"""The check before a worker joins, with faults planted in a copy of its source."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.start_up import CheckedStart
from shoal.worker.kernels.cpu.attention_layers import AttentionLayers
from tests.checkpoints import make_checkpoint
from tests.cluster.test_metrics import get
from tests.harness import free_address
from tests.worker.doctor import planting
from tests.worker.doctor.planting import needs_triton, plant
from tests.worker.models.driving import greedy, open_runner

pytestmark = pytest.mark.slow

TRITON = {"backend": "triton", "device": os.environ["TEST_DEVICE"], "threads": 1, "kv_cache_tokens": 256}
PROMPT = [5, 17, 200]
_PROJECT_UP = "    def project_up(self, x: Tensor, mlp: MlpWeights[Linear]) -> Tensor:\n"
WRONG_WHEN_TUNED = (
    "operations.py",
    _PROJECT_UP,
    _PROJECT_UP + "        x = x * (1 + self._state.options.tuned)\n",
)


@pytest.fixture
def folder(tmp_path):
    return make_checkpoint(tmp_path / "model", dtype=torch.float32, num_hidden_layers=1)


@pytest.fixture
def plant_for_checks(tmp_path, monkeypatch):
    """Only the process that runs the checks gets the faults."""
    return lambda *faults: monkeypatch.setenv("PYTHONPATH", plant(tmp_path, *faults)["PYTHONPATH"])


def test_the_cpu_back_end_is_checked_without_torch(folder):
    program = f"""
import pathlib, sys
from shoal.common.settings import WorkerSettings
from shoal.worker.doctor.start_up import CheckedStart
settings = WorkerSettings(device="cpu", threads=1, kv_cache_dtype="fp8", kv_cache_tokens=256)
CheckedStart(settings).open_runner(pathlib.Path({str(folder)!r}), False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_wrong_cpu_kernels_stop_the_worker(folder, monkeypatch):
    monkeypatch.setattr(AttentionLayers, "_angles", lambda self, *_: self._buffers.new(0))  # No rope turns.
    with pytest.raises(SetupError, match=r"off by .*shoal doctor.*--backend reference"):
        CheckedStart(WorkerSettings(device="cpu", threads=1)).open_runner(folder, False)


@needs_triton
@pytest.mark.parametrize(
    ("fault", "part", "flags"),
    [
        (planting.REPLAYS_DO_NOTHING, "graphs", {}),
        pytest.param(WRONG_WHEN_TUNED, "tuning", {"quantize": "int8"}, marks=pytest.mark.gpu),
    ],
)
def test_only_the_part_that_gives_wrong_numbers_is_turned_off(
    folder, plant_for_checks, caplog, fault, part, flags
):
    plant_for_checks(fault)
    start = CheckedStart(WorkerSettings(**TRITON | flags))
    with caplog.at_level(logging.WARNING):
        assert start.open_runner(folder, False).description.endswith(f", no {part})")
    assert start.failed_parts() == {"graphs": False, "tuning": False, part: True}
    assert f"SERVING WITHOUT {part.upper()}," in caplog.text


@needs_triton
def test_a_fault_in_the_plainest_form_stops_the_worker(folder, plant_for_checks):
    plant_for_checks(planting.NORM_IGNORES_ITS_SCALE)
    with pytest.raises(SetupError, match=r"check failed \(tiny model: off by.*doctor.*--backend reference"):
        CheckedStart(WorkerSettings(**TRITON, no_tuning=True)).open_runner(folder, False)


@needs_triton
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.gpu)])
def test_a_worker_that_cannot_record_its_model_serves_without_graphs(
    start_cluster, make_tiny_model, tmp_path, ranks
):
    if TRITON["device"] != "cpu" and torch.cuda.device_count() < ranks:
        pytest.skip("it needs two cards")
    model, metrics = (
        make_tiny_model(tmp_path / "model", dtype=torch.float32, num_hidden_layers=1),
        free_address(),
    )
    cluster = start_cluster(workers=0, model=model)
    cluster.env = plant(tmp_path, planting.LARGE_MODELS_CANNOT_BE_RECORDED)
    ports = {
        "metrics_listen": metrics,
        "worker_listen": free_address(),
    }  # Its first life must let go of both.
    worker = cluster.add_worker(**TRITON, **ports, tensor_parallel=ranks)
    found = cluster.wait_ready().client.generate(PROMPT, max_tokens=2, temperature=0).completions[0].token_ids
    assert list(found) == greedy(open_runner(model, "reference"), PROMPT, 2)
    assert cluster.status().workers[0].device.endswith(", no graphs)")
    assert "starting again without graphs" in worker.log
    lines = get(metrics, "/metrics")[1].splitlines()
    assert 'shoal_worker_turned_off{part="graphs"} 1.0' in lines
    assert 'shoal_worker_turned_off{part="tuning"} 0.0' in lines
    assert 'shoal_gpu_steps_total{launch="graph"} 0.0' in lines
    assert 'shoal_gpu_steps_total{launch="kernels"} 3.0' in lines  # the worker's own first step, and two more
