"""Records a model's forward pass as an array of operations, over buffers for up to `capacity` rows."""

from typing import NamedTuple

import numpy as np

from shoal.worker.kernels.cpu.host import LANES, WIDEST_TILE, round_up
from shoal.worker.kernels.cpu.packing import Packed, mapped
from shoal.worker.kernels.cpu.records import MODEL, OPERATION, ROWS, Kind, address
from shoal.worker.kernels.interface import PAGE_SIZE, Model
from shoal.worker.models.config import ModelConfig
from shoal.worker.models.tensors import Tensor


class Buffer(NamedTuple):
    array: Tensor  # [capacity, stride]
    width: int


class Program:
    """Owns all that its operations point to, but for a step's own arrays, which `rows` records lead to."""

    def __init__(
        self, config: ModelConfig, model: Model[Packed, Tensor], cache: Tensor, capacity: int
    ) -> None:
        self.capacity = capacity
        self.all_rows, self.logit_rows = np.zeros(1, ROWS), np.zeros(1, ROWS)
        self._config = config
        self._frequencies = config.rope.frequencies(config.head_size)
        self._angles = mapped((capacity, config.head_size))
        self._model = np.zeros(1, MODEL)
        self._model[0] = (
            address(cache),
            cache[0].size,
            config.kv_heads,
            config.heads // config.kv_heads,
            config.head_size,
            cache.shape[-1] // PAGE_SIZE,
            address(self._frequencies),
            address(self._angles),
            config.norm_epsilon,
        )
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self._rows = self.all_rows
        self._recorded: list[tuple[int, ...]] = []
        self.logits = model.forward(self)
        self._record(Kind.SAMPLE, self.logits)
        operations = np.array(self._recorded, OPERATION)
        self.forward, self.sample = operations[:-1], operations[-1:]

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

    def rotate_and_store(self, qkv: Buffer, layer: int, norms: tuple[Tensor, Tensor] | None) -> Buffer:
        weight, key_weight = map(address, norms or (None, None))
        self._record(Kind.ROTATE_AND_STORE, qkv, layer=layer, weight=weight, key_weight=key_weight)
        return Buffer(qkv.array, self._config.heads * self._config.head_size)

    def attend(self, queries: Buffer, layer: int) -> Buffer:
        attended = self._buffer("attended", queries.width)
        self._record(Kind.ATTEND, queries, attended, layer=layer)
        return attended

    def keep_logit_rows(self, hidden: Buffer, queries: Buffer) -> tuple[Buffer, Buffer]:
        self._rows = self.logit_rows
        kept = self._buffer("kept hidden", hidden.width), self._buffer("kept queries", queries.width)
        self._record(Kind.KEEP_LOGIT_ROWS, hidden, kept[0])
        self._record(Kind.KEEP_LOGIT_ROWS, queries, kept[1])
        return kept

    def _buffer(self, role: str, width: int) -> Buffer:
        """Every layer uses the same one for a role, so it stays in the processor's cache."""
        if (role, width) not in self._buffers:
            # Kernels read and write whole tiles. One vector more keeps rows from sharing a cache set.
            stride = round_up(width, WIDEST_TILE * LANES) + LANES
            self._buffers[role, width] = Buffer(mapped((self.capacity, stride)), width)
        return self._buffers[role, width]

    def _record(
        self, kind: Kind, source: Buffer | None = None, target: Buffer | None = None, **fields: int
    ) -> None:
        known = {"kind": kind, "model": address(self._model), "rows": address(self._rows)}
        if source:
            known |= {"source": address(source.array), "source_stride": source.array.shape[1]}
            known["width"] = source.width
        if target:
            known |= {"target": address(target.array), "target_stride": target.array.shape[1]}
        known |= fields
        self._recorded.append(tuple(known.get(name, 0) for name in OPERATION.names or ()))


def _matrix_fields(matrix: Packed) -> dict[str, int]:
    return {
        "width": matrix.inputs,
        "weight": address(matrix.panels),
        "format": matrix.format,
        "panels": matrix.panels.shape[0],
        "panel_bytes": matrix.panels.shape[1],
        "bias": address(matrix.bias),
    }
