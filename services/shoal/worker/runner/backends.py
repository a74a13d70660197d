"""Chooses the device and the back end. Only the chosen one is imported: `cpu` runs without torch."""

import importlib.util
import logging
import os
import re
from dataclasses import replace
from typing import Any

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.models.spec import ModelSpec
from shoal.worker.host.gpus import count_gpus
from shoal.worker.host.threads import kernel_cache_folder, thread_count
from shoal.worker.kernels.backend import Backend
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.runner.limits import step_limits

log = logging.getLogger(__name__)

TRITON_CACHE_MANAGER = "shoal.worker.kernels.triton.disk_cache:CheckedCache"


def with_cache_type(spec: ModelSpec, settings: WorkerSettings, is_quantized: bool) -> WorkerSettings:
    """Gives a quantized model a 16-bit KV cache, unless the settings name a type.

    Where they still name none, the cache has the type that the back end computes in.
    """
    if settings.kv_cache_dtype or not (is_quantized or settings.quantize):
        return settings
    device = choose_device(settings)
    on_triton = _wants_triton(settings, device) and not _obstacle_to_triton(device)
    # Triton's products take both operands in the model's type, so a cache of that type is not converted.
    return replace(
        settings, kv_cache_dtype="bfloat16" if on_triton and spec.dtype != "float16" else "float16"
    )


def open_backend(spec: ModelSpec, settings: WorkerSettings) -> Backend[Any, Any]:
    device = choose_device(settings)
    cache_type = CacheType.named(settings.kv_cache_dtype) if settings.kv_cache_dtype else None
    if _wants_triton(settings, device):
        os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"  # Triton reads it as it is imported.
        if not (obstacle := _obstacle_to_triton(device)):
            return _open_triton(spec, settings, device, cache_type)
        if settings.backend == "triton":
            raise SetupError(f"--backend triton: {obstacle}")
        log.warning("using the reference back end, which is slow: %s", obstacle)
    if device == "cpu" and settings.backend != "reference":
        from shoal.worker.kernels.cpu.backend import CpuBackend

        return CpuBackend(spec, thread_count(settings), cache_type)

    from shoal.worker.kernels.reference.backend import ReferenceBackend

    return ReferenceBackend(spec, device, thread_count(settings), cache_type)


def _wants_triton(settings: WorkerSettings, device: str) -> bool:
    return settings.backend == "triton" or (settings.backend == "auto" and device != "cpu")


def _obstacle_to_triton(device: str) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed; torch's CUDA build for Linux brings it, as does `pip install triton`"
    import torch

    if device != "cpu" and torch.cuda.get_device_capability(device) < (8, 0):
        return f"the {torch.cuda.get_device_name(device)} has no bfloat16; that takes an Ampere card or later"
    return None


def _open_triton(
    spec: ModelSpec, settings: WorkerSettings, device: str, cache_type: CacheType | None
) -> Backend[Any, Any]:
    os.environ.setdefault("TRITON_CACHE_DIR", str(kernel_cache_folder() / "triton"))
    os.environ.setdefault("TRITON_CACHE_MANAGER", TRITON_CACHE_MANAGER)

    from shoal.worker.kernels.triton.backend import TritonBackend
    from shoal.worker.kernels.triton.devices import Cuda, Interpreter
    from shoal.worker.kernels.triton.options import KernelOptions

    _, most_rows = step_limits(spec, settings, on_gpu=device != "cpu")
    kernel_device = Interpreter(thread_count(settings)) if device == "cpu" else Cuda(device)
    options = KernelOptions(
        graphs=not settings.no_graphs, deterministic=settings.deterministic, dtype=settings.dtype
    )
    return TritonBackend(spec, kernel_device, most_rows, options, cache_type)


def choose_device(settings: WorkerSettings) -> str:
    device = settings.device
    if device == "auto":
        if settings.backend != "cpu" and count_gpus():
            return "cuda:0"
        if settings.backend == "triton":
            raise SetupError(
                "--backend triton: torch finds no CUDA device; --device cpu interprets it, slowly"
            )
        return "cpu"
    if device == "cpu":
        return device
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
        raise SetupError(f"--device {device}: use cpu, cuda, cuda:N or auto")
    if settings.backend == "cpu":
        raise SetupError(f"--backend cpu cannot run on --device {device}; use --backend auto")
    number, count = int(match[1] or 0), count_gpus()
    if number >= count:
        raise SetupError(f"--device {device}: torch finds {count or 'no'} CUDA device(s); use --device cpu")
    return f"cuda:{number}"
