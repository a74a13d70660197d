"""Takes weights to the device: floats in the type that the model computes in, and codes as they are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from shoal.checkpoint.quantized_matrix import Weight
from shoal.checkpoint.tensors import Tensor
from shoal.common.errors import SetupError
from shoal.worker.kernels.reference.weights import Linear, TorchStore, store_parts
from shoal.worker.kernels.triton.jit import pieces

# torch's allocator would lose a tenth of the memory around matrices as small as experts, so they share slabs.
_SMALL = 1 << 23
_PER_SLAB = 32
_ALIGNMENT = 128  # in the slab's values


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
        stored = store_parts(parts, self._convert, lambda values: self._copy(values, values.dtype))
        return Linear(stored, None if bias is None else self._convert(self._host.vector(bias)))

    def head_matrices(self, heads: Sequence[Tensor]) -> Linear:
        return self.matrix(heads, None, gated=False)

    def vector(self, values: Tensor) -> torch.Tensor:
        with room_for("the weights", self._slab.device):
            return self._host.vector(values).to(self._slab.device).contiguous()

    def _convert(self, values: torch.Tensor) -> torch.Tensor:
        return self._copy(values, self._slab.dtype)

    def _copy(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        size = pieces(values.numel() * dtype.itemsize, _ALIGNMENT * self._slab.itemsize) * _ALIGNMENT
        with room_for("the weights", self._slab.device):
            if size > _SMALL:
                return self._slab.new_empty(values.shape, dtype=dtype).copy_(values)
            if size > len(self._slab):
                self._slab = self._slab.new_empty(size * _PER_SLAB)
        taken, self._slab = self._slab[:size].view(dtype), self._slab[size:]
        return taken[: values.numel()].view(values.shape).copy_(values)
