"""LoRA adapters, as a back end gets them: low-rank updates of the matrices that it has stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from shoal.checkpoint.tensors import Tensor
from shoal.models.weights import Matrix


@dataclass(frozen=True, kw_only=True)
class LowRank:
    """Adds scale * up(down(x)) to some neighbouring outputs of a matrix, before any activation.

    The outputs are counted over the parts that the store was given, in their order.
    """

    first_output: int
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


# By a matrix's place in `AdapterRoom.matrices`. No two updates of one matrix share an output.
AdapterUpdates = Mapping[int, Sequence[LowRank]]


@dataclass(frozen=True, kw_only=True)
class AdaptableMatrix(Generic[Matrix]):
    matrix: Matrix  # the very object that `project` or `project_up` will get
    inputs: int
    outputs: int
    most_updates: int  # one for each linear layer that was joined into this matrix


@dataclass(frozen=True, kw_only=True)
class AdapterRoom(Generic[Matrix]):
    """What an executor sets aside at its start, so that loading an adapter changes no recorded step."""

    slots: int
    most_rank: int  # of one update
    matrices: Sequence[AdaptableMatrix[Matrix]]
