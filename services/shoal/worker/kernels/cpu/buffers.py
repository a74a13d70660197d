"""Gives a program's buffers their memory.

Every result gets a buffer of its own, at first without memory. Once the whole program is recorded, each
buffer's first and last operations are known, and buffers that are never in use together share their memory.
So a result is valid for as long as anything reads it, and yet all the layers work in the same few arrays,
which stay in the processor's cache.

The memory past a row's width holds whatever was there before, which may be a NaN from another sequence.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shoal.checkpoint.tensors import Tensor
from shoal.worker.kernels.cpu.native.host import LANES, WIDEST_TILE, round_up
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.structs import Struct
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation


@dataclass(eq=False)
class _Array:
    """The memory that a buffer and its views will have."""

    shape: tuple[int, int]
    owner: Buffer
    values: Tensor | None = None


class BufferPlan:
    def __init__(self, rows: int) -> None:
        self.rows = rows  # the most in a step
        self._places: dict[Buffer, tuple[_Array, int]] = {}  # each buffer's array, and its first column there

    def new(self, width: int, copies: int = 1, spare: int = 0) -> Buffer:
        """It has `copies` rows for each row of a step. `spare` columns are added to its usual padding."""
        # Kernels read and write whole tiles. One vector more keeps rows from sharing a cache set.
        stride = round_up(width + spare, WIDEST_TILE * LANES) + LANES
        buffer = Buffer(values=None, stride=stride, width=width)
        self._places[buffer] = _Array((self.rows * copies, stride), buffer), 0
        return buffer

    def view(self, x: Buffer, start: int, stop: int) -> Buffer:
        if not 0 <= start <= stop <= x.width:
            raise ValueError(f"columns {start} to {stop} are not within rows of width {x.width}")
        view, (array, column) = Buffer(values=None, stride=x.stride, width=stop - start), self._places[x]
        self._places[view] = array, column + start
        return view

    def copies(self, x: Buffer) -> int:
        return self._places[x][0].shape[0] // self.rows

    def is_view(self, x: Buffer) -> bool:
        """If so, what lies past its width is not padding, and no kernel may write there."""
        return self._places[x][0].owner is not x

    def allocate(self, operations: Sequence[CpuOperation], result: Buffer) -> None:
        """Sets the `values` of each buffer that the operations use. Only `result` outlives them."""
        uses = [*(list(_buffers_in(operation)) for operation in operations), [result]]
        last_uses = {self._places[buffer][0]: number for number, used in enumerate(uses) for buffer in used}
        free: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for number, used in enumerate(uses):
            for buffer in used:
                array, column = self._places[buffer]
                if array.values is None:  # The memory that was freed last is the likeliest to be in a cache.
                    array.values = free[array.shape].pop() if free[array.shape] else mapped(array.shape)
                buffer.values = array.values[:, column:]
            for array in dict.fromkeys(self._places[buffer][0] for buffer in used):
                if last_uses[array] == number and array.values is not None:
                    free[array.shape].append(array.values)


def _buffers_in(struct: Struct) -> Iterator[Buffer]:
    for field in vars(struct).values():
        if isinstance(field, Buffer):
            yield field
        elif isinstance(field, Struct):
            yield from _buffers_in(field)
