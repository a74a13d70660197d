"""Rounds weights to integers or to FP8, for --quantize. Every processor gives the same codes.

A group's largest weight becomes its furthest level, almost exactly. A search for the scale with the least
squared error gives worse answers, because it trades the accuracy of that weight, which matters most.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types

from shoal.checkpoint.quantized_matrix import FP8, GroupValues, QuantizedMatrix, Weight
from shoal.checkpoint.tensors import BFLOAT16, Tensor, widen
from shoal.process.cores import usable_cores
from shoal.worker.kernels.cache_types import FP8_STEP, INTEGER_ROUNDER, LEAST_SCALE
from shoal.worker.kernels.cpu.native.host import LANES, round_up
from shoal.worker.kernels.cpu.native.jit import entry_point, instruction
from shoal.worker.kernels.cpu.native.structs import address
from shoal.worker.kernels.cpu.native.vectors import (
    F32,
    I32,
    float32,
    floats,
    full,
    if_at_least,
    load,
    max_lane,
    maximum,
    store_e4m3,
    store_low_bytes,
)
from shoal.worker.kernels.roundings import Rounding

_SLAB = 1 << 18  # weights. A thread widens so many at a time, and they stay in its cache.
_compiling = threading.Lock()  # Several threads may round at once.


def round_weights(weight: Weight, rounding: Rounding) -> QuantizedMatrix:
    (outputs, inputs), group_size, coding = weight.shape, rounding.group_size, rounding.coding
    width = round_up(inputs, group_size)
    codes, scales = np.empty((outputs, width), np.uint8), np.empty((outputs, width // group_size), BFLOAT16)
    with _compiling:
        round_groups = _compile(_round_groups, 6)

    def round_slab(rows: slice, slab: Tensor) -> None:
        wide_scales = np.empty(scales[rows].shape, np.uint32)
        places = address(slab), address(codes[rows]), address(wide_scales)
        round_groups(*places, wide_scales.size, group_size, coding.zero)
        scales[rows] = wide_scales >> 16

    _for_each_slab(weight, width, round_slab)
    return QuantizedMatrix(
        codes=codes[:, :inputs], coding=coding, group_size=group_size, scales=GroupValues(scales)
    )


def round_to_fp8(weight: Weight) -> QuantizedMatrix:
    """Each output gets a float32 scale, by the rule of an fp8 KV cache's heads."""
    outputs, inputs = weight.shape
    width = round_up(inputs, LANES)
    codes, scales = np.empty((outputs, width), np.uint8), np.empty((outputs, 1), np.float32)
    with _compiling:
        round_rows = _compile(_round_rows_to_fp8, 5)

    def round_slab(rows: slice, slab: Tensor) -> None:
        round_rows(address(slab), address(codes[rows]), address(scales[rows]), len(slab), width)

    _for_each_slab(weight, width, round_slab)
    return QuantizedMatrix(codes=codes[:, :inputs], coding=FP8, group_size=inputs, scales=GroupValues(scales))


def _for_each_slab(weight: Weight, width: int, round_slab: Callable[[slice, Tensor], None]) -> None:
    """Gives runs of rows to every core, in float32 and padded with zeros to `width`."""
    (outputs, inputs), height = weight.shape, max(1, _SLAB // width)

    def widen_and_round(first: int) -> None:
        rows = slice(first, first + height)
        slab = (
            weight.take_rows(rows).dequantize()
            if isinstance(weight, QuantizedMatrix)
            else widen(weight[rows])
        )
        padded = np.pad(slab, ((0, 0), (0, width - inputs))) if width > inputs else slab
        round_slab(rows, np.ascontiguousarray(padded))

    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(widen_and_round, range(0, outputs, height)))


@cache
def _compile(function: Callable[..., None], integer_arguments: int) -> Callable[..., None]:
    return entry_point(function, types.void(*[types.int64] * integer_arguments))


def _round_rows_to_fp8(weights: int, codes: int, scales: int, rows: int, width: int) -> None:
    for row in range(rows):
        x, sizes = floats(weights) + row * width, full(0.0)
        for at in range(0, width, LANES):
            sizes = maximum(maximum(load(x + at), 0.0 - load(x + at)), sizes)
        floats(scales)[row] = scale = max(max_lane(sizes) * float32(FP8_STEP), float32(LEAST_SCALE))
        for at in range(0, width, LANES):
            store_e4m3(codes + row * width + at, load(x + at) / scale)


def _round_groups(weights: int, codes: int, scales: int, groups: int, size: int, zero: int) -> None:
    """Levels reach further below zero than above, so a scale's sign puts the largest weight below."""
    for group in range(groups):
        x, highs, lows = floats(weights) + group * size, full(0.0), full(0.0)
        for at in range(0, size, LANES):
            highs, lows = maximum(load(x + at), highs), maximum(0.0 - load(x + at), lows)
        above, below = max_lane(highs), max_lane(lows)
        floats(scales)[group] = scale = _to_bfloat16((-above if above > below else below) / float32(zero))
        inverse = float32(1) / scale if abs(scale) > 1e-36 else float32(0)
        for at in range(0, size, LANES):
            code = maximum(load(x + at) * inverse + zero, 0.0)
            code = if_at_least(code, 2 * zero - 1, 2 * zero - 1, code)
            store_low_bytes(codes + group * size + at, code + INTEGER_ROUNDER)


@instruction(types.float32, types.float32)
def _to_bfloat16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    halfway = builder.add(builder.bitcast(x, I32), I32(1 << 15))
    return builder.bitcast(builder.and_(halfway, I32(-1 << 16)), F32)
