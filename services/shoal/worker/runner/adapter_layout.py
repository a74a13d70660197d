"""Where each linear layer's outputs lie in the decoder's matrices, which join and reorder those layers."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoint.lora import LoraAdapter
from shoal.models.adaptable import AdaptableLayers, layer_name
from shoal.models.parameters import LinearParameters, Selection
from shoal.models.spec import ModelSpec
from shoal.models.weights import Matrix
from shoal.worker.kernels.adapters import AdaptableMatrix, AdapterRoom, AdapterUpdates, LowRank


class _Run(NamedTuple):
    """The neighbouring outputs of a matrix that come from one layer."""

    layer: str
    first_output: int
    end: int
    rows: NDArray[np.int64] | slice  # of the layer


class AdapterLayout:
    def __init__(self, spec: ModelSpec, slots: int, most_rank: int) -> None:
        self._slots, self._most_rank, self._layers = slots, most_rank, AdaptableLayers(spec)
        self._runs = [self._find_runs(matrix) for matrix in self._layers.matrices]

    def room(self, matrices: Sequence[Matrix]) -> AdapterRoom[Matrix]:
        """`matrices` are what `adaptable_matrices` finds among a back end's weights."""
        sized = [
            AdaptableMatrix(
                matrix=matrix,
                inputs=self._layers.shape(runs[0].layer)[1],
                outputs=runs[-1].end,
                most_updates=len(runs),
            )
            for matrix, runs in zip(matrices, self._runs, strict=True)
        ]
        return AdapterRoom(slots=self._slots, most_rank=self._most_rank, matrices=sized)

    def planned_room(self) -> AdapterRoom[None]:
        """For its sizes, before any weights are read."""
        return self.room([None] * len(self._runs))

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

    def _find_runs(self, matrix: LinearParameters) -> list[_Run]:
        runs: list[_Run] = []
        selections = matrix.selections or [Selection(part) for part in range(len(matrix.parts))]
        for part, of_part in groupby(selections, lambda selection: selection.part):
            layer, first = layer_name(matrix.parts[part][0]), runs[-1].end if runs else 0
            every = np.arange(self._layers.shape(layer)[0])
            rows = np.concatenate([every if each.rows is None else each.rows for each in of_part])
            runs.append(
                _Run(layer, first, first + len(rows), slice(None) if np.array_equal(rows, every) else rows)
            )
        return runs
