"""Lays quantized matrices out as form.py describes."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from shoal.checkpoint.quantized_matrix import Coding, GroupValues, QuantizedMatrix, Weight
from shoal.checkpoint.tensors import FLOAT16, FLOAT32, Tensor
from shoal.worker.kernels.cpu.integer.dots import DotUnit
from shoal.worker.kernels.cpu.integer.form import GROUP_SIZES, PANELS, Form, NumberTypes
from shoal.worker.kernels.cpu.integer.kernels import FormKernels, form_kernels
from shoal.worker.kernels.cpu.integer.transposition import PackArguments
from shoal.worker.kernels.cpu.native.host import LANES, round_up
from shoal.worker.kernels.cpu.native.structs import Address, Floats, Ints, Struct, address
from shoal.worker.kernels.cpu.rounding import round_weights
from shoal.worker.kernels.roundings import TO_INT8

RUN_OUTPUTS = PANELS * LANES
_PAGE_BYTES = 4096
_FEWEST_STAGGERED_PAGES = 32  # In a shorter stream, the padding would be a noticeable share.
_Pack = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(PackArguments._fields))


class IntegerMatrix(Struct):
    runs: Address
    run_count: int
    run_bytes: int  # in each stream
    stream_bytes: int
    kernels: FormKernels
    order: Ints  # the input that each packed column is, if they are not in order
    bias: Floats  # [run_count * RUN_OUTPUTS]
    inputs: int
    padded_inputs: int
    outputs: int
    gated: bool  # If so, a run is a panel of gates and then its panel of ups.


class PreparedMatrix:
    """A matrix in a form that the kernels take, with its columns sorted by group."""

    def __init__(self, weight: Weight) -> None:
        if not isinstance(weight, QuantizedMatrix) or not _has_kernel_form(weight):
            weight = round_weights(weight, TO_INT8)
        self.order: Tensor | None = None
        if weight.input_groups is not None:
            self.order = np.argsort(weight.input_groups, kind="stable").astype(np.int32)
            weight = replace(weight, codes=weight.codes.take(self.order, 1), input_groups=None)
        self.matrix = weight = _with_signed_levels(weight)
        levels = weight.coding.levels.astype(int).tolist()
        self.form = Form(
            bits=weight.coding.bits,
            lowest=min(levels),
            highest=max(levels),
            table=tuple(levels) if weight.coding.table else (),
            group_size=_kernel_group_size(weight),
            scales=_number_types(weight.scales),
            offsets=_number_types(weight.offsets) if weight.offsets else None,
        )

    def packs_with(self, other: "PreparedMatrix") -> bool:
        return self.form == other.form and np.array_equal(self.order, other.order)  # type: ignore[arg-type]


def pack_integers(
    parts: Sequence[PreparedMatrix],
    bias: Tensor | None,
    gated: bool,
    unit: DotUnit,
    take: Callable[[int], Tensor],
) -> IntegerMatrix:
    """The parts are the gates and the ups, or else all but the last fill whole runs. `take` gives memory."""
    form, (outputs, inputs) = parts[0].form, parts[0].matrix.shape
    signed = form.bits == 8 and (unit.has_amx or unit.takes_signed(form))
    form = replace(form, signed=signed, streams=unit.streams)
    kernels, padded_inputs = form_kernels(form, unit), round_up(inputs, form.block_inputs)
    outputs = PANELS * round_up(outputs, LANES) if gated else sum(part.matrix.shape[0] for part in parts)
    run_count, run_bytes = (
        -(-outputs // RUN_OUTPUTS),
        padded_inputs // form.block_inputs * form.block.itemsize,
    )
    streams = _take_streams(take, form.streams, run_count * run_bytes)
    runs = streams.view(form.block).reshape(form.streams, run_count, -1)
    first = 0
    for number, part in enumerate(parts):
        places = range(number, number + 1) if gated else range(PANELS)
        count = -(-part.matrix.shape[0] // (len(places) * LANES))
        _pack_part(part.matrix, form, kernels, runs[:, first : first + count], places)
        first += 0 if gated else count
    return IntegerMatrix(
        runs=runs,
        run_count=run_count,
        run_bytes=run_bytes,
        stream_bytes=runs.strides[0],
        kernels=kernels,
        order=parts[0].order,
        bias=None if bias is None else np.pad(bias[:outputs], (0, -outputs % RUN_OUTPUTS)),
        inputs=inputs,
        padded_inputs=padded_inputs,
        outputs=outputs,
        gated=gated,
    )


def _take_streams(take: Callable[[int], Tensor], count: int, size: int) -> Tensor:
    """Bytes [count, size]. Zen 2 reads two streams up to a fifth faster if half a page out of step."""
    is_staggered = count > 1 and size >= _FEWEST_STAGGERED_PAGES * _PAGE_BYTES
    stride = size + (_PAGE_BYTES // 2 - size) % _PAGE_BYTES if is_staggered else size
    return take(count * stride).reshape(count, stride)[:, :size]


def _pack_part(
    matrix: QuantizedMatrix, form: Form, kernels: FormKernels, runs: Tensor, places: range
) -> None:
    """Fills those of each run's panels. Padding gets a scale of zero."""
    rows, inputs = runs.shape[1] * len(places) * LANES, runs.shape[2] * form.block_inputs

    def padded(values: Tensor, inputs_each: int) -> Tensor:
        padding = (0, rows - len(values)), (0, inputs // inputs_each - values.shape[1])
        return np.ascontiguousarray(np.pad(values, padding) if np.any(padding) else values)

    sources: list[Tensor | None] = [padded(matrix.codes, 1)]
    for numbers, types in ((matrix.scales, form.scales), (matrix.offsets, form.offsets)):
        values = factors = None
        if numbers and types:
            values = numbers.values
            if matrix.group_size != form.group_size:
                values = values.take(np.arange(0, matrix.shape[1], form.group_size) // matrix.group_size, 1)
            values = padded(values, form.group_size)
            if numbers.factors is not None:
                factors = padded(numbers.factors.astype(types.factors, copy=False), form.block_inputs)
        sources += values, factors
    sizes = inputs, rows // LANES, places.start, len(places), runs.strides[0]
    _Pack(kernels.pack)(*map(address, (runs, *sources)), *sizes)


def _kernel_group_size(matrix: QuantizedMatrix) -> int:
    """The largest that never spans two of the matrix's own groups, or 0."""
    is_one_group = matrix.group_size >= matrix.shape[1]
    return next((size for size in GROUP_SIZES if is_one_group or matrix.group_size % size == 0), 0)


def _has_kernel_form(matrix: QuantizedMatrix) -> bool:
    if matrix.input_groups is not None:
        regular = np.arange(matrix.shape[1]) // matrix.group_size
        if not np.array_equal(np.sort(matrix.input_groups), regular):
            return False
    table = matrix.coding.table
    has_byte_levels = len(table) in (0, 16) and all(level in range(-128, 128) for level in table)
    return has_byte_levels and _kernel_group_size(matrix) > 0


def _with_signed_levels(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Levels must fit in an int8. Those of 8-bit codes may not, and then the offsets take the difference."""
    if matrix.coding.bits < 8 or not (shift := 128 - matrix.coding.zero):
        return matrix
    offsets = shift * matrix.scales.widen(matrix.group_size)
    if matrix.offsets:
        offsets += matrix.offsets.widen(matrix.group_size)
    return replace(matrix, coding=Coding(8, zero=128), offsets=GroupValues(offsets))


def _number_types(numbers: GroupValues) -> NumberTypes:
    if numbers.factors is None:
        return NumberTypes(numbers.values.dtype)
    with np.errstate(over="ignore"):
        fits_float16 = np.array_equal(numbers.factors.astype(FLOAT16), numbers.factors)
    return NumberTypes(numbers.values.dtype, FLOAT16 if fits_float16 else FLOAT32)
