"""LoRA adapters, as a back end gets them: low-rank updates of the matrices that it has stored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from shoal.checkpoint.lora_factors import StackedFactors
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
# Each with its stack's place in `AdapterRoom.stacks`. The update comes before any activation too.
StackUpdates = Iterable[tuple[int, StackedFactors]]


@dataclass(frozen=True, kw_only=True)
class AdaptableMatrix(Generic[Matrix]):
    matrix: Matrix  # the very object that `project` or `project_up` will get
    inputs: int
    outputs: int
    most_updates: int  # one for each linear layer that was joined into this matrix


@dataclass(frozen=True, kw_only=True)
class AdaptableStack(Generic[Matrix]):
    """Matrices of one shape that one operation multiplies by: a mixture's experts, or a layer's heads."""

    matrices: Sequence[Matrix]  # each expert's, or the one object that `project_heads` will get
    members: int  # experts or heads
    inputs: int  # of one member
    outputs: int
    most_rank: int

    def require_fit(self, update: StackedFactors) -> None:
        """Kernels trust these sizes."""
        members, rank = self.members, min(update.scales.shape[1], self.most_rank)
        shapes = update.down.shape, update.up.shape, update.scales.shape
        if shapes != ((members, rank, self.inputs), (members, self.outputs, rank), (members, rank)):
            raise ValueError(
                f"an update of {update.up.shape} by {update.down.shape} does not fit a stack of"
                f" {(members, self.outputs, self.inputs)} with a rank of at most {self.most_rank}"
            )


@dataclass(frozen=True, kw_only=True)
class AdapterRoom(Generic[Matrix]):
    """What an executor sets aside at its start, so that loading an adapter changes no recorded step."""

    slots: int
    most_rank: int  # of one update
    matrices: Sequence[AdaptableMatrix[Matrix]]
    stacks: Sequence[AdaptableStack[Matrix]] = ()
