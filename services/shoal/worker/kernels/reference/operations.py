"""The reference back end's operations that loop over a step's sequences or experts on the host.

The others are in torch_operations.py. A new operation is written first in one of these two files.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shoal.common.page_hashes import PAGE_SIZE
from shoal.common.pooling import PoolingMode
from shoal.models.spec import (
    Attention,
    DeltaNet,
    Mixture,
)
from shoal.models.weights import (
    ConvolutionWeights,
    DecayWeights,
    HeadNorms,
    MixtureWeights,
)
from shoal.worker.engine.step import NO_ADAPTER, NO_STATE, Ints, Step
from shoal.worker.kernels.reference.adapters import TorchAdapters
from shoal.worker.kernels.reference.cache import TorchCache
from shoal.worker.kernels.reference.recurrent import RowResults, convolve_rows, delta_rule_rows
from shoal.worker.kernels.reference.torch_operations import TorchOperations, rms_norm
from shoal.worker.kernels.reference.weights import Linear


class ReferenceOperations(TorchOperations):
    def __init__(
        self,
        cache: TorchCache,
        step: Step,
        page_tables: Ints,
        tick: Callable[[], None],
        adapters: TorchAdapters | None = None,
    ) -> None:
        def on_device(values: Ints) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=cache.device)

        super().__init__(cache, on_device(step.tokens), on_device(step.positions), tick)
        self._step = step
        self._slots, self._page_tables = on_device(step.slots), on_device(page_tables)
        self._logit_rows = on_device(step.logit_rows)
        self._token_types = on_device(step.token_types if len(step.token_types) else 0 * step.positions)
        self._adapters = adapters if len(step.adapter_slots) else None
        self._step_slots = torch.full_like(self._positions, NO_ADAPTER)
        if self._adapters:
            self._step_slots = on_device(np.repeat(step.adapter_slots, np.diff(step.starts)))
        self._row_slots = self._step_slots  # of the rows that the operations are on now

    def embed_token_types(self, table: Linear, onto: Tensor) -> Tensor:
        return onto.add_(table.rows(self._token_types))

    def project(self, x: Tensor, matrix: Linear, onto: Tensor | None = None) -> Tensor:
        y = super().project(x, matrix)
        if self._adapters:
            self._adapters.add_updates(x, matrix, self._row_slots, y)
        return y if onto is None else onto + y

    def project_heads(self, x: Tensor, matrices: Linear, heads: int) -> Tensor:
        y = super().project_heads(x, matrices, heads)
        if self._adapters:
            for head, (own_x, own_y) in enumerate(zip(x.chunk(heads, 1), y.chunk(heads, 1), strict=True)):
                self._adapters.add_updates(own_x, matrices, self._row_slots, own_y, head)
        return y

    def mix_experts(
        self,
        x: Tensor,
        mixture: MixtureWeights[Linear, Tensor],
        onto: Tensor | None,
        routed_by: Tensor | None = None,
    ) -> Tensor:
        total = torch.zeros_like(x) if onto is None else onto
        logits = self.project(x if routed_by is None else routed_by, mixture.router)
        choices, weights = _route(mixture.spec, logits, mixture.bias)
        if mixture.expert_scales is not None:
            weights = weights * mixture.expert_scales[choices]
        row_slots = self._row_slots
        for number in set(choices.flatten().tolist()):
            rows, ranks = torch.where(choices == number)
            expert, self._row_slots = mixture.experts[number], row_slots[rows]
            outputs = self.project(self.project_up(x[rows], expert), expert.down)
            total = total.index_add(0, rows, outputs * weights[rows, ranks, None])
        self._row_slots = row_slots
        return total

    def rotate_and_store(self, qkv: Tensor, layer: int, norms: HeadNorms[Tensor] | None) -> Tensor:
        attention = self._cache.attentions[layer]
        heads = torch.unflatten(qkv, 1, (-1, attention.head_size))
        queries, keys, values = heads.tensor_split([attention.heads, attention.heads + attention.kv_heads], 1)
        query_norm, key_norm = norms or (None, None)
        if attention.has_cache:
            keys = self._rotated(self.norm(keys, key_norm) if key_norm else keys, attention)
            values = rms_norm(values, attention.value_norm.epsilon) if attention.value_norm else values
            self._store(torch.stack([keys, values], 1), layer)
        return self._rotated(self.norm(queries, query_norm) if query_norm else queries, attention).flatten(1)

    def store_latent(
        self, queries: Tensor, query_ropes: Tensor, latent: Tensor, key_rope: Tensor, layer: int
    ) -> Tensor:
        attention = self._cache.attentions[layer]

        def joined(plain: Tensor, rope_part: Tensor, heads: int) -> Tensor:
            plain, rope_part = (torch.unflatten(each, 1, (heads, -1)) for each in (plain, rope_part))
            return torch.cat([plain, self._rotated(rope_part, attention)], 2)

        self._store(joined(latent, key_rope, 1)[:, None], layer)
        return joined(queries, query_ropes, attention.heads).flatten(1)

    def attend(
        self, queries: Tensor, layer: int, sinks: Tensor | None = None, logit_rows_only: bool = False
    ) -> Tensor:
        attention, block_size, step = self._cache.attentions[layer], self._cache.spec.block_size, self._step
        positions, starts = self._positions, step.starts
        if logit_rows_only:
            queries, positions = self.keep_logit_rows(queries), self.keep_logit_rows(positions)
            starts = np.searchsorted(step.logit_rows, starts).astype(np.int32)
        queries = torch.unflatten(queries, 1, (attention.heads, attention.head_size))
        attended = queries.new_empty((len(queries), attention.heads, attention.value_size))
        for sequence in np.flatnonzero(np.diff(starts)).tolist():
            self._tick()
            rows = slice(*starts[sequence : sequence + 2].tolist())
            first, last = step.positions[[step.starts[sequence], step.starts[sequence + 1] - 1]].tolist()
            window = attention.window or last + 1
            # Keys before the first row's window are not even read, since their pages may have been freed.
            keys = torch.arange(max(0, first - window + 1), last + 1, device=queries.device)
            pages = self._page_tables[self._cache.groups[layer], sequence, keys // PAGE_SIZE]
            stored = self._cache.read(layer, pages, keys % PAGE_SIZE).permute(1, 2, 0, 3)
            k, v = stored[0], stored[-1, ..., : attention.value_size]
            own = positions[rows, None]
            visible = keys > own - window
            if not self._cache.spec.bidirectional:
                visible &= keys // block_size <= own // block_size
            attended[rows] = _attend(queries[rows].transpose(0, 1), k, v, visible, attention.scale, sinks)
        return attended.flatten(1)

    def convolve(self, x: Tensor, layer: int, weights: ConvolutionWeights[Tensor]) -> Tensor:
        return self._recur(
            self._cache.histories[layer], lambda state, rows: convolve_rows(state, x[rows], weights)
        )

    def delta_rule(self, qkv: Tensor, controls: Tensor, layer: int, decay: DecayWeights[Tensor]) -> Tensor:
        spec = self._cache.recurrent[layer]
        assert isinstance(spec, DeltaNet)
        return self._recur(
            self._cache.memories[layer],
            lambda state, rows: delta_rule_rows(state, qkv[rows], controls[rows], spec, decay),
        )

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        self._row_slots = self._step_slots[self._logit_rows]
        return x[self._logit_rows]

    def pool_rows(self, x: Tensor, mode: PoolingMode) -> Tensor:
        firsts, starts = self._step.logit_rows, self._step.starts
        ends = starts[np.searchsorted(starts, firsts, "right")]
        pooled = self.keep_logit_rows(x)
        for number, (first, end) in enumerate(zip(firsts.tolist(), ends.tolist(), strict=True)):
            pooled[number] = x[first:end].mean(0) if mode == PoolingMode.MEAN else x[first:end].amax(0)
        return pooled

    def _rotated(self, heads: Tensor, attention: Attention) -> Tensor:
        return _rotate(heads, *rotation) if (rotation := self._rotation(attention)) else heads

    def _store(self, heads: Tensor, layer: int) -> None:
        slots = self._slots[self._cache.groups[layer]]
        self._cache.write(layer, slots // PAGE_SIZE, slots % PAGE_SIZE, heads)

    def _recur(self, slots: Tensor, run_sequence: Callable[[Tensor, slice], RowResults]) -> Tensor:
        """Runs each sequence's rows from its state, and keeps the states that the step asks for."""
        step, outputs = self._step, []
        for source, (start, stop) in zip(
            step.state_sources.tolist(), pairwise(step.starts.tolist()), strict=True
        ):
            self._tick()
            first_state = torch.zeros_like(slots[0]) if source == NO_STATE else slots[source]
            results = run_sequence(first_state, slice(start, stop))
            for target, (output, state) in zip(step.state_targets[start:stop].tolist(), results, strict=True):
                outputs.append(output)
                if target != NO_STATE:
                    slots[target] = state
        return torch.stack(outputs)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """q, k and v are [heads, tokens, size], and `visible` is [rows, keys]. Gives [rows, heads, size]."""
    mask = visible
    if sinks is not None:  # A sink is a key of zeros with a value of zeros, whose score comes from the mask.
        k, v = functional.pad(k, (0, 0, 0, 1)), functional.pad(v, (0, 0, 0, 1))
        mask = torch.where(visible, 0, -torch.inf).expand(len(q), -1, -1)
        mask = torch.cat([mask, sinks[:, None, None].expand(-1, len(visible), 1)], 2)
    return functional.scaled_dot_product_attention(
        q[None], k[None], v[None], attn_mask=mask, scale=scale, enable_gqa=True
    )[0].transpose(0, 1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is [rows, heads, head_size]."""
    cos, sin, pairs = cos[:, None], sin[:, None], cos.shape[-1]
    first, second, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _route(mixture: Mixture, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights: both [rows, chosen]."""
    scores = logits.sigmoid() if mixture.sigmoid else logits.softmax(1)
    ranking = scores if bias is None else scores + bias
    if mixture.chosen_groups < mixture.groups:
        grouped = torch.unflatten(ranking, 1, (mixture.groups, -1))
        worst = grouped.topk(2).values.sum(2).argsort(1, descending=True)[:, mixture.chosen_groups :]
        ranking = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    choices = ranking.topk(mixture.chosen).indices
    weights = scores.gather(1, choices)
    if mixture.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return choices, weights * mixture.scale
