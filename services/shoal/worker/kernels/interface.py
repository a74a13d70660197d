"""The seam between the decoder and a back end. Each back end has its own types for weights and rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, runtime_checkable

from shoal.checkpoint.tensors import Tensor
from shoal.common.page_hashes import PAGE_SIZE as PAGE_SIZE
from shoal.worker.engine.step import Draw, Drawn, Step

Matrix = TypeVar("Matrix")  # a linear layer's weight, in the checkpoint's type, and its bias
Vector = TypeVar("Vector")  # a norm's scale
Rows = TypeVar("Rows")  # [rows, width], in the type that the back end computes in
_MatrixIn = TypeVar("_MatrixIn", contravariant=True)
_VectorIn = TypeVar("_VectorIn", contravariant=True)
_MatrixOut = TypeVar("_MatrixOut", covariant=True)
_VectorOut = TypeVar("_VectorOut", covariant=True)


@dataclass(frozen=True)
class Mlp(Generic[_MatrixOut]):
    gate_up: _MatrixOut
    down: _MatrixOut


@dataclass(frozen=True)
class Mixture(Generic[_MatrixOut, _VectorOut]):
    """One layer's experts. models/experts.py says how a row chooses among them."""

    router: _MatrixOut
    bias: _VectorOut | None
    experts: Sequence[Mlp[_MatrixOut]]


class Store(Protocol[_MatrixOut, _VectorOut]):
    """Takes weights from the host into the layout that the kernels read."""

    def matrix(self, weight: Tensor, bias: Tensor | None) -> _MatrixOut: ...

    def gated_matrix(self, weight: Tensor, bias: Tensor | None) -> _MatrixOut:
        """For project_gated. The first half of the outputs are the gates."""

    def vector(self, values: Tensor) -> _VectorOut: ...


class Kernels(Protocol[_MatrixIn, _VectorIn, Rows]):
    """The operations of one step. Any of them may overwrite the rows that it replaces."""

    def embed(self, table: _MatrixIn) -> Rows:
        """The table's row for each of the step's tokens."""

    def norm(self, x: Rows, scale: _VectorIn) -> Rows:
        """RMSNorm."""

    def project(self, x: Rows, matrix: _MatrixIn) -> Rows: ...

    def project_gated(self, x: Rows, matrix: _MatrixIn) -> Rows:
        """silu(gate(x)) * up(x)"""

    def project_onto(self, x: Rows, matrix: _MatrixIn, residual: Rows) -> Rows:
        """residual + matrix(x), which replaces the residual."""

    def mix_onto(self, x: Rows, mixture: Mixture[_MatrixIn, _VectorIn], residual: Rows) -> Rows:
        """residual + the weighted outputs of each row's experts, which replaces the residual."""

    def rotate_and_store(self, qkv: Rows, layer: int, norms: tuple[_VectorIn, _VectorIn] | None) -> Rows:
        """Norms and rotates each head of Q and K, and stores K and V in their slots. Q replaces qkv."""

    def attend(self, queries: Rows, layer: int) -> Rows:
        """Each row attends to its sequence's keys, up to the end of its own block."""

    def keep_logit_rows(self, hidden: Rows, queries: Rows) -> tuple[Rows, Rows]:
        """Narrows the step to its logit rows, for these two and for every later operation."""


class Model(Protocol[_MatrixOut, _VectorOut]):
    def forward(self, kernels: Kernels[_MatrixOut, _VectorOut, Rows]) -> Rows:
        """Makes the same calls whatever the step, so a back end may record them once and replay them."""


class Executor(Protocol):
    """A model with its KV cache and scratch memory. Dropping it frees them all."""

    def forward(self, step: Step) -> None: ...

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]: ...

    def logits(self) -> Tensor:
        """A copy of the last pass's: [logit rows, vocabulary]."""


@runtime_checkable
class Converting(Protocol):
    """A back end that holds every weight in one type of its own. Others keep the checkpoint's types."""

    @property
    def weight_itemsize(self) -> int: ...


class Backend(Protocol[Matrix, Vector]):
    """A device, and a way to run one architecture on it."""

    @property
    def description(self) -> str: ...

    @property
    def on_gpu(self) -> bool: ...

    @property
    def overlaps(self) -> bool:
        """Whether `forward` and `sample` only launch their work."""

    @property
    def page_bytes(self) -> int:
        """The size of one page of K and V, over all layers."""

    def free_memory(self) -> int:
        """What weights and a KV cache may take."""

    def store(self) -> Store[Matrix, Vector]: ...

    def executor(self, model: Model[Matrix, Vector], page_count: int) -> Executor: ...

    def progress(self) -> object:
        """Keeps changing while a pass gets anywhere, and not otherwise. Any thread may ask."""

    def trim(self) -> None:
        """Hands back to the system what the allocator kept of dropped executors."""

    def named_ranges(self) -> AbstractContextManager[None]:
        """While this is open, torch.profiler sees every kernel."""
