"""A card that is present and cannot be used. The driver is a library of a few lines, built here."""

import ctypes
import subprocess
import sys

import pytest
import torch

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.host import gpus
from shoal.worker.runner import backends
from tests.cli.processes import up

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's driver is for Linux")

DRIVER = """
int version = 13000, failure = 0;
int cuDriverGetVersion(int *found) { *found = version; return 0; }
int cuInit(unsigned flags) { return failure; }
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
"""


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return folder


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The root of a machine with a card on its bus, and no driver."""
    card = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    card.mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_driver", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return tmp_path


@pytest.fixture
def install_driver(machine, driver_folder, monkeypatch):
    def install(version=13000, failure=0, torch_cuda="13.0"):
        library = ctypes.CDLL(str(driver_folder / "libcuda.so.1"))
        ctypes.c_int.in_dll(library, "version").value = version
        ctypes.c_int.in_dll(library, "failure").value = failure
        monkeypatch.setattr(gpus, "_driver", lambda: library)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)

    return install


@pytest.fixture
def show_card(install_driver, monkeypatch):
    def show(capability):
        install_driver()
        answers = {"is_available": True, "device_count": 1, "get_device_name": "card"}
        answers |= {"get_device_capability": capability, "get_arch_list": ["sm_75", "sm_90a", "compute_120"]}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return show


def test_a_missing_driver_is_told_from_a_missing_library(machine):
    assert "driver is not installed" in gpus.gpu_warning("auto", "auto", machine)
    (machine / "dev").mkdir()
    (machine / "dev/nvidia0").touch()
    assert "LD_LIBRARY_PATH" in gpus.gpu_warning("auto", "auto", machine)


@pytest.mark.parametrize(
    ("installed", "cause"),
    [
        ({"torch_cuda": None}, "is not built for CUDA"),
        ({"version": 12040}, "the driver supports CUDA up to 12.4, and torch is built for 13.0"),
        ({"failure": 803}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)"),
        ({"version": 12020, "torch_cuda": "12.8"}, "torch cannot start CUDA"),
    ],
)
def test_the_warning_names_the_cause(machine, install_driver, installed, cause):
    install_driver(**installed)
    assert cause in gpus.gpu_warning("auto", "auto", machine)
    with pytest.raises(SetupError) as refusal:
        backends.choose_device(WorkerSettings(device="cuda"))
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("capability", "variables", "backend", "cause"),
    [
        ((7, 0), {}, "cpu", "too old for this build of torch"),
        ((7, 5), {}, "reference", "an Ampere card or later"),
        ((9, 0), {"CC": "no-such-compiler"}, "reference", "needs a C compiler"),
    ],
)
def test_a_card_that_torch_lists_may_still_be_of_little_use(
    machine, show_card, monkeypatch, capability, variables, backend, cause
):
    show_card(capability)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cause in gpus.gpu_warning("auto", "auto", machine)
    assert backends.choose_backend(WorkerSettings()) == backend
    with pytest.raises(SetupError, match=f"--dtype is only for the triton back end.*{cause}"):
        backends.choose_backend(WorkerSettings(dtype="float16"))


def test_a_healthy_card_gets_no_warning(machine, show_card):
    show_card((9, 0))
    assert gpus.gpu_warning("auto", "auto", machine) is None
    assert backends.choose_backend(WorkerSettings()) == "triton"


def test_a_user_who_chose_the_cpu_or_has_no_card_gets_no_warning(machine, monkeypatch):
    assert gpus.gpu_warning("cpu", "auto", machine) is None
    assert gpus.gpu_warning("auto", "cpu", machine) is None
    assert gpus.gpu_warning("auto", "auto", machine / "empty") is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.gpu_warning("auto", "auto", machine) is None


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.cuda), reason="a CUDA build of torch would call into the driver")
def test_up_and_its_worker_both_warn(driver_folder, tiny_model, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver_folder))
    with (tmp_path / "log").open("w") as log, up("--model", tiny_model, stderr=log) as cluster:
        assert cluster.process.stdout.readline() == "\n"
        assert cluster.process.stdout.readline().startswith("warning: THE GPU IS NOT USED")
    assert "is not built for CUDA" in (tmp_path / "log").read_text()
