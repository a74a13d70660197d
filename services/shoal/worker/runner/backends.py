"""Chooses the device and the back end. Only the chosen one is imported: `cpu` runs without torch."""

import os
import re
from dataclasses import replace
from typing import Any

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings, flag_name
from shoal.models.spec import ModelSpec
from shoal.worker.host.gpus import count_gpus, obstacle_to_triton, why_no_gpu
from shoal.worker.host.threads import kernel_cache_folder, thread_count
from shoal.worker.kernels.backend import Backend
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.runner.limits import most_rows

TRITON_CACHE_MANAGER = "shoal.worker.kernels.triton.disk_cache:CheckedCache"
_TRITON_SETTINGS = ("dtype", "no_graphs", "no_tuning")


def with_cache_type(spec: ModelSpec, settings: WorkerSettings, is_quantized: bool) -> WorkerSettings:
    """Gives a quantized model a 16-bit KV cache, unless the settings name a type.

    Where they still name none, the cache has the type that the back end computes in.
    """
    if settings.kv_cache_dtype or not (is_quantized or settings.quantize):
        return settings
    # Triton's products take both operands in the model's type, so a cache of that type is not converted.
    in_bfloat16 = choose_backend(settings) == "triton" and (settings.dtype or spec.dtype) != "float16"
    return replace(settings, kv_cache_dtype="bfloat16" if in_bfloat16 else "float16")


def open_backend(spec: ModelSpec, settings: WorkerSettings) -> Backend[Any, Any]:
    name, device = choose_backend(settings), choose_device(settings)
    cache_type = CacheType.named(settings.kv_cache_dtype) if settings.kv_cache_dtype else None
    if name == "triton":
        return _open_triton(spec, settings, device, cache_type)
    if name == "cpu":
        from shoal.worker.kernels.cpu.backend import CpuBackend

        return CpuBackend(spec, thread_count(settings), cache_type)

    from shoal.worker.kernels.reference.backend import ReferenceBackend

    return ReferenceBackend(spec, device, thread_count(settings), cache_type)


def choose_backend(settings: WorkerSettings) -> str:
    """Refuses the flags that mean nothing to it. `gpu_warning` says why a card does not get `triton`."""
    device, name, why = choose_device(settings), settings.backend, ""
    if name == "auto":
        name = "cpu" if device == "cpu" else "triton"
    if name == "triton" and (obstacle := obstacle_to_triton(device)):
        if settings.backend == "triton":
            raise SetupError(f"--backend triton: {obstacle}")
        name, why = "reference", f": {obstacle}"
    if name != "triton" and (given := [each for each in _TRITON_SETTINGS if getattr(settings, each)]):
        why = f": {why_no_gpu()}" if settings.device == settings.backend == "auto" and not why else why
        raise SetupError(
            f"{flag_name(given[0])} is only for the triton back end, and this worker would use {name}{why}"
        )
    if settings.deterministic and name == "reference":
        raise SetupError(
            f"--deterministic needs the cpu or the triton back end, and this worker would use reference{why}"
        )
    return name


def _open_triton(
    spec: ModelSpec, settings: WorkerSettings, device: str, cache_type: CacheType | None
) -> Backend[Any, Any]:
    os.environ["TRITON_INTERPRET"] = "1" if device == "cpu" else "0"  # Triton reads it as it is imported.
    os.environ.setdefault("TRITON_CACHE_DIR", str(kernel_cache_folder() / "triton"))
    os.environ.setdefault("TRITON_CACHE_MANAGER", TRITON_CACHE_MANAGER)

    from shoal.worker.kernels.triton.backend import TritonBackend
    from shoal.worker.kernels.triton.devices import Cuda, Interpreter
    from shoal.worker.kernels.triton.options import KernelOptions

    rows = most_rows(spec, settings, on_gpu=device != "cpu")
    kernel_device = Interpreter(thread_count(settings)) if device == "cpu" else Cuda(device)
    options = KernelOptions(
        graphs=not settings.no_graphs,
        tuned=not settings.no_tuning,
        deterministic=settings.deterministic,
        dtype=settings.dtype,
    )
    return TritonBackend(spec, kernel_device, rows, options, cache_type, settings.tensor_parallel)


def choose_device(settings: WorkerSettings) -> str:
    device = settings.device
    if device == "auto":
        if settings.backend != "cpu" and count_gpus():
            return "cuda:0"
        if settings.backend == "triton":
            raise SetupError(
                "--backend triton: torch finds no CUDA device; --device cpu interprets it, slowly."
                f" The cause: {why_no_gpu()}"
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
        cause = "" if count else f". The cause: {why_no_gpu()}"
        raise SetupError(
            f"--device {device}: torch finds {count or 'no'} CUDA device(s); use --device cpu{cause}"
        )
    return f"cuda:{number}"
