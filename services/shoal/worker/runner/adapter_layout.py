"""Where each linear layer's outputs lie in the decoder's matrices, which join and reorder those layers."""

from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.lora_factors import LoraAdapter, LoraFactors, StackedFactors
from shoal.checkpoint.peft.adapter import RankLimits
from shoal.models.adaptable import AdaptableLayers, adaptable_matrices, expert_stacks, head_stacks, layer_name
from shoal.models.parameters import LinearParameters, Selection
from shoal.models.spec import ModelSpec
from shoal.models.weights import Matrix, ModelWeights, Vector
from shoal.worker.kernels.adapters import (
    AdaptableMatrix,
    AdaptableStack,
    AdapterRoom,
    AdapterUpdates,
    LowRank,
    StackUpdates,
)


class _Run(NamedTuple):
    """The neighbouring outputs of a matrix that come from one layer."""

    layer: str
    first_output: int
    end: int
    rows: NDArray[np.int64] | slice  # of the layer


class AdapterLayout:
    """The room's stacks are the heads', and then the experts', if there is to be any room for those."""

    def __init__(self, spec: ModelSpec, slots: int, limits: RankLimits) -> None:
        self._slots, self._limits, self._layers = slots, limits, AdaptableLayers(spec)
        self._runs = [self._find_runs(matrix) for matrix in self._layers.matrices]
        self._stacks = [self._size_heads(heads) for heads in self._layers.head_stacks]
        self._expert_places: dict[str, int] = {}
        for name, stack in self._layers.expert_stacks.items() if limits.experts else ():
            self._expert_places[name] = len(self._stacks)
            self._stacks.append(
                AdaptableStack(
                    matrices=(),
                    members=stack.count,
                    inputs=stack.inputs,
                    outputs=stack.outputs,
                    most_rank=limits.experts * len(stack.parts),
                )
            )

    def planned_room(self) -> AdapterRoom[Any]:
        """For its sizes, before any weights are read."""
        matrices = [
            AdaptableMatrix(
                matrix=None,
                inputs=self._layers.shape(runs[0].layer)[1],
                outputs=runs[-1].end,
                most_updates=len(runs),
            )
            for runs in self._runs
        ]
        return AdapterRoom(
            slots=self._slots, most_rank=self._limits.usual, matrices=matrices, stacks=self._stacks
        )

    def room(self, weights: ModelWeights[Matrix, Vector]) -> AdapterRoom[Matrix]:
        planned, stacks = self.planned_room(), [[heads] for heads in head_stacks(weights)]
        stacks += expert_stacks(weights) if self._expert_places else ()
        matrices = zip(planned.matrices, adaptable_matrices(weights), strict=True)
        return replace(
            planned,
            matrices=[replace(sizes, matrix=matrix) for sizes, matrix in matrices],
            stacks=[replace(sizes, matrices=own) for sizes, own in zip(planned.stacks, stacks, strict=True)],
        )

    def updates(self, adapter: LoraAdapter) -> AdapterUpdates:
        updates: dict[int, list[LowRank]] = {}
        for place, runs in enumerate(self._runs):
            for run in runs:
                if each := adapter.factors.get(run.layer):
                    updates.setdefault(place, []).append(
                        LowRank(
                            first_output=run.first_output,
                            down=each.down,
                            up=each.up[run.rows],
                            scale=each.scale,
                        )
                    )
        return updates

    def stack_updates(self, adapter: LoraAdapter) -> StackUpdates:
        of_heads = [
            (place, _for_each_head(heads, factors))
            for place, heads in enumerate(self._layers.head_stacks)
            if (factors := adapter.factors.get(layer_name(heads.parts[0][0])))
        ]
        return of_heads + [(self._expert_places[name], each) for name, each in adapter.experts.items()]

    def _size_heads(self, heads: LinearParameters) -> AdaptableStack[Any]:
        latent = heads.parts[0][0].shape[1]
        size = heads.weight_count // latent // heads.heads
        inputs, outputs = (size, latent) if heads.transposed else (latent, size)
        return AdaptableStack(
            matrices=(), members=heads.heads, inputs=inputs, outputs=outputs, most_rank=self._limits.usual
        )

    def _find_runs(self, matrix: LinearParameters) -> list[_Run]:
        runs: list[_Run] = []
        selections = matrix.selections or [Selection(part) for part in range(len(matrix.parts))]
        for part, of_part in groupby(selections, lambda selection: selection.part):
            layer, first = layer_name(matrix.parts[part][0]), runs[-1].end if runs else 0
            outputs, chosen = self._layers.shape(layer)[0], [each.rows for each in of_part]
            # A whole layer's rows are not listed: the config's sizes may be too large for any memory.
            if len(chosen) == 1 and chosen[0] is None:
                runs.append(_Run(layer, first, first + outputs, slice(None)))
            else:
                rows = np.concatenate([np.arange(outputs) if each is None else each for each in chosen])
                runs.append(_Run(layer, first, first + len(rows), rows))
        return runs


def _for_each_head(heads: LinearParameters, factors: LoraFactors) -> StackedFactors:
    """A head's matrix is some rows of the layer, so its update is those rows of `up`, times all of `down`."""
    rank = len(factors.down)
    up = factors.up[heads.selections[0].rows].reshape(heads.heads, -1, rank)
    down = np.broadcast_to(factors.down, (heads.heads, *factors.down.shape))
    if heads.transposed:
        down, up = up.swapaxes(1, 2), down.swapaxes(1, 2)
    return StackedFactors(down, up, np.full((heads.heads, rank), factors.scale, np.float32))
