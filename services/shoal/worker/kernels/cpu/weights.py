"""Takes a model's weights into the kernels' layouts: packing.py's for floats, and integer/'s for the rest."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from shoal.checkpoint.quantized_matrix import QuantizedMatrix, Weight, cut_weight
from shoal.checkpoint.tensors import Cut, Tensor, join, widen
from shoal.worker.kernels.cpu.integer.dots import DotUnit
from shoal.worker.kernels.cpu.integer.kernels import dot_units
from shoal.worker.kernels.cpu.integer.packing import RUN_OUTPUTS, IntegerMatrix, PreparedMatrix, pack_integers
from shoal.worker.kernels.cpu.native.mapping import Slabs
from shoal.worker.kernels.cpu.packing import PackedMatrix, alternate, pack_floats
from shoal.worker.kernels.cpu.rounding import round_weights
from shoal.worker.kernels.roundings import TO_INT8

# Mostly there is one piece. Q, K and V may each have a form of their own, and are then multiplied in turn.
# For `project_heads`, there is a piece for each head.
Piece: TypeAlias = PackedMatrix | IntegerMatrix
CpuMatrix: TypeAlias = Sequence[Piece]

_SLAB = 256 << 20


class Packer:
    def __init__(self, unit: DotUnit | None = None) -> None:
        self._unit, self._slabs = unit, Slabs(_SLAB)

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None, gated: bool) -> CpuMatrix:
        if bias is not None:
            bias = alternate(widen(bias)) if gated else widen(bias)
        floats = [part for part in parts if not isinstance(part, QuantizedMatrix)]
        if len(floats) == len(parts):
            return [pack_floats(join(floats), bias, gated, self._take)]
        unit = self._unit or dot_units()[0]
        if gated:
            return [pack_integers(_gates_and_ups(parts), bias, True, unit, self._take)]
        pieces: list[Piece] = []
        for piece in _cut_into_pieces(parts):
            own_bias = None if bias is None else bias[sum(each.outputs for each in pieces) :]
            if isinstance(piece, list):
                pieces.append(pack_integers(piece, own_bias, False, unit, self._take))
            else:
                pieces.append(pack_floats(piece, own_bias, False, self._take))
        return pieces

    def head_matrices(self, heads: Sequence[Tensor]) -> CpuMatrix:
        return [pack_floats(head, None, False, self._take) for head in heads]

    def vector(self, values: Tensor) -> Tensor:
        return widen(values)

    def _take(self, size: int) -> Tensor:
        return self._slabs.take((size,), np.dtype(np.uint8))


def _gates_and_ups(parts: Sequence[Weight]) -> list[PreparedMatrix]:
    """One tile computes both, so they must have one form. If they differ, both are rounded to 8 bits."""
    if len(parts) == 1:
        size = parts[0].shape[0] // 2
        parts = [cut_weight(parts[0], Cut(0, start, start + size)) for start in (0, size)]
    gates, ups = map(PreparedMatrix, parts)
    if gates.packs_with(ups):
        return [gates, ups]
    return [PreparedMatrix(round_weights(part, TO_INT8)) for part in parts]


def _cut_into_pieces(parts: Sequence[Weight]) -> list[Tensor | list[PreparedMatrix]]:
    """Neighbouring quantized parts share a piece if they can."""
    pieces: list[Tensor | list[PreparedMatrix]] = []
    for part in parts:
        if not isinstance(part, QuantizedMatrix):
            pieces.append(part)
            continue
        prepared, last = PreparedMatrix(part), pieces[-1] if pieces else None
        if (
            isinstance(last, list)
            and last[-1].matrix.shape[0] % RUN_OUTPUTS == 0
            and last[-1].packs_with(prepared)
        ):
            last.append(prepared)
        else:
            pieces.append([prepared])
    return pieces
