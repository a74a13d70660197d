"""Takes weights to the device: floats in the type that the model computes in, and codes as they are."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from shoal.checkpoint.quantized_matrix import Weight
from shoal.checkpoint.tensors import Tensor
from shoal.common.errors import SetupError
from shoal.worker.kernels.reference.weights import Linear, TorchStore, store_parts
from shoal.worker.kernels.triton.jit import ceil_div

# torch's allocator would lose up to a third of the memory around arrays as small as experts' matrices. So
# arrays of one size share slabs, which have room for a whole number of them.
_SLAB_BYTES = 64 << 20
_MOST_IN_SLAB = 1024
# torch rounds an allocation of at least the first size up to a multiple of the second.
_LEAST_SEGMENT_BYTES, _SEGMENT_BYTES = 10 << 20, 2 << 20
_ALIGNMENT = 256


@contextmanager
def room_for(what: str, place: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{place} has no room for {what}; lower --kv-cache-tokens or --max-step-tokens, raise any"
            " --memory-share, or see whether another process uses the card"
        ) from None


class DeviceStore:
    def __init__(self, place: torch.device, dtype: torch.dtype) -> None:
        self._host = TorchStore(torch.device("cpu"))
        self._place, self._dtype = place, dtype
        # By the size of an array in bytes: how many are stored, and what is left of their last slab.
        self._counts = Counter[int]()
        self._slabs: dict[int, torch.Tensor] = {}
        self._ends: list[torch.Tensor] = []  # What rounding added to slabs serves smaller arrays.

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None, gated: bool) -> Linear:
        stored = store_parts(parts, self._convert, lambda values: self._copy(values, values.dtype))
        return Linear(stored, None if bias is None else self._convert(self._host.vector(bias)))

    def head_matrices(self, heads: Sequence[Tensor]) -> Linear:
        return self.matrix(heads, None, gated=False)

    def vector(self, values: Tensor) -> torch.Tensor:
        with room_for("the weights", self._place):
            return self._host.vector(values).to(self._place).contiguous()

    def _convert(self, values: torch.Tensor) -> torch.Tensor:
        return self._copy(values, self._dtype)

    def _copy(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        size = values.numel() * dtype.itemsize
        taken = self._take(max(1, ceil_div(size, _ALIGNMENT)) * _ALIGNMENT)
        return taken[:size].view(dtype).view(values.shape).copy_(values)

    def _take(self, size: int) -> torch.Tensor:
        if (slab := self._slabs.pop(size, None)) is None:
            slab = self._new_slab(size)
        if len(slab) >= 2 * size:
            self._slabs[size] = slab[size:]
        self._counts[size] += 1
        return slab[:size]

    def _new_slab(self, size: int) -> torch.Tensor:
        if (at := bisect_left(self._ends, size, key=len)) < len(self._ends):
            return self._ends.pop(at)
        needed = size * _slab_count(size, self._counts[size])
        end = -needed % _SEGMENT_BYTES if needed >= _LEAST_SEGMENT_BYTES else 0
        with room_for("the weights", self._place):
            slab = torch.empty(needed + end, dtype=torch.uint8, device=self._place)
        if end:
            insort(self._ends, slab[needed:], key=len)
        return slab[:needed]


def _slab_count(size: int, stored: int) -> int:
    """How many arrays the next slab holds. Slabs grow with their use, as the last may stay nearly empty."""
    most = max(1, min(stored // 8, _SLAB_BYTES // size, _MOST_IN_SLAB))
    return min(range(most, most // 2, -1), key=lambda count: -count * size % _SEGMENT_BYTES / count)
