"""What a bug report should say of this machine. It names no host, user or key."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from shoal.process.cores import usable_cores
from shoal.worker.host import gpus
from shoal.worker.host.free_memory import free_host_memory

# Variables that change which card, compiler or instructions are used. No other is ever reported.
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_MODULE_LOADING", "CUDA_LAUNCH_BLOCKING", "CC"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"),
)


def describe_host() -> dict[str, str]:
    """All that can be told without running a library that might crash."""
    memory = f"{_gigabytes(free_host_memory())} free of {_gigabytes(psutil.virtual_memory().total)}"
    compiler = gpus.find_compiler()
    headers = "" if gpus.has_python_headers() else "; Python's headers are missing"
    variables = " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ)
    return {
        "Shoal": _version("shoal"),
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Memory": memory,
        "torch": _version("torch"),
        "Triton": _version("triton"),
        "Numba": _version("numba"),
        "Compiler": (_first_line(compiler, "--version") or compiler if compiler else "none") + headers,
        "Variables": variables or "none",
    }


def describe_processor() -> dict[str, str]:
    from shoal.worker.kernels.cpu.integer.kernels import dot_units
    from shoal.worker.kernels.cpu.native.host import CPU_NAME, VECTOR_UNIT

    return {
        "Processor": f"{CPU_NAME}, {usable_cores()} usable cores",
        "Instructions": f"{VECTOR_UNIT} for floats, and {dot_units()[0].name} for quantized weights",
    }


def describe_cards() -> dict[str, str]:
    if not (supported := gpus.driver_cuda_version()):
        return {"Driver": "none", "Card": f"none in use: {gpus.why_no_gpu()}"}
    release = "of an unknown release"
    with suppress(OSError):
        release = Path("/sys/module/nvidia/version").read_text().strip()
    facts = {"Driver": f"{release}, for CUDA up to {supported}"}
    if not (count := gpus.count_gpus()):
        return facts | {"Card": f"none in use: {gpus.why_no_gpu()}"}
    import torch

    for number in range(count):
        card = torch.cuda.get_device_properties(number)
        capability = f"compute capability {card.major}.{card.minor}"
        facts[f"Card {number}"] = f"{card.name}, {capability}, {_gigabytes(card.total_memory)}"
    return facts | {"torch": f"{torch.__version__}, for CUDA {torch.version.cuda}"}


def describe_card_memory(device: str) -> dict[str, str]:
    """Asking takes memory on the card, so only the chosen one is asked."""
    import torch

    free, total = torch.cuda.mem_get_info(device)
    return {"Card's memory": f"{_gigabytes(free)} free of {_gigabytes(total)}, on {device}"}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _first_line(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.partition("\n")[0]
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
