"""A quantized matrix on a torch device, in about as many bytes as its file has.

Codes of 8 bits are a byte each, in order. Narrower ones lie in one or two planes, each of 4, 2 or 1 bits: a
row of 6-bit codes is a plane of their low 4 bits, and then one of their high 2.

A plane is a series of runs, and a run is LANES words of 16 bits. The lowest field of word n belongs to the
run's input n, its next field to input n + LANES, and so on. That is the order in which tensor cores deal
weights to their threads, so a thread loads whole words and decodes two weights with each instruction.

Decoding never waits for the device, so a CUDA graph can capture it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.checkpoint.quantized_matrix import BLOCK, Coding, GroupValues, QuantizedMatrix
from shoal.checkpoint.tensors import BFLOAT16, Tensor

LANES = 16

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
    is_scattered: bool  # whether a group's inputs are not neighbours

    def decode(self, rows: Rows) -> torch.Tensor:
        """These rows in float32, with the same bits as QuantizedMatrix.dequantize gives."""
        weights = self._levels_of(_unpack_bits(self.codes[rows], self.coding.bits, self.shape[1]))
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
        is_scattered=matrix.input_groups is not None,
    )


def as_torch(values: Tensor) -> torch.Tensor:
    """Shares the array's memory."""
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if values.dtype == BFLOAT16 else tensor


def plane_widths(bits: int) -> tuple[int, int]:
    """The bits that a code has in the first plane, and in the second."""
    low = 1 << bits.bit_length() - 1
    return low, bits - low


def plane_bytes(inputs: int, width: int) -> int:
    """Of one row, which is padded to whole runs."""
    return -(-inputs * width // (16 * LANES)) * 2 * LANES


def _pack_bits(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    low, high = plane_widths(bits)
    if not high:
        return _pack_plane(codes, low)
    return np.concatenate(
        [_pack_plane(codes & np.uint8((1 << low) - 1), low), _pack_plane(codes >> np.uint8(low), high)], 1
    )


def _pack_plane(fields: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    rows, inputs = fields.shape
    padded = np.zeros((rows, plane_bytes(inputs, width) * 8 // width), np.uint8)
    padded[:, :inputs] = fields
    if width == 8:
        return padded
    runs = padded.reshape(rows, -1, 16 // width, LANES)
    words = runs[:, :, 0].astype(np.uint16)
    for field in range(1, 16 // width):
        words |= runs[:, :, field].astype(np.uint16) << field * width
    return words.reshape(rows, -1).view(np.uint8)


def _unpack_bits(packed: torch.Tensor, bits: int, inputs: int) -> torch.Tensor:
    """An integer for each code."""
    if bits == 8:
        return packed[:, :inputs]
    (low, high), words = plane_widths(bits), packed.view(torch.int16)
    edge = plane_bytes(inputs, low) // words.itemsize
    codes = _unpack_plane(words[:, :edge], low)[:, :inputs]
    return codes | _unpack_plane(words[:, edge:], high)[:, :inputs] << low if high else codes


def _unpack_plane(words: torch.Tensor, width: int) -> torch.Tensor:
    shifts = torch.arange(0, 16, width, dtype=words.dtype, device=words.device)[:, None]
    return (torch.unflatten(words, 1, (-1, 1, LANES)) >> shifts).flatten(1).bitwise_and_((1 << width) - 1)
