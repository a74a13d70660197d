"""`shoal doctor` as a user runs it: on this machine, and with faults planted in a copy of the kernels."""

import json
import os
import subprocess

import pytest

from tests.cli.processes import SHOAL
from tests.worker.doctor import planting
from tests.worker.doctor.planting import needs_triton, plant

pytestmark = pytest.mark.slow

TRITON = "--backend", "triton", "--device", os.environ["TEST_DEVICE"]
SECRETS = {"SHOAL_CLUSTER_KEY": "secret-1", "SHOAL_API_KEY": "secret-2", "HF_TOKEN": "secret-3"}


def doctor(*flags, **variables):
    command = [*SHOAL, "doctor", "--threads", "1", *flags]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def failures(result):
    assert result.returncode == 1, result.stderr
    report = json.loads(result.stdout)
    assert not report["healthy"]
    return {each["name"]: each for each in report["checks"] if each["status"] != "ok"}, report["advice"]


def test_this_machine_is_healthy_and_its_report_holds_no_secret(tmp_path):
    for name in ("transformers", "tokenizers", "huggingface_hub"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('doctor must not need this')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = doctor("--device", "cpu", "--json", PYTHONPATH=path, **SECRETS)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert {each["status"] for each in report["checks"]} == {"ok"}
    machine = report["machine"]
    assert {"Driver", "torch", "Triton", "Compiler", "Memory"} <= set(machine)
    assert machine["Back end"].startswith(f"cpu ({machine['Instructions'].split()[0]}, ")
    assert "secret" not in result.stdout + result.stderr


def test_flags_that_no_worker_could_start_with_get_a_report_too():
    result = doctor("--device", "cpu", "--no-graphs")
    assert result.returncode == 1
    assert result.stdout.startswith("Shoal ")
    assert "A worker cannot start: --no-graphs is only for the triton back end" in result.stdout


@needs_triton
def test_faults_in_kernels_fail_exactly_the_checks_that_use_them(tmp_path):
    slightly_wrong = "rowwise.py", "1.5957691216057308 * (", "1.4 * ("  # in GELU
    wild_load = (
        "sampling/sampler.py",
        "tl.load(record + draws.TOP_K)",
        "tl.load(record + draws.TOP_K + (1 << 44))",
    )
    words = "norm", "SiLU", "GELU", "sampler"
    failed, advice = failures(doctor(*words, *TRITON, "--json", **plant(tmp_path, slightly_wrong, wild_load)))
    assert set(failed) == {"MLP with GELU", "sampler"}
    assert failed["MLP with GELU"]["status"] == "wrong"
    assert failed["sampler"]["status"] in ("crashed", "error")  # the interpreter's end, and a card's
    assert "sampler" in failed["sampler"]["trace"]
    assert "--backend reference" in advice[0]


@needs_triton
def test_a_fault_of_the_graphs_gets_the_flag_that_avoids_it(tmp_path):
    failed, advice = failures(
        doctor("tiny model", *TRITON, "--json", **plant(tmp_path, planting.REPLAYS_DO_NOTHING))
    )
    assert set(failed) == {"tiny model in graphs"}
    assert advice[0].startswith("Start workers with --no-graphs,")


@needs_triton
@pytest.mark.gpu
@pytest.mark.timeout(1200)  # for the interpreter, or a card's first compiling
def test_the_triton_back_end_is_healthy_and_deterministic():
    result = doctor(*TRITON, "--deterministic")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the same bits" in result.stdout
