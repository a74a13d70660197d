"""How a model's parameters are declared: their names in the files, their shapes, and how ranks divide them.

The declarations themselves are in `declarations/`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]


class Sharding(Enum):
    """What one rank holds of a parameter under tensor parallelism."""

    WHOLE = auto()
    SPLIT = auto()  # its share of each of the parameter's sections
    VOCABULARY = auto()  # its share of the rows, which need not divide evenly
    FIRST_RANK = auto()  # The ranks' outputs are summed, so only rank 0 adds this bias. Others hold zeros.


class Section(NamedTuple):
    """A run of a parameter's split axis. Ranks share out its units, such as heads, and never cut one."""

    units: int
    unit_size: int = 1

    @property
    def size(self) -> int:
        return self.units * self.unit_size

    def rows(self, within_unit: Sequence[int], offset: int = 0) -> NDArray[np.int64]:
        """The numbers of the same rows of every unit, in a section that starts at `offset`."""
        starts = offset + np.arange(self.units) * self.unit_size
        return np.add.outer(starts, within_unit).ravel()


@dataclass(frozen=True)
class Parameter:
    """One tensor of a checkpoint. The shape and the axis are those in the files."""

    name: str
    shape: Shape
    sharding: Sharding = Sharding.WHOLE
    axis: int = 0
    sections: tuple[Section, ...] = ()
    neutral: float | None = None  # for a norm's scale or another factor, the value that changes nothing


class Role(Enum):
    """What a matrix is for, which decides how coarsely it may be rounded."""

    QKV = auto()  # The last of the matrix's rows are V's.
    TABLE = auto()  # embeddings, or the head
    UNROUNDED = auto()  # a small matrix in which rounding would do much harm, such as a router
    OTHER = auto()


class Selection(NamedTuple):
    """Some rows of one of a matrix's parts."""

    part: int
    rows: NDArray[np.int64] | None = None  # None is all of them


class LinearParameters(NamedTuple):
    """One matrix of the decoder. Each part is a weight and its bias, and their outputs are concatenated."""

    parts: Sequence[tuple[Parameter, Parameter | None]]
    transposed: bool = False  # whether the weights are stored as [inputs, outputs]
    gated: bool = False  # whether the first half of the outputs are gates for the second half
    role: Role = Role.OTHER
    # Where the files order the rows otherwise than the operations do, these take the place of the parts.
    selections: Sequence[Selection] = ()
    heads: int = 0  # If not 0, the stored rows are so many matrices, each for one head of the input.

    @property
    def weight_count(self) -> int:
        shapes = [weight.shape for weight, _ in self.parts]
        if self.selections:
            shapes = [
                shapes[part] if rows is None else (len(rows), shapes[part][1])
                for part, rows in self.selections
            ]
        return sum(map(math.prod, shapes))
