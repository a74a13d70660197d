"""A quantized matrix on a torch device, in about as many bytes as its file has.

A row's codes are a stream of bits: input n's code starts at bit n * bits, and a byte's low bits come first.
Decoding never waits for the device, so a CUDA graph can capture it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.checkpoint.quantized_matrix import BLOCK, Coding, GroupValues, QuantizedMatrix
from shoal.checkpoint.tensors import BFLOAT16, Tensor

Rows = slice | torch.Tensor


@dataclass(frozen=True)
class DeviceGroupValues:
    """GroupValues, on the device."""

    values: torch.Tensor  # [outputs, groups]
    factors: torch.Tensor | None  # [outputs, blocks]

    def widen(self, rows: Rows, group_size: int) -> torch.Tensor:
        values = self.values[rows].float()
        if self.factors is None:
            return values
        by_group = self.factors[rows][:, :, None].expand(-1, -1, BLOCK // group_size).flatten(1)
        return values * by_group[:, : values.shape[1]]


@dataclass(frozen=True, kw_only=True)
class PackedCodes:
    shape: tuple[int, ...]  # [outputs, inputs]
    codes: torch.Tensor  # [outputs, bytes]
    coding: Coding
    levels: torch.Tensor  # of the coding
    group_size: int
    scales: DeviceGroupValues
    offsets: DeviceGroupValues | None
    input_groups: torch.Tensor | None  # each input's group, unless the groups are equal runs of inputs

    def decode(self, rows: Rows) -> torch.Tensor:
        """These rows in float32, with the same bits as QuantizedMatrix.dequantize gives."""
        weights = self._levels_of(_unpack_bits(self.codes[rows], self.coding.bits)[:, : self.shape[1]])
        for numbers, apply in ((self.scales, torch.Tensor.mul_), (self.offsets, torch.Tensor.add_)):
            if numbers is None:
                continue
            by_group = numbers.widen(rows, self.group_size)
            if self.input_groups is None:
                apply(torch.unflatten(weights, 1, (by_group.shape[1], -1)), by_group[:, :, None])
            else:
                apply(weights, by_group.index_select(1, self.input_groups))
        return weights

    def _levels_of(self, codes: torch.Tensor) -> torch.Tensor:
        if not self.coding.table:  # Subtracting is several times quicker than looking up.
            return codes.float().sub_(self.coding.zero)
        return self.levels.index_select(0, codes.int().flatten()).view(codes.shape)


def pack_codes(matrix: QuantizedMatrix, to_device: Callable[[torch.Tensor], torch.Tensor]) -> PackedCodes:
    def copy(values: Tensor) -> torch.Tensor:
        # The matrix may be a cut of a larger one, which a view would keep in memory.
        return to_device(as_torch(values.copy()))

    def copy_group_values(each: GroupValues) -> DeviceGroupValues:
        return DeviceGroupValues(copy(each.values), None if each.factors is None else copy(each.factors))

    inputs, size = matrix.shape[1], matrix.group_size
    in_equal_runs = matrix.input_groups is None and (inputs % size == 0 or inputs < size)
    return PackedCodes(
        shape=matrix.shape,
        codes=to_device(as_torch(_pack_bits(matrix.codes, matrix.coding.bits))),
        coding=matrix.coding,
        levels=copy(matrix.coding.levels),
        group_size=size,
        scales=copy_group_values(matrix.scales),
        offsets=None if matrix.offsets is None else copy_group_values(matrix.offsets),
        input_groups=None if in_equal_runs else copy(matrix.group_of_each_input()),
    )


def as_torch(values: Tensor) -> torch.Tensor:
    """Shares the array's memory."""
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if values.dtype == BFLOAT16 else tensor


def _run_sizes(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    run_bits = math.lcm(bits, 8)
    return run_bits // bits, run_bits // 8


def _pack_bits(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    run_codes, run_bytes = _run_sizes(bits)
    packed = np.zeros((len(codes), -(-codes.shape[1] // run_codes) * run_bytes), np.uint8)
    for place in range(run_codes):
        (byte, shift), column = divmod(place * bits, 8), codes[:, place::run_codes]
        packed[:, byte::run_bytes][:, : column.shape[1]] |= column << shift
        if shift + bits > 8:
            packed[:, byte + 1 :: run_bytes][:, : column.shape[1]] |= column >> (8 - shift)
    return packed


def _unpack_bits(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each code. A row may end in a few codes of padding."""
    if bits == 8:
        return packed
    (run_codes, run_bytes), columns = _run_sizes(bits), []
    for place in range(run_codes):
        byte, shift = divmod(place * bits, 8)
        column = packed[:, byte::run_bytes] >> shift
        if shift + bits > 8:
            column |= packed[:, byte + 1 :: run_bytes] << (8 - shift)
        columns.append(column)
    return torch.stack(columns, 2).flatten(1).bitwise_and_((1 << bits) - 1)
