"""Takes weights to the device, all in the type that the model computes in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from shoal.checkpoint.quantized_matrix import Weight
from shoal.checkpoint.tensors import Tensor
from shoal.common.errors import SetupError
from shoal.worker.kernels.reference.weights import Linear, TorchStore
from shoal.worker.kernels.triton.jit import pieces

# torch's allocator would lose a tenth of the memory around matrices as small as experts, so they share slabs.
_SMALL = 1 << 23
_PER_SLAB = 32
_ALIGNMENT = 128  # in values


@contextmanager
def room_for(what: str, place: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{place} has no room for {what}; lower --kv-cache-tokens or --max-step-tokens, or see whether"
            " another process uses the card"
        ) from None


class DeviceStore:
    def __init__(self, place: torch.device, dtype: torch.dtype) -> None:
        self._host = TorchStore(torch.device("cpu"))
        self._slab = torch.empty(0, dtype=dtype, device=place)  # what is left of the last one

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None, gated: bool) -> Linear:
        found = self._host.matrix(parts, bias)
        return Linear(self._copy(found.weight), None if found.bias is None else self._copy(found.bias))

    def vector(self, values: Tensor) -> torch.Tensor:
        with room_for("the weights", self._slab.device):
            return self._host.vector(values).to(self._slab.device).contiguous()

    def _copy(self, values: torch.Tensor) -> torch.Tensor:
        size = pieces(values.numel(), _ALIGNMENT) * _ALIGNMENT
        with room_for("the weights", self._slab.device):
            if size > _SMALL:
                return self._slab.new_empty(values.shape).copy_(values)
            if size > len(self._slab):
                self._slab = self._slab.new_empty(size * _PER_SLAB)
        taken, self._slab = self._slab[: values.numel()], self._slab[size:]
        return taken.view(values.shape).copy_(values)
