"""Lays float weights out in the order that tiles read them.

A panel is LANES outputs, stored input by input: [inputs, LANES]. In bfloat16, two inputs share a 32-bit word,
[inputs / 2, LANES, 2], so that one shift or one mask widens a whole vector. Padding is zero.

A matrix is [WIDEST_TILE, STREAMS] planes, which a thread reads side by side, each from start to end. Pair p
of inputs, of panel n, is in plane [n % WIDEST_TILE, p % STREAMS], at [n // WIDEST_TILE, p // STREAMS].
"""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, FLOAT32, Tensor
from shoal.worker.kernels.cpu.native.host import LANES, STREAMS, WIDEST_TILE, round_up
from shoal.worker.kernels.cpu.native.structs import Address, Floats, Struct


class Format(IntEnum):
    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2


FORMATS = {BFLOAT16: Format.BFLOAT16, FLOAT16: Format.FLOAT16, FLOAT32: Format.FLOAT32}


class PackedMatrix(Struct):
    planes: Address  # [WIDEST_TILE * STREAMS, groups, run_bytes], where a group is WIDEST_TILE panels
    groups: int
    run_bytes: int
    format: int
    bias: Floats  # [panels * LANES]
    inputs: int
    outputs: int
    gated: bool  # If so, each panel of gates comes just before its panel of ups.


def pack_floats(
    weight: Tensor, bias: Tensor | None, gated: bool, take: Callable[[int], Tensor]
) -> PackedMatrix:
    """`take` gives memory. If the matrix is `gated`, its bias is already in the order of its panels."""
    if gated:
        weight = alternate(weight)
    outputs, inputs = weight.shape
    weight = _pad(weight, round_up(outputs, WIDEST_TILE * LANES), round_up(inputs, 2 * STREAMS))
    units = weight.view(np.uint32) if weight.dtype == BFLOAT16 else weight
    groups, turns = len(weight) // (WIDEST_TILE * LANES), weight.shape[1] // (2 * STREAMS)
    by_plane = units.reshape(groups, WIDEST_TILE, LANES, turns, STREAMS, -1).transpose(1, 4, 0, 3, 5, 2)
    planes = take(weight.nbytes).reshape(WIDEST_TILE * STREAMS, groups, -1)
    planes.view(units.dtype).reshape(by_plane.shape)[:] = by_plane
    return PackedMatrix(
        planes=planes,
        groups=groups,
        run_bytes=planes.shape[2],
        format=FORMATS[weight.dtype],
        bias=None if bias is None else _pad(bias[:outputs], len(weight)),
        inputs=inputs,
        outputs=outputs,
        gated=gated,
    )


def _pad(tensor: Tensor, *shape: int) -> Tensor:
    if tensor.shape == shape:
        return tensor
    return np.pad(tensor, [(0, new - old) for new, old in zip(shape, tensor.shape, strict=True)])


def alternate(gates_then_ups: Tensor) -> Tensor:
    """Puts each panel of gates just before its panel of ups."""
    size, rest = len(gates_then_ups) // 2, gates_then_ups.shape[1:]
    halves = _pad(gates_then_ups.reshape(2, size, *rest), 2, round_up(size, LANES), *rest)
    return halves.reshape(2, -1, LANES, *rest).swapaxes(0, 1).reshape(-1, *rest)
