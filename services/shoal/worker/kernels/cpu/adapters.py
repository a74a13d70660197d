"""The slots for LoRA adapters, and the layout of an adapter's weights.

A slot is an entry in a table for each piece of each matrix. The weights have memory of their own, which is as
large as the adapter needs and keeps its float type. So an empty slot costs nothing, whatever the rank limit.

The `down` matrices of one matrix's updates are stacked, and take a row to its reduced row. `up` is cut into
the same panels as the piece that it adds to. Each panel reads a run of the reduced row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shoal.checkpoint.tensors import FLOAT32, Tensor, widen
from shoal.worker.kernels.adapters import AdaptableMatrix, AdapterRoom, AdapterUpdates, LowRank
from shoal.worker.kernels.cpu.low_rank_tiles import DOWN_RANKS
from shoal.worker.kernels.cpu.native.host import LANES, WIDEST_TILE, round_up
from shoal.worker.kernels.cpu.native.mapping import Slabs, mapped
from shoal.worker.kernels.cpu.native.structs import Address, Floats, Ints, Struct
from shoal.worker.kernels.cpu.packing import FORMATS
from shoal.worker.kernels.cpu.weights import CpuMatrix

NO_UPDATE = -1
_SLAB_GROWTH = 2  # Room for the padding. What is not used takes no memory.


class PackedUpdates(Struct):
    """What one adapter adds to one piece of a matrix. In an empty entry, every field is zero."""

    format: int
    down: Address  # [down_rank, inputs rounded up to LANES]
    down_rank: int  # a multiple of DOWN_RANKS
    rank_bytes: int
    scales: Floats  # [down_rank]
    reduced_width: int  # Past down_rank, a reduced row has zeros, for the panels that read so far.
    up: Address  # [panels, up_rank, LANES]
    up_rank: int
    panel_bytes: int
    first_ranks: Ints  # [panels]: where each starts to read the reduced row, or NO_UPDATE


class _Placed(NamedTuple):
    """The part of an update that falls in one section, whose first output is number 0."""

    first_output: int
    up: Tensor
    first_rank: int  # in the reduced row
    column: int  # where its ranks start in its first panel, which may begin with another update


class AdapterSlots:
    """Outlives the programs, which point into its table."""

    def __init__(self, room: AdapterRoom[CpuMatrix] | None) -> None:
        self._room = room = room or AdapterRoom(slots=0, most_rank=0, matrices=())
        self.count = room.slots
        most_updates = max((each.most_updates for each in room.matrices), default=0)
        self.most_reduced_width = 2 * round_up(most_updates * room.most_rank, LANES)
        self._first_pieces = [0, *accumulate(len(each.matrix) for each in room.matrices)]
        self._places = {id(each.matrix): place for place, each in enumerate(room.matrices)}
        self._table = mapped((self._first_pieces[-1], room.slots), PackedUpdates.dtype)
        self._held: dict[int, tuple[Slabs, dict[int, PackedUpdates]]] = {}  # keeps each slot's memory alive

    def find(self, matrix: CpuMatrix) -> tuple[Sequence[PackedUpdates], int] | None:
        """If the matrix is adaptable: for each piece, all slots' entries side by side; and `most_updates`."""
        if (place := self._places.get(id(matrix))) is None:
            return None
        entries = self._table[self._first_pieces[place] : self._first_pieces[place + 1]]
        return list(entries), self._room.matrices[place].most_updates

    def load(self, slot: int, updates: AdapterUpdates) -> None:
        if not 0 <= slot < self.count:
            raise ValueError(f"there is no adapter slot {slot}, but {self.count} slots")
        for place, some in updates.items():
            _require_fit(some, self._room.matrices[place], self._room.most_rank)
        self._table[:, slot] = np.zeros((), PackedUpdates.dtype)
        size = sum(each.down.nbytes + each.up.nbytes for some in updates.values() for each in some)
        slabs, _ = self._held.pop(slot, (None, None))
        # Adapters often have one shape, and fresh memory would take longer to get than to fill.
        if slabs and slabs.slab_bytes == _SLAB_GROWTH * size:
            slabs.clear()
        else:
            slabs = Slabs(_SLAB_GROWTH * size)
        packed: dict[int, PackedUpdates] = {}
        for place, some in updates.items():
            if some:
                packed.update(
                    enumerate(_pack(some, self._room.matrices[place], slabs), self._first_pieces[place])
                )
        self._held[slot] = slabs, packed
        for piece, each in packed.items():
            self._table[piece, slot] = each.memory[0]


