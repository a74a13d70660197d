"""Chooses the operations of each attention layer: its rope, its writes to the cache, and its attention."""

from collections.abc import Callable, Mapping

import numpy as np

from shoal.checkpoint.tensors import FLOAT32, Tensor
from shoal.models.rope import Rope
from shoal.models.spec import Attention, ModelSpec
from shoal.models.weights import HeadNorms
from shoal.worker.kernels.cpu.buffers import BufferPlan
from shoal.worker.kernels.cpu.cache import LayerCache
from shoal.worker.kernels.cpu.native.host import LANES, round_up
from shoal.worker.kernels.cpu.operations.attention import Attend, MergePartitions, bundle_size, plan_attention
from shoal.worker.kernels.cpu.operations.norm import PackedNorm, pack_norm
from shoal.worker.kernels.cpu.operations.operation import Buffer, CpuOperation, RowSet
from shoal.worker.kernels.cpu.operations.rotation import ComputeAngles, RotateAndStore, StoreLatent
from shoal.worker.kernels.cpu.operations.whole_attention import SPAN_ROWS, AttendInPlace, attends_in_place


class AttentionLayers:
    """Each method records its operations, and gives its result as kernels/operations.py defines it."""

    def __init__(
        self,
        spec: ModelSpec,
        caches: Mapping[int, LayerCache],
        buffers: BufferPlan,
        threads: int,
        record: Callable[[CpuOperation], None],
    ) -> None:
        self._attentions, self._caches, self._buffers, self._record = spec.attentions, caches, buffers, record
        self._plan = plan_attention(spec, threads)
        self.in_place = attends_in_place(spec)
        self.span_rows = SPAN_ROWS if self.in_place else self._plan.span_rows
        self._known_angles: dict[tuple[Rope, int], Buffer] = {}
        self._uncached: dict[int, list[Buffer]] = {}  # by layer, the columns of K and of V

    def rotate_and_store(
        self, rows: RowSet, qkv: Buffer, layer: int, norms: HeadNorms[Tensor] | None
    ) -> Buffer:
        attention, value_norm = self._attentions[layer], PackedNorm()
        size = attention.heads * attention.head_size
        if self.in_place:
            self._uncached[layer] = [self._buffers.view(qkv, at, at + size) for at in (size, 2 * size)]
            return self._buffers.view(qkv, 0, size)
        query_norm, key_norm = (pack_norm(each) if each else PackedNorm() for each in norms or (None, None))
        if norm := attention.value_norm:
            value_norm = PackedNorm(scale=np.ones(attention.head_size, FLOAT32), epsilon=norm.epsilon)
        angles = self._angles(rows, attention)
        self._record(
            RotateAndStore(
                rows=rows,
                qkv=qkv,
                angles=angles,
                query_norm=query_norm,
                key_norm=key_norm,
                value_norm=value_norm,
                cache=self._caches[layer],
                stores=attention.has_cache,
            )
        )
        return self._buffers.view(qkv, 0, size)

    def store_latent(
        self, rows: RowSet, queries: Buffer, query_ropes: Buffer, latent: Buffer, key_rope: Buffer, layer: int
    ) -> Buffer:
        target = self._buffers.new(queries.width + query_ropes.width)
        angles = self._angles(rows, self._attentions[layer])
        self._record(
            StoreLatent(
                rows=rows,
                queries=queries,
                query_ropes=query_ropes,
                latent=latent,
                key_rope=key_rope,
                angles=angles,
                target=target,
                cache=self._caches[layer],
            )
        )
        return target

    def attend(self, rows: RowSet, queries: Buffer, layer: int, sinks: Tensor | None) -> Buffer:
        attention = self._attentions[layer]
        attend = Attend(
            rows=rows,
            queries=queries,
            target=self._buffers.new(attention.heads * attention.value_size),
            cache=self._caches[layer],
            plan=self._plan,
            bundles=attention.heads // bundle_size(attention.group_size),
            bundle_size=bundle_size(attention.group_size),
            scale=attention.scale,
            sinks=sinks,
        )
        self._record(attend)
        self._record(MergePartitions(rows=rows, attend=attend))
        return attend.target

    def attend_in_place(self, rows: RowSet, queries: Buffer, layer: int) -> Buffer:
        attention, (keys, values) = self._attentions[layer], self._uncached[layer]
        attend = AttendInPlace(
            rows=rows,
            queries=queries,
            keys=keys,
            values=values,
            target=self._buffers.new(queries.width),
            heads=attention.heads,
            head_size=attention.head_size,
            padded_head_size=round_up(attention.head_size, LANES),
            scale=attention.scale,
        )
        self._record(attend)
        return attend.target

    def _angles(self, rows: RowSet, attention: Attention) -> Buffer:
        """The first layer that has a rope computes its angles for all the others."""
        if not (rope := attention.rope):
            return self._buffers.new(0)
        if (key := (rope, attention.rope_size)) not in self._known_angles:
            frequencies = rope.frequencies(attention.rope_size)
            self._known_angles[key] = angles = self._buffers.new(2 * len(frequencies))
            self._record(
                ComputeAngles(rows=rows, frequencies=frequencies, magnitude=rope.magnitude, target=angles)
            )
        return self._known_angles[key]
