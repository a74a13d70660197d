"""Joins a rank to the others in torch.distributed, which carries the all-reduce and the all-gather."""

import os
from datetime import timedelta

import torch
from torch import distributed

from shoal.common.settings import WorkerSettings


def join_group(rendezvous: int, rank: int, settings: WorkerSettings, seconds: float) -> None:
    """`rendezvous` is a nameless file that the ranks have inherited, so no other process can join."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo", NCCL_RAS_ENABLE="0")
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
    # NCCL connects and allocates on first use, which must precede a capture and the sizing of the cache.
    probe = torch.zeros(1, 1, device=device)
    distributed.all_reduce(probe)
    distributed.all_gather([torch.empty_like(probe) for _ in range(ranks)], probe)
    probe.cpu()
