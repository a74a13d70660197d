"""Records a model's forward pass as an array of operations, over buffers of a fixed capacity."""

from typing import NamedTuple

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.models.experts import Experts
from shoal.models.spec import ModelConfig
from shoal.worker.kernels.cpu.attention import parts_shape, span_rows
from shoal.worker.kernels.cpu.host import LANES, WIDEST_TILE, round_up
from shoal.worker.kernels.cpu.mapping import mapped
from shoal.worker.kernels.cpu.packing import Packed
from shoal.worker.kernels.cpu.records import DRAW, MODEL, OPERATION, ROUTER, ROWS, Kind, address, make_record
from shoal.worker.kernels.interface import PAGE_SIZE, Mixture, Model


class Capacity(NamedTuple):
    rows: int
    inbox: int


class Buffer(NamedTuple):
    array: Tensor  # [rows, stride]
    width: int


class Operations(NamedTuple):
    """With their address at hand, since numpy is slow to give one."""

    records: Tensor
    address: int


class Routing:
    """The memory that every layer's experts use in turn, for a step of up to `rows`."""

    def __init__(self, experts: Experts, rows: int) -> None:
        self.chosen = experts.chosen
        self._arrays = mapped((6, max(rows * experts.chosen + 1, experts.count)), np.dtype(np.int32))
        choices, weights, places, cursors, spans, chosen = map(address, self._arrays)
        self.copies = make_record(ROWS, spans=spans, chosen=chosen)
        self.router = make_record(
            ROUTER,
            **{name: value for name, value in vars(experts).items() if name in (ROUTER.names or ())},
            choices=choices,
            weights=weights,
            places=places,
            cursors=cursors,
            copies=address(self.copies),
        )


