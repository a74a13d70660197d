"""The one form that every quantized format is decoded to. The back ends know no file format, only this.

    weight[output, input] = level of codes[output, input] * scale of its group + offset of its group

A code takes a whole byte here. That lasts only until a back end has packed the matrix into its own layout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.tensors import Cut, Tensor, join, widen

BLOCK = 256  # inputs. The groups of a block may share a second scale, as in GGUF's K-quants.


@dataclass(frozen=True, eq=False)
class Coding:
    """What each code stands for: `table[code]` if there is a table, and otherwise `code - zero`."""

    bits: int  # 2, 3, 4, 5, 6 or 8
    zero: int = 0
    table: tuple[float, ...] = ()

    @property
    def levels(self) -> NDArray[np.float32]:
        return np.array(self.table or range(-self.zero, (1 << self.bits) - self.zero), np.float32)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Coding) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[bool, bytes]:
        """Levels are compared as bytes. FP8's hold NaNs, so a copy of it in another rank would be unequal."""
        return bool(self.table), self.levels.tobytes()


def _e4m3(code: int) -> float:
    exponent, fraction = code >> 3 & 15, code & 7
    size = (8 + fraction) * 2.0 ** (exponent - 10) if exponent else fraction * 2.0**-9
    return np.nan if code & 127 == 127 else -size if code >> 7 else size


INT4, INT8 = Coding(4, zero=8), Coding(8, zero=128)
FP8 = Coding(8, table=tuple(map(_e4m3, range(256))))
# Twice the values of the 4-bit float E2M1, so that they are integers. Its formats halve their scales.
DOUBLED_FP4 = Coding(4, table=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))


@dataclass(frozen=True)
class GroupValues:
    """A number for each group of each output, in as few bytes as the file has it."""

    values: Tensor  # [outputs, groups], in int8, float16, bfloat16 or float32
    factors: NDArray[np.float32] | None = None  # [outputs, blocks]: multiplies the values of each BLOCK

    def widen(self, group_size: int) -> NDArray[np.float32]:
        values = widen(self.values)
        if self.factors is None:
            return values
        return values * self.factors.repeat(BLOCK // group_size, 1)[:, : values.shape[1]]

    def take_rows(self, rows: slice | Tensor) -> "GroupValues":
        return GroupValues(self.values[rows], None if self.factors is None else self.factors[rows])


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix:
    codes: NDArray[np.uint8]  # [outputs, inputs]
    coding: Coding
    group_size: int  # neighbouring inputs that share a scale. The last group may be short.
    scales: GroupValues
    offsets: GroupValues | None = None
    input_groups: NDArray[np.int32] | None = None  # each input's group, if a group's inputs are scattered

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def group_of_each_input(self) -> NDArray[np.int32]:
        if self.input_groups is not None:
            return self.input_groups
        return np.arange(self.shape[1], dtype=np.int32) // self.group_size

    def dequantize(self) -> NDArray[np.float32]:
        groups = self.group_of_each_input()
        weights = self.coding.levels[self.codes] * self.scales.widen(self.group_size)[:, groups]
        return weights + self.offsets.widen(self.group_size)[:, groups] if self.offsets else weights

    def take_rows(self, rows: slice | Tensor) -> "QuantizedMatrix":
        offsets = self.offsets and self.offsets.take_rows(rows)
        return replace(self, codes=self.codes[rows], scales=self.scales.take_rows(rows), offsets=offsets)

    def take_columns(self, start: int, stop: int) -> "QuantizedMatrix":
        """A run of the columns, without any rounding, even where the cut falls inside a group."""
        size = self.group_size
        if self.input_groups is None and (start % size == 0 or start // size == (stop - 1) // size):
            first, end, input_groups = start // size, -(-stop // size), None
        else:
            every = self.group_of_each_input()
            first, end = int(every[start:stop].min()), int(every[start:stop].max()) + 1
            input_groups = (every[start:stop] - first).astype(np.int32)

        def narrow(each: GroupValues) -> GroupValues:
            if each.factors is None:
                return GroupValues(each.values[:, first:end])
            if input_groups is None and start % BLOCK == 0:
                return GroupValues(
                    each.values[:, first:end], each.factors[:, start // BLOCK : -(-stop // BLOCK)]
                )
            return GroupValues(each.widen(size)[:, first:end])

        return replace(
            self,
            codes=self.codes[:, start:stop],
            scales=narrow(self.scales),
            offsets=self.offsets and narrow(self.offsets),
            input_groups=input_groups,
        )


Weight: TypeAlias = Tensor | QuantizedMatrix


def cut_weight(weight: Weight, cut: Cut) -> Weight:
    if not isinstance(weight, QuantizedMatrix):
        return cut.of(weight)
    return (
        weight.take_columns(cut.start, cut.stop) if cut.axis else weight.take_rows(slice(cut.start, cut.stop))
    )


def join_rows(cuts: Sequence[Weight]) -> Weight:
    """Concatenates runs of the rows of one weight."""
    matrices = [cut for cut in cuts if isinstance(cut, QuantizedMatrix)]
    return _combine_rows(matrices, join) if matrices else join([as_tensor(cut) for cut in cuts])


def pad_rows(weight: Weight, rows: int) -> Weight:
    """Appends rows of zeros, until there are so many. In a quantized matrix, their scales are zero."""

    def pad(tensor: Tensor) -> Tensor:
        return np.pad(tensor, ((0, rows - len(tensor)), (0, 0)))

    if isinstance(weight, QuantizedMatrix):
        return _combine_rows([weight], lambda tensors: pad(tensors[0]))
    return pad(weight)


def _combine_rows(
    matrices: Sequence[QuantizedMatrix], combine: Callable[[Sequence[Tensor]], Tensor]
) -> QuantizedMatrix:
    """Applies `combine` to each kind of tensor that has a row for each output. The matrices have one form."""

    def group_values(parts: Sequence[GroupValues]) -> GroupValues:
        factors = [part.factors for part in parts if part.factors is not None]
        return GroupValues(combine([part.values for part in parts]), combine(factors) if factors else None)

    offsets = [each.offsets for each in matrices if each.offsets]
    return replace(
        matrices[0],
        codes=combine([each.codes for each in matrices]),
        scales=group_values([each.scales for each in matrices]),
        offsets=group_values(offsets) if offsets else None,
    )


def as_tensor(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, QuantizedMatrix) else weight
