"""What the worker needs from a back end, beside its operations: weights, a KV cache, steps and sampling."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from shoal.checkpoint.quantized_matrix import Weight
from shoal.checkpoint.tensors import Tensor
from shoal.models.parameters import Matrix, Vector
from shoal.worker.engine.step import Draw, Drawn, Step
from shoal.worker.kernels.operations import Operations, Rows

_MatrixOut = TypeVar("_MatrixOut", covariant=True)
_VectorOut = TypeVar("_VectorOut", covariant=True)


class WeightStore(Protocol[_MatrixOut, _VectorOut]):
    """Takes weights from the host into the layout that the kernels read."""

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None, gated: bool) -> _MatrixOut:
        """Each part is [outputs, inputs], and has a form of its own. Their outputs are concatenated.

        If the matrix is `gated`, the first half of its outputs are the gates.
        """

    def vector(self, values: Tensor) -> _VectorOut: ...


class ForwardPass(Protocol[Matrix, Vector]):
    def forward(self, operations: Operations[Matrix, Vector, Rows]) -> Rows:
        """Makes the same calls whatever the step, so a back end may record them once and replay them."""


class Executor(Protocol):
    """A model with its KV cache and scratch memory. Dropping the executor frees them all."""

    def forward(self, step: Step) -> None: ...

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]: ...

    def logits(self) -> Tensor:
        """A copy of the last pass's logits: [logit rows, vocabulary]."""


class Backend(Protocol[Matrix, Vector]):
    """A device, and a way to run one architecture on it."""

    description: str
    on_gpu: bool
    overlaps: bool  # whether `forward` and `sample` only launch their work
    page_bytes: Sequence[int]  # of one page of K and V in each cache group, over all of the group's layers
    weight_itemsize: int | None  # if the back end converts all weights to one type; None keeps their own

    def free_memory(self) -> int:
        """What weights and a KV cache may take."""

    def store(self) -> WeightStore[Matrix, Vector]: ...

    def executor(self, model: ForwardPass[Matrix, Vector], page_counts: Sequence[int]) -> Executor:
        """`page_counts` has the size of each cache group."""

    def progress(self) -> object:
        """Keeps changing while a pass gets anywhere, and not otherwise. Any thread may ask."""

    def trim(self) -> None:
        """Hands back to the system what the allocator kept of dropped executors."""

    def named_ranges(self) -> AbstractContextManager[None]:
        """While this is open, torch.profiler sees every kernel."""
