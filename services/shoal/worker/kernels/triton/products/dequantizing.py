"""Loads a tile of weights inside a kernel, and turns its codes into floats.

reference/packed_codes.py describes how the codes are laid out.

A tile is [outputs, DEPTH]. Its codes are loaded as whole rows of bytes, and each group's scale once. Common
levels come from a few operations on bits, because a card converts integers to floats more slowly than its
memory delivers 4-bit codes. Any other table of levels is looked up.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl

from shoal.checkpoint import quantized_matrix
from shoal.worker.kernels.reference.packed_codes import LANES, PackedCodes, plane_bytes, plane_widths
from shoal.worker.kernels.reference.weights import Part
from shoal.worker.kernels.triton.float8 import widen_e4m3
from shoal.worker.kernels.triton.jit import ceil_div, kernel

_BLOCK = tl.constexpr(quantized_matrix.BLOCK)
_RUN_PAIRS, _RUN_BITS = tl.constexpr(LANES // 2), tl.constexpr(16 * LANES)
_TABLES = {quantized_matrix.FP8: "e4m3", quantized_matrix.DOUBLED_FP4: "doubled e2m1"}


@dataclass(frozen=True)
class WeightForm:
    """All that is fixed about a matrix when a kernel is compiled, but for its number of outputs."""

    inputs: int
    row_length: int  # in bytes of codes, or in floats
    levels: str = "floats"  # or "integers", "e4m3", "doubled e2m1" or "table"
    zero: int = 0  # the code of the integer 0
    low_bits: int = 0  # in the first plane
    high_bits: int = 0  # in the second
    high_start: int = 0  # the byte of a row at which the second plane starts
    group_size: int = 0
    groups: int = 0
    is_scattered: bool = False
    # One scale for each output and no offset, so that a product scales its sums instead of its weights.
    scales_sums: bool = False
    types: str = ""  # of its WeightTensors


class WeightTensors(NamedTuple):
    """A part's tensors, in the order in which kernels take them."""

    codes: torch.Tensor  # or floats
    levels: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    scale_factors: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    offset_factors: torch.Tensor | None = None
    input_groups: torch.Tensor | None = None


def describe(part: Part) -> tuple[WeightForm, WeightTensors]:
    inputs = part.shape[1]
    if not isinstance(part, PackedCodes):
        return WeightForm(inputs, row_length=inputs), WeightTensors(part)
    coding, scales, offsets = part.coding, part.scales, part.offsets
    levels = _TABLES.get(coding, "table") if coding.table else "integers"
    tensors = WeightTensors(
        part.codes,
        part.levels if levels == "table" else None,
        scales.values,
        scales.factors,
        offsets.values if offsets else None,
        offsets.factors if offsets else None,
        part.input_groups if part.is_scattered else None,
    )
    (low_bits, high_bits), groups = plane_widths(coding.bits), scales.values.shape[1]
    form = WeightForm(
        inputs,
        row_length=part.codes.shape[1],
        levels=levels,
        zero=coding.zero,
        low_bits=low_bits,
        high_bits=high_bits,
        high_start=plane_bytes(inputs, low_bits),
        group_size=part.group_size,
        groups=groups,
        is_scattered=part.is_scattered,
        scales_sums=groups == 1 and offsets is None and scales.factors is None,
        types=" ".join("-" if each is None else str(each.dtype).removeprefix("torch.") for each in tensors),
    )
    return form, tensors


def decode_into(out: torch.Tensor, form: WeightForm, weights: WeightTensors, first_output: int) -> None:
    """Fills `out` with the weights of len(out) outputs."""
    grid = (ceil_div(len(out), 32), ceil_div(form.inputs, 128))
    _decode[grid](*weights, out, first_output, len(out), form, 32, 128)