def _require_fit(updates: Sequence[LowRank], matrix: AdaptableMatrix[CpuMatrix], most_rank: int) -> None:
    """Kernels trust these sizes."""
    if len(updates) > matrix.most_updates:
        raise ValueError(f"{len(updates)} updates of a matrix that has room for {matrix.most_updates}")
    for each in updates:
        (rank, inputs), (outputs, up_rank) = each.down.shape, each.up.shape
        fits_outputs = 0 <= each.first_output <= matrix.outputs - outputs
        if not (fits_outputs and inputs == matrix.inputs and rank == up_rank <= most_rank):
            raise ValueError(
                f"an update of {each.up.shape} by {each.down.shape} from output {each.first_output} does not"
                f" fit a matrix of {(matrix.outputs, matrix.inputs)} with a rank of at most {most_rank}"
            )


def _pack(
    updates: Sequence[LowRank], matrix: AdaptableMatrix[CpuMatrix], slabs: Slabs
) -> list[PackedUpdates]:
    updates = sorted(_in_one_type(updates), key=lambda each: each.first_output)
    dtype = updates[0].down.dtype
    first_ranks = [0, *accumulate(len(each.down) for each in updates)]
    rank = round_up(first_ranks[-1], DOWN_RANKS)
    down = slabs.take((rank, round_up(matrix.inputs, LANES)), dtype)
    scales = slabs.take((rank,), FLOAT32)
    for each, first in zip(updates, first_ranks, strict=False):
        down[first : first + len(each.down), : matrix.inputs] = each.down
        scales[first : first + len(each.down)] = each.scale

    ups = [
        _pack_up([_place(updates, first_ranks, outputs) for outputs in sections], panels, dtype, slabs)
        for sections, panels in _sections(matrix)
    ]
    reduced_width = max(int(firsts.max()) + up.shape[1] for up, firsts in ups)
    return [
        PackedUpdates(
            format=FORMATS[dtype],
            down=down,
            down_rank=rank,
            rank_bytes=down.strides[0],
            scales=scales,
            reduced_width=reduced_width,
            up=up,
            up_rank=up.shape[1],
            panel_bytes=up[0].nbytes,
            first_ranks=firsts,
        )
        for up, firsts in ups
    ]


def _sections(matrix: AdaptableMatrix[CpuMatrix]) -> Iterator[tuple[list[range], int]]:
    """For each piece, the runs of outputs whose panels take turns in it, and its number of panels."""
    first = 0
    for piece in matrix.matrix:
        panels, half = round_up(piece.outputs, WIDEST_TILE * LANES) // LANES, matrix.outputs // 2
        if piece.gated:
            yield [range(half), range(half, 2 * half)], panels
        else:
            yield [range(first, first + piece.outputs)], panels
        first += piece.outputs


def _place(updates: Sequence[LowRank], first_ranks: Sequence[int], outputs: range) -> list[_Placed]:
    placed: list[_Placed] = []
    panel_starts: dict[int, int] = {}  # the first rank that each panel reads, for those where an update ends
    for each, first_rank in zip(updates, first_ranks, strict=False):
        start = max(each.first_output, outputs.start)
        stop = min(each.first_output + len(each.up), outputs.stop)
        if start < stop:
            up, first = each.up[start - each.first_output : stop - each.first_output], start - outputs.start
            placed.append(
                _Placed(first, up, first_rank, first_rank - panel_starts.get(first // LANES, first_rank))
            )
            panel_starts.setdefault((first + len(up) - 1) // LANES, first_rank)
    return placed


def _pack_up(
    sections: Sequence[list[_Placed]], panels: int, dtype: np.dtype[Any], slabs: Slabs
) -> tuple[Tensor, Tensor]:
    rank = max((each.column + each.up.shape[1] for section in sections for each in section), default=0)
    first_ranks, up = slabs.take((panels,), np.dtype(np.int32)), slabs.take((panels, rank, LANES), dtype)
    first_ranks[:] = NO_UPDATE
    for number, section in enumerate(sections):
        own_firsts = first_ranks[number :: len(sections)]
        by_output = np.zeros((len(own_firsts) * LANES, rank), dtype)
        for first, values, first_rank, column in section:
            end, own_rank = first + len(values), values.shape[1]
            second_panel = min(end, round_up(first + 1, LANES))
            by_output[first:second_panel, column : column + own_rank] = values[: second_panel - first]
            by_output[second_panel:end, :own_rank] = values[second_panel - first :]
            own_firsts[first // LANES : -(-end // LANES)] = first_rank
            own_firsts[first // LANES] = first_rank - column
        up[number :: len(sections)] = by_output.reshape(len(own_firsts), LANES, rank).swapaxes(1, 2)
    return up, first_ranks


def _in_one_type(updates: Sequence[LowRank]) -> Sequence[LowRank]:
    first, *others = {tensor.dtype for each in updates for tensor in (each.down, each.up)}
    if first in FORMATS and not others:
        return updates
    return [replace(each, down=widen(each.down), up=widen(each.up)) for each in updates]
