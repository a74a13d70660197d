"""The sums between ranks, around the kernels of any back end whose rows are torch tensors.

Nothing here waits for the device or depends on a step's values, so a CUDA graph can capture all of it.
"""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
from torch import Tensor, distributed

from shoal.worker.kernels.interface import Kernels, Mixture, Model, Rows
from shoal.worker.parallel.slices import Share

# torch 2.13 renames it.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


def join_group(meeting: int, rank: int, ranks: int, device: str, seconds: float) -> None:
    """`meeting` is a nameless file that the ranks have inherited, so nobody else can come to it."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo", NCCL_RAS_ENABLE="0")
    gpu = None if device == "cpu" else torch.device(device)
    if gpu:
        torch.cuda.set_device(gpu)
    distributed.init_process_group(
        "nccl" if gpu else "gloo",
        store=distributed.FileStore(f"/proc/self/fd/{meeting}", ranks),  # type: ignore[attr-defined]
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=seconds),
        device_id=gpu,
    )
    # NCCL connects and allocates on first use, which must precede a capture and the sizing of the cache.
    probe = torch.zeros(1, 1, device=device)
    distributed.all_reduce(probe)
    _gather(probe, ranks).cpu()


@dataclass(frozen=True)
class JoinedModel:
    """A rank's narrow decoder, which gives the whole model's logits when all ranks run it together."""

    decoder: Model[Any, Any]
    share: Share

    def forward(self, kernels: Kernels[Any, Any, Rows]) -> Rows:
        share = self.share
        own = self.decoder.forward(_Summing(cast(Kernels[Any, Any, Tensor], kernels), share.rank))
        return cast(
            Rows, _gather(own[:, : share.tokens], share.ranks)[:, : share.whole.vocab_size].contiguous()
        )


class _Summing:
    """Each rank adds its own term to the residual, which only rank 0 carries over.

    The sum waits for the norm that next reads it, so that shared and chosen experts need one between them.
    """

    def __init__(self, kernels: Kernels[Any, Any, Tensor], rank: int) -> None:
        self._kernels, self._rank = kernels, rank
        self._partial = False
        self.project, self.project_gated = kernels.project, kernels.project_gated
        self.rotate_and_store, self.attend = kernels.rotate_and_store, kernels.attend
        self.keep_logit_rows = kernels.keep_logit_rows

    def embed(self, table: Any) -> Tensor:
        self._partial = True
        return self._kernels.embed(table)

    def norm(self, x: Tensor, scale: Any) -> Tensor:
        if self._partial and len(x):
            distributed.all_reduce(x)
        self._partial = False
        return self._kernels.norm(x, scale)

    def project_onto(self, x: Tensor, matrix: Any, residual: Tensor) -> Tensor:
        return self._kernels.project_onto(x, matrix, self._term(residual))

    def mix_onto(self, x: Tensor, mixture: Mixture[Any, Any], residual: Tensor) -> Tensor:
        return self._kernels.mix_onto(x, mixture, self._term(residual))

    def _term(self, residual: Tensor) -> Tensor:
        if self._rank and not self._partial:
            residual.zero_()
        self._partial = True
        return residual


def _gather(columns: Tensor, ranks: int) -> Tensor:
    """[rows, width] from each rank becomes [rows, ranks * width]."""
    stacked = columns.new_empty((ranks, *columns.shape))
    if len(columns):
        _all_gather(stacked.flatten(0, 1), columns.contiguous())
    return stacked.transpose(0, 1).flatten(1)