@kernel
def _decode(
    codes: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    scale_factors: tl.tensor,
    offsets: tl.tensor,
    offset_factors: tl.tensor,
    input_groups: tl.tensor,
    out: tl.tensor,
    first_output: int,
    count: int,
    FORM: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows, step = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], tl.program_id(1)
    outputs = (first_output + tl.minimum(rows, count - 1)).to(tl.int64)
    tensors = (codes, levels, scales, scale_factors, offsets, offset_factors, input_groups)
    weights = load_weights(tensors, outputs, step, FORM, DEPTH, tl.float32)
    if FORM.scales_sums:
        weights *= tl.load(scales + outputs).to(tl.float32)
    inputs = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(out + rows * FORM.inputs + inputs, weights, (rows < count) & (inputs < FORM.inputs))


@kernel
def load_weights(
    tensors: tl.tuple,
    outputs: tl.tensor,
    step: tl.tensor,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
    FLOAT: tl.constexpr,
) -> tl.tensor:
    """From input step * DEPTH on, unscaled if the form `scales_sums`. Past the last input they are finite.

    `tensors` are the WeightTensors, and `outputs` is a column of outputs that exist.
    """
    rows = tensors[0] + outputs * FORM.row_length
    if FORM.levels == "floats":
        weights = load_columns(rows, step, DEPTH, FORM.inputs)
    else:
        # In 16 bits, one instruction scales two weights. Rounding the scales to 16 bits adds little to the
        # error of codes this coarse.
        MATH: tl.constexpr = FLOAT if FORM.low_bits < 8 and FORM.levels != "table" else tl.float32
        weights = _load_levels(rows, tensors[1], step, FORM, DEPTH, MATH).to(MATH)
        if not FORM.scales_sums:
            weights *= _group_values(tensors[2], tensors[3], tensors[6], outputs, step, FORM, DEPTH, MATH)
        if tensors[4] is not None:
            weights += _group_values(tensors[4], tensors[5], tensors[6], outputs, step, FORM, DEPTH, MATH)
    return weights.to(FLOAT)


