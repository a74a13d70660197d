"""Products whose rows have adapters. All of `down` must be done before any of `up`, so they take two stages.

In a step with many adapters, each of their weights serves one row, and together they can outweigh the model.
The model's own product is then bound by arithmetic, and theirs by memory. So each chunk multiplies by the
model's weights while it prefetches some of the adapters', and then uses those from the second-level cache.
For that, the first stage takes a share of the product's groups of outputs, and holds their sums. The second
takes the other groups, and finishes all of them. No bit of a result depends on that share.
"""

from shoal.worker.kernels.cpu.native.jit import inlined, kernel
from shoal.worker.kernels.cpu.native.modules import address_of
from shoal.worker.kernels.cpu.native.structs import Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import Pointer
from shoal.worker.kernels.cpu.operations.linear import (
    GROUP_COLUMNS,
    SUMS_FLOATS,
    Project,
    count_blocks,
    finish_rows,
    multiply_group,
)
from shoal.worker.kernels.cpu.operations.low_rank import (
    MOST_FETCHES,
    Adaptation,
    Patch,
    add_updates,
    count_adapters,
    items_of,
    list_downs,
    list_ups,
    reduce_rows,
    share_of,
)
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet, row_of
from shoal.worker.kernels.cpu.packing import PackedMatrix
from shoal.worker.kernels.cpu.tiles import FEWEST_FETCHING_ROWS

MOST_EARLY_GROUPS = 256
_FEWEST_CHUNKS = 4  # for each thread, in a product that is worth dividing between the stages
_FEW_SPANS, _CHUNKS_PER_FEW_SPAN = 8, 4


class ReduceRows(CpuOperation):
    """Only `down`, for a quantized matrix. Its product is too quick to hide the reading of adapters."""

    source: Buffer
    adaptation: Adaptation

    @kernel
    def count_chunks(self) -> int:
        return _count_down_chunks(self.rows) if count_adapters(self.rows, self.adaptation) else 0

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        reduce_rows(self.rows, self.adaptation, self.source, chunk, chunks)


class Stages(Struct):
    """What the two stages of one product of floats share. The first fills in the last two fields."""

    project: Project
    adaptation: Adaptation
    held: Floats  # [early groups, rows, GROUP_COLUMNS]
    most_early_groups: int
    has_updates: bool = False
    early_groups: int = 0


def plan_early_groups(matrix: PackedMatrix, most_updates: int, threads: int) -> int:
    """The first stage's share of the groups is that of `down` in the weights of an adapter of one rank."""
    if matrix.groups < _FEWEST_CHUNKS * threads:
        return 0
    share = most_updates * matrix.inputs / (most_updates * matrix.inputs + matrix.outputs)
    most = min(matrix.groups - threads, MOST_EARLY_GROUPS)
    return min(round(share * matrix.groups / threads), most // threads) * threads


class StartAdaptedProduct(CpuOperation):
    """A chunk is a share of `down`. With many adapters, it is also one early group for one block of rows."""

    stages: Stages

    def scratch_floats(self) -> int:
        return 2 * MOST_FETCHES

    @kernel
    def count_chunks(self) -> int:
        stages, rows = self.stages, self.rows
        adapters = count_adapters(rows, stages.adaptation)
        stages.has_updates = adapters > 0
        stages.early_groups = stages.most_early_groups if adapters >= FEWEST_FETCHING_ROWS else 0
        if stages.early_groups:
            return count_blocks(rows, stages.project.matrix) * stages.early_groups
        return _count_down_chunks(rows) if adapters else 0

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        stages, rows, fetches = self.stages, self.rows, address_of(scratch)
        if stages.early_groups:
            patch = _patch(rows.count, chunk, chunks, stages.early_groups, 0)
            count = list_downs(rows, stages.adaptation, chunk, chunks, fetches)
            _multiply(stages, patch, _held(stages, patch), fetches, count)
        reduce_rows(rows, stages.adaptation, stages.project.source, chunk, chunks)


class FinishAdaptedProduct(CpuOperation):
    """A chunk is one of the other groups for one block of rows, and a share of the sums that are held."""

    stages: Stages

    def scratch_floats(self) -> int:
        return SUMS_FLOATS + 2 * MOST_FETCHES

    @kernel
    def count_chunks(self) -> int:
        matrix = self.stages.project.matrix
        return count_blocks(self.rows, matrix) * (matrix.groups - self.stages.early_groups)

    @kernel
    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        stages, rows, early = self.stages, self.rows, self.stages.early_groups
        own = _patch(rows.count, chunk, chunks, stages.project.matrix.groups - early, early)
        fetches, count = address_of(scratch + SUMS_FLOATS), 0
        if stages.has_updates:
            count = list_ups(rows, stages.adaptation, own, fetches, count)
        for group in items_of(early, chunk, chunks):
            first, end = share_of(rows.count, group, early, chunk, chunks)
            count = list_ups(rows, stages.adaptation, (first, end, group), fetches, count)
        _multiply(stages, own, scratch, fetches, count)
        _finish(stages, own, scratch)
        for group in items_of(early, chunk, chunks):
            first, end = share_of(rows.count, group, early, chunk, chunks)
            _finish(stages, (first, end, group), _held(stages, (first, end, group)))


@kernel
def _count_down_chunks(rows: RowSet) -> int:
    return rows.span_count * (_CHUNKS_PER_FEW_SPAN if rows.span_count < _FEW_SPANS else 1)


@kernel
def _patch(rows: int, chunk: int, chunks: int, groups: int, first_group: int) -> Patch:
    (block, group), blocks = divmod(chunk, groups), chunks // groups
    return rows * block // blocks, rows * (block + 1) // blocks, first_group + group


@kernel
def _held(stages: Stages, patch: Patch) -> Pointer:
    first, _, group = patch
    return stages.held + (group * stages.project.rows.count + first) * GROUP_COLUMNS


@inlined
def _multiply(stages: Stages, patch: Patch, sums: Pointer, fetches: int, count: int) -> None:
    (first, end, group), x, matrix = patch, stages.project.source, stages.project.matrix
    multiply_group(matrix, group, (row_of(x, first), x.stride, end - first), sums, fetches, count)


@kernel
def _finish(stages: Stages, patch: Patch, sums: Pointer) -> None:
    (first, end, group), project = patch, stages.project
    if stages.has_updates:
        add_updates(project.rows, stages.adaptation, patch, sums)
    matrix, target = project.matrix, (row_of(project.target, first), project.target.stride, end - first)
    finish_rows(matrix.bias, matrix.gated, project.epilogue, sums, target, group)
