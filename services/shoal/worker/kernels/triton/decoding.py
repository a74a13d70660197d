"""Decodes a tile of quantized weights inside a kernel. reference/packed_codes.py describes their layout.

A kernel finds a matrix through its descriptor, a row of 64-bit words. So one launch serves many matrices, if
they have the same form: the same sizes, and tensors of the same types.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from shoal.checkpoint import quantized_matrix
from shoal.worker.kernels.reference.packed_codes import PackedCodes
from shoal.worker.kernels.reference.weights import Part
from shoal.worker.kernels.triton.jit import kernel

_BLOCK = tl.constexpr(quantized_matrix.BLOCK)
# A descriptor's words are seven addresses, and the lengths of a row of codes and of a row of scales. The
# addresses of the scales and of the offsets are each followed by that of their factors.
_CODES, _LEVELS, _SCALES, _OFFSETS, _INPUT_GROUPS = map(tl.constexpr, (0, 1, 2, 4, 6))
_ROW_LENGTH, _GROUPS = tl.constexpr(7), tl.constexpr(8)
DESCRIPTOR_WORDS = tl.constexpr(9)

_TYPES = {
    torch.int8: tl.int8,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
}


class Form(NamedTuple):
    """The arguments of `decode_tile` that are fixed when it is compiled."""

    bits: int = 0  # 0 stands for floats, which are in the type that the model computes in
    group_size: int = 0
    scale_type: object = None
    has_scale_factors: bool = False
    offset_type: object = None
    has_offset_factors: bool = False
    has_input_groups: bool = False


def describe(part: Part) -> tuple[Form, list[int]]:
    """Its form and its descriptor."""
    if not isinstance(part, PackedCodes):
        return Form(), [part.data_ptr(), *[0] * 6, part.shape[1], 0]
    scales, offsets = part.scales, part.offsets
    offset_values, offset_factors = (offsets.values, offsets.factors) if offsets else (None, None)
    form = Form(
        bits=part.coding.bits,
        group_size=part.group_size,
        scale_type=_TYPES[scales.values.dtype],
        has_scale_factors=scales.factors is not None,
        offset_type=None if offset_values is None else _TYPES[offset_values.dtype],
        has_offset_factors=offset_factors is not None,
        has_input_groups=part.input_groups is not None,
    )
    tensors = (part.codes, part.levels, scales.values, scales.factors, offset_values, offset_factors)
    addresses = [0 if each is None else each.data_ptr() for each in (*tensors, part.input_groups)]
    return form, [*addresses, part.codes.shape[1], scales.values.shape[1]]


@kernel
def decode_tile(
    descriptor: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    FLOAT: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    HAS_SCALE_FACTORS: tl.constexpr,
    OFFSET_TYPE: tl.constexpr,
    HAS_OFFSET_FACTORS: tl.constexpr,
    HAS_INPUT_GROUPS: tl.constexpr,
) -> tl.tensor:
    """The weights at these outputs and inputs, in the type FLOAT. Each must be inside the matrix."""
    row_starts = outputs * tl.load(descriptor + _ROW_LENGTH).to(tl.int32)
    if BITS == 0:
        weights = tl.load(_pointer(descriptor + _CODES, FLOAT) + row_starts + inputs)
    else:
        at = _pointer(descriptor + _CODES, tl.uint8) + (row_starts + inputs * BITS // 8)
        shifts = inputs * BITS % 8
        bits = tl.load(at).to(tl.int32)
        if 8 % BITS != 0:  # A code may go on in the next byte.
            bits |= tl.load(at + 1, shifts + BITS > 8, 0).to(tl.int32) << 8
        weights = tl.load(_pointer(descriptor + _LEVELS, tl.float32) + (bits >> shifts) % (1 << BITS))
        if HAS_INPUT_GROUPS:
            groups = tl.load(_pointer(descriptor + _INPUT_GROUPS, tl.int32) + inputs)
        else:
            groups = inputs // GROUP_SIZE
        count = tl.load(descriptor + _GROUPS).to(tl.int32)
        weights *= _group_values(
            descriptor + _SCALES, outputs, groups, count, GROUP_SIZE, SCALE_TYPE, HAS_SCALE_FACTORS
        )
        if OFFSET_TYPE is not None:
            weights += _group_values(
                descriptor + _OFFSETS, outputs, groups, count, GROUP_SIZE, OFFSET_TYPE, HAS_OFFSET_FACTORS
            )
    return weights.to(FLOAT)


@kernel
def _group_values(
    addresses: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    group_count: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    TYPE: tl.constexpr,
    HAS_FACTORS: tl.constexpr,
) -> tl.tensor:
    """`addresses` points to two words: the address of the values, and that of their factors."""
    values = tl.load(_pointer(addresses, TYPE) + (outputs * group_count + groups)).to(tl.float32)
    if HAS_FACTORS:
        PER_BLOCK: tl.constexpr = _BLOCK // GROUP_SIZE
        block_count = (group_count + PER_BLOCK - 1) // PER_BLOCK
        values *= tl.load(_pointer(addresses + 1, tl.float32) + (outputs * block_count + groups // PER_BLOCK))
    return values


@kernel
def _pointer(word: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(word).to(tl.pointer_type(TYPE))