@kernel
def load_columns(rows: tl.tensor, step: tl.tensor, SIZE: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """Run number `step` of SIZE values, from each of a column of rows. Past LENGTH it has zeros."""
    at = step * SIZE + tl.arange(0, SIZE)[None, :]
    return tl.load(rows + at) if LENGTH // SIZE * SIZE == LENGTH else tl.load(rows + at, at < LENGTH, 0.0)


@kernel
def _load_levels(
    rows: tl.tensor,
    table: tl.tensor,
    step: tl.tensor,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
    MATH: tl.constexpr,
) -> tl.tensor:
    """In some float type that holds them exactly."""
    HALF: tl.constexpr = tl.bfloat16 if MATH.is_bf16() else tl.float16
    FRACTION: tl.constexpr = HALF.fp_mantissa_width
    if FORM.low_bits == 8:
        codes = load_columns(rows, step, DEPTH, FORM.row_length).to(tl.uint16)
    else:  # Each uint32 holds two codes.
        codes = _load_plane(rows, step, FORM.low_bits, FORM.high_start, DEPTH)
        if FORM.high_bits:
            HIGH_BYTES: tl.constexpr = FORM.row_length - FORM.high_start
            high = _load_plane(rows + FORM.high_start, step, FORM.high_bits, HIGH_BYTES, DEPTH)
            codes |= high << FORM.low_bits
    EACH: tl.constexpr = 1 if FORM.low_bits == 8 else 0x10001  # repeats a constant for each code

    if FORM.levels == "table":
        levels = tl.load(table + _halves(codes).to(tl.int32))
    elif FORM.levels == "e4m3":
        levels = widen_e4m3(codes.to(tl.uint8), KEEPS_NAN=False)  # A checkpoint that has one is refused.
    elif FORM.levels == "doubled e2m1":
        # In a float's own fields, the bits read as the level over 2 to the power of that float's bias.
        bits = (codes & 8 * EACH) << 12 | (codes & 7 * EACH) << FRACTION - 1
        levels = _halves(bits).to(HALF, bitcast=True) * tl.full([], 2.0**HALF.exponent_bias, HALF)
    else:
        # From 2 ** FRACTION on, floats are 1 apart, so a code in their low bits adds itself.
        bits = codes | (HALF.exponent_bias + FRACTION << FRACTION) * EACH
        levels = _halves(bits).to(HALF, bitcast=True) - tl.full([], (1 << FRACTION) + FORM.zero, HALF)
    return levels


@kernel
def _load_plane(
    rows: tl.tensor, step: tl.tensor, BITS: tl.constexpr, BYTES: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """A uint32 for every two inputs, with one field at the bottom of each half.

    Triton decodes in the tensor cores' own layout only if nothing but loads and constants goes in. So this
    joins shifted copies, where shifting by a tl.arange would send each tile through shared memory again.
    """
    OUTPUTS: tl.constexpr = rows.shape[0]
    RUNS: tl.constexpr = (DEPTH * BITS + _RUN_BITS - 1) // _RUN_BITS
    SHARING: tl.constexpr = RUNS * _RUN_BITS // (DEPTH * BITS)  # the steps that one run lasts
    run = step // SHARING
    words = load_columns(rows.to(tl.pointer_type(tl.uint32)), run, RUNS * _RUN_PAIRS, BYTES // 4)
    if SHARING > 1:
        words >>= ((step - run * SHARING) * (16 // SHARING)).to(tl.uint32)
    words = tl.reshape(words, OUTPUTS, RUNS, _RUN_PAIRS)
    for halving in tl.static_range(4):
        if 16 // SHARING >> halving > BITS:
            joined = tl.join(words, words >> (8 // SHARING >> halving))
            words = tl.reshape(tl.permute(joined, 0, 1, 3, 2), OUTPUTS, 2 * words.shape[1], _RUN_PAIRS)
    return tl.reshape(words & ((1 << BITS) - 1) * 0x10001, OUTPUTS, DEPTH // 2)


@kernel
def _halves(words: tl.tensor) -> tl.tensor:
    """As uint16, if they are not so already."""
    if words.dtype == tl.uint32:
        words = tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return words


@kernel
def _group_values(
    values: tl.tensor,
    factors: tl.tensor,
    input_groups: tl.tensor,
    outputs: tl.tensor,
    step: tl.tensor,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
    FLOAT: tl.constexpr,
) -> tl.tensor:
    """Each weight's scale or offset. One load serves a run of inputs that are surely in one group."""
    SIZES: tl.constexpr = FORM.group_size | DEPTH  # Its lowest bit is their greatest common divisor.
    RUN: tl.constexpr = 1 if FORM.is_scattered else SIZES & -SIZES
    RUNS: tl.constexpr = DEPTH // RUN
    groups = step * RUNS + tl.arange(0, RUNS)[None, :]
    if FORM.is_scattered:
        groups = load_columns(input_groups, step, DEPTH, FORM.inputs)
    elif FORM.group_size != RUN:
        groups //= FORM.group_size // RUN
    exists = None if FORM.inputs % DEPTH == 0 else groups < FORM.groups
    nothing = None if FORM.inputs % DEPTH == 0 else 0
    numbers = tl.load(values + outputs * FORM.groups + groups, exists, nothing).to(tl.float32)
    if factors is not None:
        PER_BLOCK: tl.constexpr = _BLOCK // FORM.group_size
        BLOCKS: tl.constexpr = (FORM.groups + PER_BLOCK - 1) // PER_BLOCK
        if FORM.is_scattered:
            numbers *= tl.load(factors + outputs * BLOCKS + groups // PER_BLOCK)
        else:
            numbers *= tl.load(factors + outputs * BLOCKS + step // (_BLOCK // DEPTH))
    spread = tl.broadcast_to(numbers.to(FLOAT)[:, :, None], outputs.shape[0], RUNS, RUN)
    return tl.reshape(spread, outputs.shape[0], DEPTH)
