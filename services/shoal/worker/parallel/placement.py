"""Chooses between one device and several, and gives each rank its own."""

import sys
from collections.abc import Callable
from dataclasses import replace

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.models.spec import ModelSpec
from shoal.worker.host.gpus import count_gpus
from shoal.worker.host.threads import thread_count
from shoal.worker.parallel.sharding import require_divisible
from shoal.worker.runner.backends import choose_device
from shoal.worker.runner.device import Device


def open_device(
    spec: ModelSpec, settings: WorkerSettings, on_lost_rank: Callable[[str], None] | None = None
) -> Device:
    if settings.tensor_parallel == 1:
        return Device(spec, settings)
    require_divisible(spec, settings.tensor_parallel)
    rank_settings = place_ranks(settings)

    from shoal.worker.parallel.leader import Leader  # Imported late, since they import torch.
    from shoal.worker.parallel.ranks import Ranks

    return Leader(spec, Ranks(rank_settings, on_lost_rank))


def open_first_device(spec: ModelSpec, settings: WorkerSettings) -> Device:
    """Rank 0's device without the other ranks. It has the sizes of `open_device`'s, but cannot run a step."""
    if settings.tensor_parallel == 1:
        return Device(spec, settings)
    require_divisible(spec, settings.tensor_parallel)
    first, *_ = place_ranks(settings)

    from shoal.worker.parallel.shard import Shard

    return Shard(spec, 0, first)


def place_ranks(settings: WorkerSettings) -> list[WorkerSettings]:
    """Each rank's settings: consecutive GPUs from `--device` on, and an equal share of the threads."""
    count, flag = settings.tensor_parallel, f"--tensor-parallel {settings.tensor_parallel}"
    if sys.platform != "linux":
        raise SetupError(f"{flag} needs Linux")
    if settings.backend == "cpu":
        raise SetupError(f"--backend cpu cannot run with {flag}; use --backend reference, or more workers")
    if settings.deterministic:
        raise SetupError(
            f"--deterministic cannot run with {flag}: the order in which ranks add their sums depends on the"
            " size of the step; use more workers"
        )
    own = replace(settings, threads=max(1, thread_count(settings) // count))
    if (device := choose_device(settings)) == "cpu":
        return count * [replace(own, device=device, backend=settings.backend.replace("auto", "reference"))]
    first, found = int(device.removeprefix("cuda:")), count_gpus()
    if first + count > found:
        raise SetupError(
            f"{flag} needs cuda:{first} to cuda:{first + count - 1}, but torch finds {found} GPU(s)"
        )
    return [replace(own, device=f"cuda:{first + rank}") for rank in range(count)]
