"""Chooses the device and the back end. Only the chosen one is imported: `cpu` runs without torch."""

import ctypes
import re
from typing import Any

from shoal.runtime.errors import SetupError
from shoal.runtime.settings import WorkerSettings
from shoal.worker.kernels.interface import Backend
from shoal.worker.models.config import ModelConfig
from shoal.worker.threads import thread_count


def open_backend(config: ModelConfig, settings: WorkerSettings) -> Backend[Any, Any]:
    device = _choose_device(settings)
    if device == "cpu" and settings.backend != "reference":
        from shoal.worker.kernels.cpu.backend import CpuBackend

        return CpuBackend(config, thread_count(settings))

    from shoal.worker.kernels.reference.backend import ReferenceBackend

    return ReferenceBackend(config, device, thread_count(settings))


def _choose_device(settings: WorkerSettings) -> str:
    device = settings.device
    if device == "auto":
        return "cuda:0" if settings.backend != "cpu" and _count_gpus() else "cpu"
    if device == "cpu":
        return device
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
        raise SetupError(f"--device {device}: use cpu, cuda, cuda:N or auto")
    if settings.backend == "cpu":
        raise SetupError(f"--backend cpu cannot run on --device {device}; use --backend reference")
    number, count = int(match[1] or 0), _count_gpus()
    if number >= count:
        raise SetupError(f"--device {device}: torch finds {count or 'no'} CUDA device(s); use --device cpu")
    return f"cuda:{number}"


def _count_gpus() -> int:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # Without a driver, asking torch would cost seconds and 200 MB for nothing.
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
