"""Records a model's forward pass as a list of operations, over buffers of a fixed capacity."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.models.parameters import MixtureWeights, MlpWeights, NormWeights
from shoal.models.spec import Attention, Mixture, ModelSpec
from shoal.worker.kernels.backend import ForwardPass
from shoal.worker.kernels.cpu.cache import LayerCache
from shoal.worker.kernels.cpu.draws import PackedDraw
from shoal.worker.kernels.cpu.integer.packing import RUN_OUTPUTS, IntegerMatrix
from shoal.worker.kernels.cpu.native.host import LANES, WIDEST_TILE, round_up
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.structs import side_by_side
from shoal.worker.kernels.cpu.operations.attention import Attend, MergePartitions, partials_shape, span_rows
from shoal.worker.kernels.cpu.operations.embedding import Embed, EmbedIntegers
from shoal.worker.kernels.cpu.operations.experts import Gather, Route, Routing, Scatter, SortByExpert
from shoal.worker.kernels.cpu.operations.integer_linear import (
    ProjectIntegers,
    RoundedRows,
    RoundRows,
    allocate_rounded_rows,
)
from shoal.worker.kernels.cpu.operations.linear import Epilogue, Project
from shoal.worker.kernels.cpu.operations.norm import Normalize, PackedNorm
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet
from shoal.worker.kernels.cpu.operations.residual import Add, KeepLogitRows
from shoal.worker.kernels.cpu.operations.rotation import ComputeAngles, RotateAndStore
from shoal.worker.kernels.cpu.operations.sampling import Sample
from shoal.worker.kernels.cpu.operations.step_layout import LayOut
from shoal.worker.kernels.cpu.packing import PackedMatrix
from shoal.worker.kernels.cpu.thread_pool import OperationList
from shoal.worker.kernels.cpu.weights import CpuMatrix, Piece

_INT32 = np.dtype(np.int32)


class Capacity(NamedTuple):
    rows: int
    inbox: int


class Program:
    """Implements kernels/operations.py by recording. It owns its buffers, and no weights or cache."""

    def __init__(
        self,
        spec: ModelSpec,
        model: ForwardPass[CpuMatrix, Tensor],
        caches: Sequence[LayerCache],
        page_counts: Sequence[int],
        capacity: Capacity,
    ) -> None:
        self.capacity, self._spec, self._caches = capacity, spec, caches
        self.inbox = mapped((capacity.inbox,), _INT32)
        self.draws = cast(Any, mapped((capacity.rows,), PackedDraw.dtype))
        self._partials = mapped(partials_shape(spec))
        self._rows, self._logit_rows = RowSet(), RowSet()
        self._buffers: dict[object, Buffer] = {}
        self._rounded: dict[object, RoundedRows] = {}
        self._routings: dict[Mixture, Routing] = {}
        self._recorded: list[CpuOperation] = [
            LayOut(
                rows=self._rows,
                logit_rows=self._logit_rows,
                inbox=self.inbox,
                cache_groups=len(page_counts),
                page_counts=np.array(page_counts, _INT32),
                vocab_size=spec.vocab_size,
                context_length=spec.context_length,
                block_size=spec.block_size,
                span_rows=span_rows(spec),
            )
        ]
        self.logits = model.forward(self)
        self.forward = OperationList(self._recorded)
        self.sample = OperationList([Sample(rows=self._logit_rows, logits=self.logits, draws=self.draws)])

    def embed(self, table: CpuMatrix, scale: float) -> Buffer:
        return self._look_up(table[0], self._buffer("hidden", table[0].inputs), scale=scale)

    def embed_positions(self, table: CpuMatrix, onto: Buffer) -> Buffer:
        return self._look_up(table[0], onto, by_position=True)

    def norm(self, x: Buffer, weights: NormWeights[Tensor]) -> Buffer:
        normed = self._buffer("normed", x.width)
        self._recorded.append(Normalize(rows=self._rows, source=x, target=normed, norm=_pack_norm(weights)))
        return normed

    def add(self, x: Buffer, onto: Buffer) -> Buffer:
        self._recorded.append(Add(rows=self._rows, source=x, target=onto))
        return onto

    def project(self, x: Buffer, matrix: CpuMatrix, onto: Buffer | None = None) -> Buffer:
        outputs, column = sum(piece.outputs for piece in matrix), 0
        # A piece writes whole tiles from wherever it starts. The next piece overwrites the excess.
        target = onto or replace(
            self._buffer("projected", outputs + RUN_OUTPUTS * (len(matrix) > 1)), width=outputs
        )
        for piece in matrix:
            columns = replace(target, values=target.values[:, column:])
            self._multiply(x, [piece], columns, Epilogue.ADD if onto else Epilogue.STORE)
            column += piece.outputs
        return target

    def project_up(self, x: Buffer, mlp: MlpWeights[CpuMatrix]) -> Buffer:
        target, epilogue = self._buffer("activated", mlp.spec.size), Epilogue[mlp.spec.activation.name]
        self._multiply(x, mlp.up, target, epilogue)
        return target

    def mix_experts(
        self, x: Buffer, mixture: MixtureWeights[CpuMatrix, Tensor], onto: Buffer | None
    ) -> Buffer:
        rows, routing, chosen = self._rows, self._routing(mixture.spec), mixture.spec.chosen
        logits, target = self._buffer("router", mixture.spec.count), onto or self._buffer("mixed", x.width)
        copies, results = (self._buffer(role, x.width, chosen) for role in ("copies", "experts' results"))
        activated = self._buffer("experts' activated", mixture.spec.mlp_size, chosen)
        self._multiply(x, mixture.router, logits, Epilogue.STORE)
        self._recorded += [
            Route(rows=rows, routing=routing, logits=logits, bias=mixture.bias),
            SortByExpert(rows=rows, routing=routing),
            Scatter(rows=rows, routing=routing, source=x, copies=copies),
        ]
        ups, downs = zip(*((expert.up[0], expert.down[0]) for expert in mixture.experts), strict=True)
        self._multiply(copies, ups, activated, Epilogue.SILU, routing.copies)
        self._multiply(activated, downs, results, Epilogue.STORE, routing.copies)
        self._recorded.append(
            Gather(rows=rows, routing=routing, results=results, target=target, adds=onto is not None)
        )
        return target

    def rotate_and_store(
        self, qkv: Buffer, layer: int, norms: tuple[NormWeights[Tensor], NormWeights[Tensor]] | None
    ) -> Buffer:
        attention, cache = self._spec.layers[layer].mixer, self._caches[layer]
        query_norm, key_norm = map(_pack_norm, norms) if norms else (PackedNorm(), PackedNorm())
        angles = self._angles(attention)
        self._recorded.append(
            RotateAndStore(
                rows=self._rows, qkv=qkv, angles=angles, query_norm=query_norm, key_norm=key_norm, cache=cache
            )
        )
        return replace(qkv, width=attention.heads * attention.head_size)

    def attend(self, queries: Buffer, layer: int) -> Buffer:
        attend = Attend(
            rows=self._rows,
            queries=queries,
            target=self._buffer("attended", queries.width),
            cache=self._caches[layer],
            scale=self._spec.layers[layer].mixer.scale,
            partials=self._partials,
            most_partitions=len(self._partials),
        )
        self._recorded += [attend, MergePartitions(rows=self._rows, attend=attend)]
        return attend.target

    def keep_logit_rows(self, hidden: Buffer, queries: Buffer) -> tuple[Buffer, Buffer]:
        self._rows = self._logit_rows
        kept = self._buffer("kept hidden", hidden.width), self._buffer("kept queries", queries.width)
        self._recorded.append(KeepLogitRows(rows=self._rows, source=hidden, target=kept[0]))
        self._recorded.append(KeepLogitRows(rows=self._rows, source=queries, target=kept[1]))
        return kept

    def all_reduce(self, x: Buffer) -> Buffer:
        """This back end is always the only rank: parallel/placement.py refuses more."""
        return x

    def all_gather(self, x: Buffer, width: int) -> Buffer:
        return replace(x, width=width)

    def _look_up(self, table: Piece, target: Buffer, **options: Any) -> Buffer:
        if isinstance(table, PackedMatrix):
            self._recorded.append(Embed(rows=self._rows, table=table, target=target, **options))
        else:
            self._recorded.append(EmbedIntegers(rows=self._rows, table=table, target=target, **options))
        return target

    def _multiply(
        self,
        x: Buffer,
        pieces: Sequence[Piece],
        target: Buffer,
        epilogue: Epilogue,
        copies: RowSet | None = None,
    ) -> None:
        """By one piece of a matrix. With `copies`, the rows sorted by expert, there is a piece for each."""
        shared: dict[str, Any] = {"rows": copies or self._rows, "by_expert": copies is not None}
        if (matrix := _of_one_kind(pieces, PackedMatrix, "planes")) is not None:
            self._recorded.append(
                Project(source=x, target=target, matrix=matrix, epilogue=epilogue, **shared)
            )
        if (matrix := _of_one_kind(pieces, IntegerMatrix, "runs")) is not None:
            if x.values.shape not in self._rounded:
                self._rounded[x.values.shape] = allocate_rounded_rows(*x.values.shape)
            rounded = self._rounded[x.values.shape]
            self._recorded += [
                RoundRows(source=x, target=rounded, matrix=matrix, **shared),
                ProjectIntegers(source=rounded, target=target, matrix=matrix, epilogue=epilogue, **shared),
            ]

    def _buffer(self, role: object, width: int, copies: int = 1) -> Buffer:
        """Every layer uses the same buffer for a role, so that the buffer stays in the processor's cache."""
        if (key := (role, width, copies)) not in self._buffers:
            # Kernels read and write whole tiles. One vector more keeps rows from sharing a cache set.
            stride = round_up(width, WIDEST_TILE * LANES) + LANES
            values = mapped((self.capacity.rows * copies, stride))
            self._buffers[key] = Buffer(values=values, stride=stride, width=width)
        return self._buffers[key]

    def _angles(self, attention: Attention) -> Buffer:
        """The first layer that has a rope computes its angles for all the others."""
        if not (rope := attention.rope):
            return self._buffer("no angles", 0)
        frequencies, known = rope.frequencies(attention.head_size), len(self._buffers)
        angles = self._buffer((rope, attention.head_size), 2 * len(frequencies))
        if len(self._buffers) > known:
            self._recorded.append(
                ComputeAngles(
                    rows=self._rows, frequencies=frequencies, magnitude=rope.magnitude, target=angles
                )
            )
        return angles

    def _routing(self, mixture: Mixture) -> Routing:
        if mixture not in self._routings:
            arrays = mapped((6, max(self.capacity.rows * mixture.chosen + 1, mixture.count)), _INT32)
            choices, weights, places, cursors, spans, chosen = arrays
            rules = {name: each for name, each in vars(mixture).items() if name in Routing.numba_type.members}
            self._routings[mixture] = Routing(
                **rules,
                choices=choices,
                weights=weights,
                places=places,
                cursors=cursors,
                copies=RowSet(spans=spans, chosen=chosen),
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


def _pack_norm(weights: NormWeights[Tensor]) -> PackedNorm:
    return PackedNorm(scale=weights.scale, bias=weights.bias, epsilon=weights.spec.epsilon)
