"""Reads a GGUF tensor as the parameter that it was made from, by undoing what llama.cpp's converter did."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.gguf.block_types import BLOCK_TYPES
from shoal.checkpoint.gguf.header import GgufTensor
from shoal.checkpoint.quantized_matrix import GroupValues, QuantizedMatrix, Weight, as_tensor
from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.checkpoint.tensors import FLOAT32, Tensor, widen


class Transposition(NamedTuple):
    """From `start` on, a file orders an axis as [any, outer, inner, unit], where Shoal has `inner` first."""

    outer: int
    inner: int
    unit: int = 1
    start: int = 0

    def order(self, length: int) -> NDArray[np.int32]:
        """For each place along the axis, the place that the file has it in."""
        places = np.arange(length, dtype=np.int32)
        moved = places[self.start :].reshape(-1, self.outer, self.inner, self.unit).swapaxes(1, 2)
        return np.concatenate([places[: self.start], moved.ravel()])


@dataclass(frozen=True)
class Conversion:
    """What the converter did to one parameter."""

    rows: Transposition | None = None
    columns: Transposition | None = None
    added: float = 0  # GGUF stores a norm's whole scale, such as Gemma's 1 + w, and the decoder wants w.
    exponentiated: bool = False  # whether the file has -exp(x) for each value x

    def undo(self, kind: str, stored: Tensor) -> Weight:
        if stored.ndim > 1:  # Rows are moved while they are still a few bytes each.
            weight = _decode(kind, stored[self.rows.order(len(stored))] if self.rows else stored)
            return _take_columns(weight, self.columns.order(weight.shape[1])) if self.columns else weight
        values = as_tensor(_decode(kind, stored))
        if self.rows:
            values = values[self.rows.order(len(values))]
        if self.exponentiated:
            if not (widen(values) < 0).all():
                raise ValueError("must hold only negative numbers")
            return np.log(-widen(values))
        return widen(values) - self.added if self.added else values


def converted_back(tensor: GgufTensor, conversion: Conversion) -> StoredTensor | EncodedTensor:
    block, size = BLOCK_TYPES.get(tensor.type), tensor.stored.size
    if not block and conversion == Conversion():
        return tensor.stored
    if block:
        size = block.loaded_size(math.prod(tensor.shape), keeps_factors=not conversion.columns)
    return EncodedTensor(
        name=tensor.stored.name,
        dtype=f"GGUF {tensor.type}",
        format=tensor.type,
        shape=tensor.shape,
        sources=(tensor.stored,),
        decode=partial(conversion.undo, tensor.type),
        loaded_size=size,
        is_quantized=bool(block) and len(tensor.shape) == 2,
    )


def joined_latent_up(keys: GgufTensor, values: GgufTensor) -> EncodedTensor:
    """The matrix that expands a latent, from [heads, rank, key size] and [heads, value size, rank].

    The result is in floats. The keys' part is quantized along its other axis, and back ends widen it anyway.
    """
    (heads, rank, key_size), value_size = keys.shape, values.shape[1]
    shape = heads * (key_size + value_size), rank
    return EncodedTensor(
        name=keys.stored.name,
        dtype=f"GGUF {keys.type} and {values.type}",
        format=values.type,
        shape=shape,
        sources=(keys.stored, values.stored),
        decode=partial(_join_heads, keys.type, values.type),
        loaded_size=math.prod(shape) * FLOAT32.itemsize,
        is_quantized=False,
    )


def _join_heads(keys_type: str, values_type: str, keys: Tensor, values: Tensor) -> Tensor:
    keys, values = widen(as_tensor(_decode(keys_type, keys))), widen(as_tensor(_decode(values_type, values)))
    return np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, values.shape[-1])


def _decode(kind: str, stored: Tensor) -> Weight:
    """Only a matrix stays quantized."""
    if kind not in BLOCK_TYPES:
        return stored
    matrix = BLOCK_TYPES[kind].decode(stored.reshape(-1, stored.shape[-1]))
    return matrix if stored.ndim == 2 else matrix.dequantize().reshape(*stored.shape[:-1], -1)


def _take_columns(weight: Weight, order: NDArray[np.int32]) -> Weight:
    """Reorders the columns without any rounding. Where groups move whole, their scales move with them."""
    if not isinstance(weight, QuantizedMatrix):
        return weight.take(order, 1)
    codes, size = weight.codes.take(order, 1), weight.group_size
    groups = (order // size).reshape(-1, size)
    if (groups != groups[:, :1]).any():
        return replace(weight, codes=codes, input_groups=groups.ravel())

    def moved(numbers: GroupValues) -> GroupValues:
        # The groups of a K-quant's block go to different places, so each takes the block's factor along.
        values = numbers.values if numbers.factors is None else numbers.widen(size)
        return GroupValues(values.take(groups[:, 0], 1))

    offsets = weight.offsets and moved(weight.offsets)
    return replace(weight, codes=codes, scales=moved(weight.scales), offsets=offsets)
