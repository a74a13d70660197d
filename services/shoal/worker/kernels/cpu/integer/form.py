"""How a quantized matrix lies in memory.

A panel is LANES outputs. Two panels make a run, which a thread reads from start to end. A run is a list of
blocks, and a block is its factors, if there are any, and then its records. A record has the codes of a few
inputs for both panels, and then their scales and offsets.

A form may have two streams. Then a block has only one panel, and the second panels of all the runs follow
the first panels of all the runs. A thread reads the two side by side, which some processors do faster.

A quad is the codes of four neighbouring inputs, for each of a panel's outputs. That is one vector of bytes,
and what a dot product instruction takes. The eight quads of a step are stored in planes: a 6-bit code has
its low four bits in one plane, and the other two in a second. A plane of width w is w vectors, and has quad q
in vector q % w, at bit q // w * w of each byte.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shoal.checkpoint.quantized_matrix import BLOCK
from shoal.checkpoint.tensors import FLOAT32
from shoal.worker.kernels.cpu.native.host import LANES

PANELS = 2
STEP = 32  # inputs
STEP_QUADS = STEP // 4
QUAD_BYTES = 4 * LANES
# A larger group of weights repeats its scale. Activations have outliers, which would coarsen a larger group.
GROUP_SIZES = (64, 32, 16)
PLANE_WIDTHS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


class NumberTypes(NamedTuple):
    """Of a matrix's GroupValues."""

    values: np.dtype[Any]
    factors: np.dtype[Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Form:
    """A code is its level less `lowest`, unless there is a table of levels, or the form is `signed`."""

    bits: int
    lowest: int
    highest: int
    table: tuple[int, ...] = ()
    signed: bool = False  # whether a code is its level itself, as an int8
    group_size: int
    scales: NumberTypes
    offsets: NumberTypes | None
    streams: int = 1

    @property
    def block_panels(self) -> int:
        return PANELS // self.streams

    @property
    def numbers(self) -> dict[str, NumberTypes]:
        return {"scales": self.scales} | ({"offsets": self.offsets} if self.offsets else {})

    @property
    def record_inputs(self) -> int:
        return max(STEP, self.group_size)

    @property
    def record_groups(self) -> int:
        return self.record_inputs // self.group_size

    @property
    def block_inputs(self) -> int:
        has_factors = any(each.factors is not None for each in self.numbers.values())
        return BLOCK if has_factors else self.record_inputs

    @property
    def block_records(self) -> int:
        return self.block_inputs // self.record_inputs

    @cached_property
    def record(self) -> np.dtype[np.void]:
        panels = self.block_panels
        codes = "codes", np.uint8, (panels, self.record_inputs // STEP, self.bits, QUAD_BYTES)
        numbers = [
            (name, each.values, (self.record_groups, panels, LANES)) for name, each in self.numbers.items()
        ]
        return np.dtype([codes, *numbers])

    @cached_property
    def block(self) -> np.dtype[np.void]:
        factors = [
            (name, each.factors, (self.block_panels, LANES))
            for name, each in self.numbers.items()
            if each.factors is not None
        ]
        return np.dtype([*factors, ("records", self.record, (self.block_records,))])

    def unpacked(self, signed: bool) -> "Form":
        """The same weights in the form that is quickest to read: a byte for a code, and float32 numbers."""
        wide = NumberTypes(FLOAT32)
        offsets = self.offsets and wide
        return replace(self, bits=8, table=(), signed=signed, scales=wide, offsets=offsets, streams=1)
