"""Rounds weights to integers, for --quantize. Every processor gives the same codes.

A group's largest weight becomes its lowest level, almost exactly. A search for the scale with the least
squared error gives worse answers, because it trades the accuracy of that weight, which matters most.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from llvmlite import ir
from numba import types

from shoal.checkpoint.quantized_matrix import GroupValues, QuantizedMatrix, Weight
from shoal.checkpoint.tensors import BFLOAT16, widen
from shoal.process.cores import usable_cores
from shoal.worker.kernels.cache_types import INTEGER_ROUNDER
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
    store_low_bytes,
)
from shoal.worker.kernels.roundings import Rounding

_SLAB = 1 << 18  # weights. A thread widens so many at a time, and they stay in its cache.
_compiling = threading.Lock()  # Several threads may round at once.


def round_weights(weight: Weight, rounding: Rounding) -> QuantizedMatrix:
    (outputs, inputs), group_size, coding = weight.shape, rounding.group_size, rounding.coding
    width = round_up(inputs, group_size)
    codes, scales = np.empty((outputs, width), np.uint8), np.empty((outputs, width // group_size), BFLOAT16)
    height = max(1, _SLAB // width)
    with _compiling:
        round_groups = _compile()

    def round_slab(first: int) -> None:
        rows = slice(first, first + height)
        slab = (
            weight.take_rows(rows).dequantize()
            if isinstance(weight, QuantizedMatrix)
            else widen(weight[rows])
        )
        slab = np.ascontiguousarray(np.pad(slab, ((0, 0), (0, width - inputs))) if width > inputs else slab)
        wide_scales = np.empty(scales[rows].shape, np.uint32)
        places = address(slab), address(codes[rows]), address(wide_scales)
        round_groups(*places, wide_scales.size, group_size, coding.zero)
        scales[rows] = wide_scales >> 16

    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(round_slab, range(0, outputs, height)))
    return QuantizedMatrix(
        codes=codes[:, :inputs], coding=coding, group_size=group_size, scales=GroupValues(scales)
    )


@cache
def _compile() -> Callable[..., None]:
    return entry_point(_round_groups, types.void(*[types.int64] * 6))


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
