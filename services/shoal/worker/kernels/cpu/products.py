"""Chooses the operations that multiply rows by a matrix, by each head's matrix, or by their experts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.models.spec import Mixture
from shoal.models.weights import MixtureWeights
from shoal.worker.kernels.cpu.activations import Epilogue
from shoal.worker.kernels.cpu.adapters import AdapterSlots
from shoal.worker.kernels.cpu.buffers import BufferPlan
from shoal.worker.kernels.cpu.integer.packing import IntegerMatrix
from shoal.worker.kernels.cpu.native.host import LANES, STREAMS, WIDEST_TILE, round_up
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.structs import side_by_side
from shoal.worker.kernels.cpu.operations.adapted_heads import UpdateHeads
from shoal.worker.kernels.cpu.operations.adapted_linear import (
    MOST_EARLY_GROUPS,
    FinishAdaptedProduct,
    ReduceRows,
    Stages,
    StartAdaptedProduct,
    plan_early_groups,
)
from shoal.worker.kernels.cpu.operations.experts import Gather, Route, Routing, Scatter, SortByExpert
from shoal.worker.kernels.cpu.operations.integer_linear import (
    ProjectIntegers,
    RoundedRows,
    RoundRows,
    allocate_rounded_rows,
)
from shoal.worker.kernels.cpu.operations.linear import GROUP_COLUMNS, Project
from shoal.worker.kernels.cpu.operations.low_rank import Adaptation
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet
from shoal.worker.kernels.cpu.operations.residual import Copy
from shoal.worker.kernels.cpu.packing import PackedMatrix
from shoal.worker.kernels.cpu.stacked_adapters import StackSlots
from shoal.worker.kernels.cpu.weights import CpuMatrix, Piece


class Products:
    """Each method yields the operations to record. All of a program's products use its memory in turn."""

    def __init__(
        self, buffers: BufferPlan, adapters: AdapterSlots | None, stacks: StackSlots | None, threads: int
    ) -> None:
        self._buffers, self._adapters, self._threads = buffers, adapters, threads
        self._stacks = stacks
        self._reduced_copies: dict[int, Tensor] = {}  # by the copies of each row
        self._rounded: dict[tuple[int, int], RoundedRows] = {}
        self._routings: dict[Mixture, Routing] = {}
        if adapters:  # One vector more keeps the reduced rows from sharing a cache set.
            self._reduced = mapped((buffers.rows, adapters.most_reduced_width + LANES))
            self._held_sums = mapped((MOST_EARLY_GROUPS, buffers.rows, GROUP_COLUMNS))

    def by_matrix(
        self, rows: RowSet, x: Buffer, matrix: CpuMatrix, target: Buffer, epilogue: Epilogue
    ) -> Iterator[CpuOperation]:
        """A piece writes whole tiles from wherever it starts. The next piece overwrites the excess."""
        column = 0
        for number, piece in enumerate(matrix):
            columns = self._buffers.view(target, column, target.width)
            *preparing, product = self._multiply(rows, x, [piece], columns, epilogue)
            yield from preparing
            yield from self._adapted(product, x, matrix, number)
            column += piece.outputs

    def by_heads(self, rows: RowSet, x: Buffer, heads: CpuMatrix, target: Buffer) -> Iterator[CpuOperation]:
        size = heads[0].outputs
        written = round_up(size, WIDEST_TILE * LANES)
        if written == size:
            yield from self._multiply_heads(rows, x, heads, target)
            return
        # Each head's tiles would overwrite the next head's results, so they are kept apart at first.
        apart, view = self._buffers.new(len(heads) * written), self._buffers.view
        yield from self._multiply_heads(rows, x, heads, apart)
        for head in range(len(heads)):
            source = view(apart, head * written, head * written + size)
            yield Copy(rows=rows, source=source, target=view(target, head * size, (head + 1) * size))

    def by_experts(
        self,
        rows: RowSet,
        x: Buffer,
        routed_by: Buffer,
        mixture: MixtureWeights[CpuMatrix, Tensor],
        target: Buffer,
        adds: bool,
    ) -> Iterator[CpuOperation]:
        spec, routing, new = mixture.spec, self._routing(mixture.spec), self._buffers.new
        logits, activated = new(spec.count), new(spec.mlp_size, spec.chosen)
        copies, results = new(x.width, spec.chosen), new(x.width, spec.chosen)
        yield from self.by_matrix(rows, routed_by, mixture.router, logits, Epilogue.STORE)
        yield Route(
            rows=rows, routing=routing, logits=logits, bias=mixture.bias, scales=mixture.expert_scales
        )
        yield SortByExpert(rows=rows, routing=routing, is_adapted=self._stacks is not None)
        yield Scatter(rows=rows, routing=routing, source=x, copies=copies)
        ups, downs = zip(*((expert.up, expert.down) for expert in mixture.experts), strict=True)
        yield from self._multiply_experts(routing, copies, ups, activated, Epilogue[spec.activation.name])
        yield from self._multiply_experts(routing, activated, downs, results, Epilogue.STORE)
        yield Gather(rows=rows, routing=routing, results=results, target=target, adds=adds)

    def _multiply_heads(
        self, rows: RowSet, x: Buffer, heads: CpuMatrix, target: Buffer
    ) -> Iterator[CpuOperation]:
        yield from self._multiply(rows, x, heads, target, Epilogue.STORE, heads=len(heads))
        if self._stacks and (entries := self._stacks.find(heads)) is not None:
            yield UpdateHeads(
                rows=rows,
                source=x,
                target=target,
                entries=entries,
                heads=len(heads),
                most_rank=self._stacks.most_rank,
            )

    def _multiply_experts(
        self, routing: Routing, x: Buffer, experts: Sequence[CpuMatrix], target: Buffer, epilogue: Epilogue
    ) -> Iterator[CpuOperation]:
        pieces = [each[0] for each in experts]
        operations = self._multiply(routing.copies, x, pieces, target, epilogue, by_expert=True)
        if not self._stacks or (entries := self._stacks.find(experts[0])) is None:
            yield from operations
            return
        stride = round_up(self._stacks.most_rank, LANES) + LANES
        if routing.chosen not in self._reduced_copies:
            self._reduced_copies[routing.chosen] = mapped((self._buffers.rows * routing.chosen, stride))
        adaptation = Adaptation(by_slot=entries, reduced=self._reduced_copies[routing.chosen], stride=stride)
        yield ReduceRows(rows=routing.runs, source=x, adaptation=adaptation)
        for each in operations:
            if isinstance(each, Project | ProjectIntegers):
                yield replace(each, is_adapted=True, adaptation=adaptation)
            else:
                yield each

    def _multiply(
        self,
        rows: RowSet,
        x: Buffer,
        pieces: Sequence[Piece],
        target: Buffer,
        epilogue: Epilogue,
        by_expert: bool = False,
        heads: int = 1,
    ) -> Iterator[CpuOperation]:
        """By one piece of a matrix, or by a piece for each expert or head."""
        shared: dict[str, Any] = {"rows": rows, "by_expert": by_expert}
        copies = self._buffers.copies(x)
        if (matrix := _of_one_kind(pieces, PackedMatrix, "planes")) is not None:
            source = x
            # Tiles read their inputs in whole turns. The excess has weights of zero, but must be no NaN.
            if pieces[0].inputs % (2 * STREAMS):
                source = self._buffers.new(x.width, copies)
                yield Copy(rows=rows, source=x, target=source)
            yield Project(
                source=source, target=target, matrix=matrix, epilogue=epilogue, heads=heads, **shared
            )
        if (matrix := _of_one_kind(pieces, IntegerMatrix, "runs")) is not None:
            if (shape := (self._buffers.rows * copies, x.width)) not in self._rounded:
                self._rounded[shape] = allocate_rounded_rows(*shape)
            rounded = self._rounded[shape]
            yield RoundRows(source=x, target=rounded, matrix=matrix, **shared)
            yield ProjectIntegers(source=rounded, target=target, matrix=matrix, epilogue=epilogue, **shared)

    def _adapted(
        self, product: CpuOperation, x: Buffer, matrix: CpuMatrix, number: int
    ) -> Iterator[CpuOperation]:
        """The product by that piece of the matrix, with the updates of its rows' adapters."""
        if not self._adapters or not (adaptable := self._adapters.find(matrix)):
            yield product
            return
        rows, piece, (entries, most_updates) = product.rows, matrix[number], adaptable
        adaptation = Adaptation(by_slot=entries[number], reduced=self._reduced, stride=self._reduced.shape[1])
        if isinstance(product, ProjectIntegers):
            if number == 0:  # The pieces share their `down`.
                yield ReduceRows(rows=rows, source=x, adaptation=adaptation)
            yield replace(product, is_adapted=True, adaptation=adaptation)
            return
        assert isinstance(product, Project)
        assert isinstance(piece, PackedMatrix)
        early = plan_early_groups(piece, most_updates, self._threads)
        stages = Stages(project=product, adaptation=adaptation, held=self._held_sums, most_early_groups=early)
        yield StartAdaptedProduct(rows=rows, stages=stages)
        yield FinishAdaptedProduct(rows=rows, stages=stages)

    def _routing(self, mixture: Mixture) -> Routing:
        if mixture not in self._routings:
            length = max(self._buffers.rows * mixture.chosen + 1, mixture.count)
            choices, weights, places, cursors, spans, chosen, runs, firsts, updates = mapped(
                (9, length), np.dtype(np.int32)
            )
            rules = {name: each for name, each in vars(mixture).items() if name in Routing.numba_type.members}
            self._routings[mixture] = Routing(
                **rules,
                choices=choices,
                weights=weights,
                places=places,
                cursors=cursors,
                copies=RowSet(spans=spans, chosen=chosen, sequences=firsts, adapter_slots=updates),
                runs=RowSet(spans=runs, sequences=firsts, adapter_slots=updates),
            )
        return self._routings[mixture]


def _of_one_kind(pieces: Sequence[Piece], kind: type[Piece], weights_field: str) -> Any:
    """The pieces side by side, or None if none is of this kind.

    Some of a layer's experts may be quantized and others not. An expert of the other kind gets a stand-in
    without weights, which the product skips.
    """
    if not (first := next((piece for piece in pieces if isinstance(piece, kind)), None)):
        return None
    no_weights: dict[str, Any] = {weights_field: None}
    stand_in = replace(first, **no_weights)
    return side_by_side([piece if isinstance(piece, kind) else stand_in for piece in pieces])
