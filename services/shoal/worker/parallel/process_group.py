"""Joins a rank to the others in torch.distributed, which carries a step's collectives."""

import os
from datetime import timedelta

import torch
from torch import distributed

from shoal.common.settings import WorkerSettings

# NCCL chooses its algorithm by a message's size, and this much is large to it.
_LARGEST_PROBE_BYTES = 64 << 20


def join_group(rendezvous: int, rank: int, settings: WorkerSettings, seconds: float) -> None:
    """`rendezvous` is a nameless file that the ranks have inherited, so no other process can join."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo", NCCL_RAS_ENABLE="0")
    # By default NCCL allocates an algorithm's buffers on its first use, when the cache may have the memory.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    ranks, device = settings.tensor_parallel, settings.device
    gpu = None if device == "cpu" else torch.device(device)
    if gpu:
        torch.cuda.set_device(gpu)
    distributed.init_process_group(
        "nccl" if gpu else "gloo",
        store=distributed.FileStore(f"/proc/self/fd/{rendezvous}", ranks),  # type: ignore[attr-defined]
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=seconds),
        device_id=gpu,
    )
    _probe_collectives(device, ranks, _LARGEST_PROBE_BYTES if gpu else 64)
    if gpu:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _probe_collectives(device: str, ranks: int, most_bytes: int) -> None:
    """Runs each collective at each size, so that NCCL has loaded and allocated all that a step will need.

    That must precede a capture, and the sizing of the cache.
    """
    count = 1
    while count * torch.float32.itemsize <= most_bytes:
        probe = torch.zeros(count, device=device)
        distributed.all_reduce(probe)
        distributed.broadcast(probe, 0)
        own = probe[: max(1, count // ranks)]
        distributed.all_gather([torch.empty_like(own) for _ in range(ranks)], own)
        count *= 4