class Program:
    """Owns the memory that its operations point to, but for the weights and the cache."""

    def __init__(
        self, config: ModelConfig, model: Model[Packed, Tensor], cache: Tensor, capacity: Capacity
    ) -> None:
        self.capacity, self._config = capacity, config
        self.inbox = mapped((capacity.inbox,), np.dtype(np.int32))
        self.draws = mapped((capacity.rows,), DRAW)
        self._frequencies = config.rope.frequencies(config.head_size)
        self._angles = mapped((capacity.rows, config.head_size))
        self._parts = mapped(parts_shape(config.context_length, config.heads, cache.shape[-1] // PAGE_SIZE))
        self._model = make_record(
            MODEL,
            cache=address(cache),
            page_count=len(cache),
            page_floats=cache[0].size,
            vocab_size=config.vocab_size,
            kv_heads=config.kv_heads,
            group=config.heads // config.kv_heads,
            head_size=config.head_size,
            padded_head_size=cache.shape[-1] // PAGE_SIZE,
            span_rows=span_rows(config.heads // config.kv_heads),
            block_size=config.block_size,
            turning_pairs=len(self._frequencies),
            frequencies=address(self._frequencies),
            angles=address(self._angles),
            parts=address(self._parts),
            most_stretches=len(self._parts),
            norm_epsilon=config.norm_epsilon,
        )
        self._all_rows, self._logit_rows = make_record(ROWS), make_record(ROWS)
        self._rows = self._all_rows
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self._recorded: list[Tensor] = []
        self._routing = config.experts and Routing(config.experts, capacity.rows)
        self._expert_tables: list[Tensor] = []

        self._record(Kind.LAY_OUT, source=address(self.inbox), target=address(self._logit_rows))
        self.logits = model.forward(self)
        self.forward = self._finish()
        self._record(Kind.SAMPLE, self.logits, target=address(self.draws))
        self.sample = self._finish()

    def embed(self, table: Packed) -> Buffer:
        self._record(Kind.ANGLES)
        hidden = self._buffer("hidden", table.inputs)
        self._record(Kind.EMBED, hidden, hidden, **_matrix_fields(table))
        return hidden

    def norm(self, x: Buffer, scale: Tensor) -> Buffer:
        normed = self._buffer("normed", x.width)
        self._record(Kind.NORM, x, normed, weight=address(scale))
        return normed

    def project(self, x: Buffer, matrix: Packed) -> Buffer:
        projected = self._buffer("projected", matrix.outputs)
        self._record(Kind.PROJECT, x, projected, **_matrix_fields(matrix))
        return projected

    def project_gated(self, x: Buffer, matrix: Packed) -> Buffer:
        gated = self._buffer("gated", matrix.outputs // 2)
        self._record(Kind.PROJECT_GATED, x, gated, **_matrix_fields(matrix))
        return gated

    def project_onto(self, x: Buffer, matrix: Packed, residual: Buffer) -> Buffer:
        self._record(Kind.PROJECT_ONTO, x, residual, **_matrix_fields(matrix))
        return residual

    def mix_onto(self, x: Buffer, mixture: Mixture[Packed, Tensor], residual: Buffer) -> Buffer:
        assert self._routing
        router, chosen = address(self._routing.router), self._routing.chosen
        copies, results = (self._buffer(role, x.width, chosen) for role in ("copies", "experts' results"))
        gated = self._buffer("experts' gated", mixture.experts[0].gate_up.outputs // 2, chosen)
        self._record(Kind.ROUTE, self.project(x, mixture.router), router=router, bias=address(mixture.bias))
        self._record(Kind.SORT_BY_EXPERT, router=router)
        self._record(Kind.SCATTER, x, copies, router=router)
        for kind, source, target, matrices in (
            (Kind.PROJECT_GATED, copies, gated, [each.gate_up for each in mixture.experts]),
            (Kind.PROJECT, gated, results, [each.down for each in mixture.experts]),
        ):
            table = np.concatenate([make_record(OPERATION, **_matrix_fields(each)) for each in matrices])
            self._expert_tables.append(table)
            over = {"rows": address(self._routing.copies), "experts": address(table)}
            self._record(kind, source, target, **_matrix_fields(matrices[0]), **over)
        self._record(Kind.GATHER, results, residual, router=router)
        return residual

    def rotate_and_store(self, qkv: Buffer, layer: int, norms: tuple[Tensor, Tensor] | None) -> Buffer:
        weight, key_weight = map(address, norms or (None, None))
        self._record(Kind.ROTATE_AND_STORE, qkv, layer=layer, weight=weight, key_weight=key_weight)
        return Buffer(qkv.array, self._config.heads * self._config.head_size)

    def attend(self, queries: Buffer, layer: int) -> Buffer:
        attended = self._buffer("attended", queries.width)
        self._record(Kind.ATTEND, queries, attended, layer=layer)
        self._record(Kind.FOLD_STRETCHES, queries, attended)
        return attended

    def keep_logit_rows(self, hidden: Buffer, queries: Buffer) -> tuple[Buffer, Buffer]:
        self._rows = self._logit_rows
        kept = self._buffer("kept hidden", hidden.width), self._buffer("kept queries", queries.width)
        self._record(Kind.KEEP_LOGIT_ROWS, hidden, kept[0])
        self._record(Kind.KEEP_LOGIT_ROWS, queries, kept[1])
        return kept

    def _buffer(self, role: str, width: int, copies: int = 1) -> Buffer:
        """Every layer uses the same one for a role, so it stays in the processor's cache."""
        if (role, width) not in self._buffers:
            # Kernels read and write whole tiles. One vector more keeps rows from sharing a cache set.
            stride = round_up(width, WIDEST_TILE * LANES) + LANES
            self._buffers[role, width] = Buffer(mapped((self.capacity.rows * copies, stride)), width)
        return self._buffers[role, width]

    def _record(self, kind: Kind, x: Buffer | None = None, y: Buffer | None = None, **given: int) -> None:
        fields = {"kind": kind, "model": address(self._model), "rows": address(self._rows)}
        if x:
            fields.update(source=address(x.array), source_stride=x.array.shape[1], width=x.width)
        if y:
            fields.update(target=address(y.array), target_stride=y.array.shape[1])
        self._recorded.append(make_record(OPERATION, **fields | given))

    def _finish(self) -> Operations:
        records, self._recorded = np.concatenate(self._recorded), []
        return Operations(records, address(records))


def _matrix_fields(matrix: Packed) -> dict[str, int]:
    return {
        "width": matrix.inputs,
        "weight": address(matrix.planes),
        "format": matrix.format,
        "groups": matrix.planes.shape[1],
        "run_bytes": matrix.planes.shape[2],
        "bias": address(matrix.bias),
    }
