"""Rounds weights to integers, for --quantize. Every processor gives the same codes."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np
from llvmlite import ir
from numba import types

from shoal.checkpoint.quantized_matrix import GroupValues, QuantizedMatrix, Weight
from shoal.checkpoint.tensors import BFLOAT16, widen
from shoal.process.cores import usable_cores
from shoal.worker.kernels.cpu.native.host import LANES, round_up
from shoal.worker.kernels.cpu.native.jit import entry_point, instruction, kernel
from shoal.worker.kernels.cpu.native.structs import address
from shoal.worker.kernels.cpu.native.vectors import (
    FLOATS,
    WORDS,
    Pointer,
    Vector,
    floats,
    full,
    if_at_least,
    load,
    maximum,
    store,
    vector,
)
from shoal.worker.kernels.schemes import Scheme

_SLAB = 1 << 17  # weights. A thread widens so many at a time, and they stay in its cache.
_TINY = 1e-30
_ROUNDER = 1.5 * 2**23  # Adding this to a float32 leaves it no bits for a fraction.

_compiling = threading.Lock()  # Several threads may round at once.


def round_weights(weight: Weight, scheme: Scheme) -> QuantizedMatrix:
    coding, group_size, trials = scheme
    outputs, inputs = weight.shape
    width = round_up(inputs, group_size)
    codes = np.empty((round_up(outputs, LANES), width), np.uint8)
    scales = np.empty((len(codes), width // group_size), np.float32)
    height = round_up(max(1, _SLAB // width), LANES)
    with _compiling:
        round_groups = _compile()

    def round_slab(first: int) -> None:
        rows = slice(first, first + height)
        slab = (
            weight.take_rows(rows).dequantize()
            if isinstance(weight, QuantizedMatrix)
            else widen(weight[rows])
        )
        if slab.shape != codes[rows].shape:
            slab = np.pad(slab, ((0, -len(slab) % LANES), (0, width - inputs)))
        groups = np.ascontiguousarray(slab).reshape(-1, LANES, group_size)
        scratch = np.empty((group_size, LANES), np.float32)
        round_groups(
            groups,
            codes[rows].reshape(groups.shape),
            address(scales[rows]),
            address(scratch),
            coding.zero,
            trials,
        )

    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(round_slab, range(0, outputs, height)))
    narrow_scales = (scales[:outputs].view(np.uint32) >> 16).astype(BFLOAT16)
    return QuantizedMatrix(
        codes=codes[:outputs, :inputs],
        coding=coding,
        group_size=group_size,
        scales=GroupValues(narrow_scales),
    )


@cache
def _compile() -> Callable[..., None]:
    return entry_point(
        _round_groups, types.void(numba.float32[:, :, ::1], numba.uint8[:, :, ::1], *[types.int64] * 4)
    )


def _round_groups(groups: Pointer, codes: Pointer, scales: int, scratch: int, zero: int, trials: int) -> None:
    """Takes LANES groups at a time, one in each lane."""
    columns, size = floats(scratch), groups.shape[2]
    for batch in range(len(groups)):
        for lane in range(LANES):
            for at in range(size):
                columns[at * LANES + lane] = groups[batch, lane, at]
        scale = _to_bfloat16(_choose_scale(columns, size, zero, trials))
        store(floats(scales) + batch * LANES, scale)
        inverse = _inverse(scale)
        for at in range(0, size * LANES, LANES):
            store(columns + at, _level(load(columns + at) * inverse, zero) + zero)
        for lane in range(LANES):
            for at in range(size):
                codes[batch, lane, at] = numba.int32(columns[at * LANES + lane])


@kernel
def _choose_scale(columns: Pointer, size: int, zero: int, trials: int) -> Vector:
    """Levels reach further below zero than above, so the scale's sign puts the largest weight below.

    Each trial moves that weight a little from the lowest level, and fits a scale to the levels that result.
    The trial with the least squared error wins.
    """
    above = below = full(0.0)
    for at in range(0, size * LANES, LANES):
        above, below = maximum(load(columns + at), above), maximum(0.0 - load(columns + at), below)
    peak = if_at_least(above, below, above, 0.0 - below)
    best_scale, best_gain, per_peak = peak / -zero, full(_TINY), _inverse(peak)
    if trials == 1:
        return best_scale
    for trial in range(trials):
        stretch = -(zero + 0.25 * (trial - trials // 2))
        products = squares = full(0.0)
        for at in range(0, size * LANES, LANES):
            x = load(columns + at) * per_peak
            level = _level(x * stretch, zero)
            products, squares = products + x * level, squares + level * level
        fitted = products / (squares + _TINY)
        gain = fitted * products  # the squared weights less the squared errors
        best_scale, best_gain = (
            if_at_least(gain, best_gain, fitted * peak, best_scale),
            maximum(gain, best_gain),
        )
    return best_scale


@kernel
def _inverse(x: Vector) -> Vector:
    return if_at_least(maximum(x, 0.0 - x), _TINY, 1.0 / x, 0.0)


@kernel
def _level(x: Vector, zero: int) -> Vector:
    clamped = maximum(x, -zero)
    return if_at_least(clamped, zero - 1, zero - 1, clamped) + _ROUNDER - _ROUNDER


@instruction(vector, vector)
def _to_bfloat16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    halfway = builder.add(builder.bitcast(x, WORDS), WORDS(1 << 15))
    return builder.bitcast(builder.and_(halfway, WORDS(-1 << 16)), FLOATS)
