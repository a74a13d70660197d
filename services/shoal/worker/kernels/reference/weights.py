"""Weights as torch tensors. Quantized ones stay small, and are decoded a slice at a time as they are used."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import cast

import torch

from shoal.checkpoint.quantized_matrix import QuantizedMatrix, Weight, as_tensor, join_rows
from shoal.checkpoint.tensors import Tensor, join, widen
from shoal.worker.kernels.reference.packed_codes import PackedCodes, as_torch, pack_codes

# A matrix is converted to the rows' type this many weights at a time, which bounds the temporary copy.
_FLOAT_SLICE = 1 << 26
_DECODED_SLICE = 1 << 23
_DECODED_SLICE_ON_CPU = 1 << 20  # Decoding passes over a slice several times, so it should stay in the cache.
# The most that decoding holds at once on a GPU. For each weight, that is its code as a byte and as an index,
# its value in float32, and its value in the slice before.
DECODING_BYTES = 16 * _DECODED_SLICE

Part = torch.Tensor | PackedCodes  # [outputs, inputs]


@dataclass(frozen=True)
class Linear:
    parts: Sequence[Part]  # Their outputs are concatenated. Without quantized weights there is only one.
    bias: torch.Tensor | None

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(part, PackedCodes) for part in self.parts)

    @property
    def floats(self) -> torch.Tensor:
        """The whole matrix, if it is not quantized."""
        (weights,) = self.parts
        assert isinstance(weights, torch.Tensor)
        return weights

    def rows(self, numbers: torch.Tensor) -> torch.Tensor:
        """Of a table, which has one part."""
        (table,) = self.parts
        return table.decode(numbers) if isinstance(table, PackedCodes) else table.index_select(0, numbers)

    def slices(self, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """The weights in this type, in runs of outputs. Each run is made only when it is asked for."""
        for part in self.parts:
            outputs, inputs = part.shape
            if isinstance(part, PackedCodes):
                step = max(1, (_DECODED_SLICE_ON_CPU if part.codes.is_cpu else _DECODED_SLICE) // inputs)
                for first in range(0, outputs, step):
                    yield part.decode(slice(first, first + step)).to(dtype)
            else:
                for each in torch.split(part, max(1, _FLOAT_SLICE // inputs)):
                    yield each.to(dtype)


@dataclass(frozen=True)
class TorchStore:
    device: torch.device

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None, gated: bool = False) -> Linear:
        stored = store_parts(parts, self._to_device, self._to_device)
        return Linear(stored, None if bias is None else self.vector(bias))

    def head_matrices(self, heads: Sequence[Tensor]) -> Linear:
        return self.matrix(heads, None)

    def vector(self, values: Tensor) -> torch.Tensor:
        return self._to_device(torch.from_numpy(widen(values)))

    def _to_device(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.device)


def store_parts(
    parts: Sequence[Weight],
    store_floats: Callable[[torch.Tensor], torch.Tensor],
    store_unchanged: Callable[[torch.Tensor], torch.Tensor],
) -> list[Part]:
    """Joins neighbouring parts of one form, so that one product serves them all.

    `store_floats` may change their type as it takes them to the device.
    """
    stored: list[Part] = []
    for form, run in groupby(parts, _form_of):
        if form:
            stored.append(pack_codes(cast(QuantizedMatrix, join_rows(list(run))), store_unchanged))
        else:
            stored.append(store_floats(as_torch(join([as_tensor(part) for part in run]))))
    return stored


def _form_of(part: Weight) -> tuple[object, ...] | None:
    """None for floats."""
    if not isinstance(part, QuantizedMatrix):
        return None
    numbers = [each and (each.values.dtype, each.factors is None) for each in (part.scales, part.offsets)]
    return part.coding, part.group_size, numbers, part.input_groups is None or part.input_groups.tobytes()
