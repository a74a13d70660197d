"""What the worker needs from a back end, beside its operations: weights, a KV cache, steps and sampling."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from shoal.checkpoint.quantized_matrix import Weight
from shoal.checkpoint.tensors import Tensor
from shoal.models.weights import Matrix, Vector
from shoal.worker.engine.step import Draw, Drawn, Step
from shoal.worker.kernels.adapters import AdapterRoom, AdapterUpdates, StackUpdates
from shoal.worker.kernels.operations import Operations, Rows

_MatrixOut = TypeVar("_MatrixOut", covariant=True)
_VectorOut = TypeVar("_VectorOut", covariant=True)


class WeightStore(Protocol[_MatrixOut, _VectorOut]):
    """Takes weights from the host into the layout that the kernels read."""

    def matrix(self, parts: Sequence[Weight], bias: Tensor | None, gated: bool) -> _MatrixOut:
        """Each part is [outputs, inputs], and has a form of its own. Their outputs are concatenated.

        If the matrix is `gated`, the first half of its outputs are the gates.
        """

    def head_matrices(self, heads: Sequence[Tensor]) -> _MatrixOut:
        """For `project_heads`. Each head's matrix is [outputs, inputs]."""

    def vector(self, values: Tensor) -> _VectorOut: ...


class ForwardPass(Protocol[Matrix, Vector]):
    def forward(self, operations: Operations[Matrix, Vector, Rows]) -> Rows:
        """Makes the same calls whatever the step, so a back end may record them once and replay them."""


class Executor(Protocol):
    """A model with its KV cache and scratch memory. Dropping the executor frees them all."""

    def forward(self, step: Step) -> None: ...

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]: ...

    def logits(self) -> Tensor:
        """A copy of the last pass's result, in float32: [logit rows, the spec's output_size]."""

    def load_adapter(self, slot: int, updates: AdapterUpdates, stacked: StackUpdates = ()) -> None:
        """Replaces all that the slot held. Steps that were launched before are not affected."""


class Backend(Protocol[Matrix, Vector]):
    """A device, and a way to run one architecture on it."""

    description: str
    on_gpu: bool
    overlaps: bool  # whether `forward` and `sample` only launch their work
    page_bytes: Sequence[int]  # of one page of K and V in each cache group, over all of the group's layers
    state_bytes: int  # of one state slot; 0 for a model without recurrent layers
    weight_itemsize: int | None  # if the back end converts all weights to one type; None keeps their own

    def compile(self) -> None:
        """Makes the kernels that every model needs. Until then, opening the back end has cost little."""

    def free_memory(self) -> int:
        """What weights and a KV cache may take."""

    def adapter_bytes(self, room: AdapterRoom[Any]) -> int:
        """What the slots need of that memory. Only the matrices' sizes are read."""

    def store(self) -> WeightStore[Matrix, Vector]: ...

    def executor(
        self,
        model: ForwardPass[Matrix, Vector],
        page_counts: Sequence[int],
        state_count: int = 0,
        adapters: AdapterRoom[Matrix] | None = None,
    ) -> Executor:
        """`page_counts` has the size of each cache group, and `state_count` is the number of state slots."""

    def progress(self) -> object:
        """Keeps changing while a pass gets anywhere, and not otherwise. Any thread may ask."""

    def trim(self) -> None:
        """Hands back to the system what the allocator kept of dropped executors."""

    def named_ranges(self) -> AbstractContextManager[None]:
        """While this is open, torch.profiler sees every kernel."""
