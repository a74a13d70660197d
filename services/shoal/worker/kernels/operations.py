"""The operations that the decoder is made of. Each back end implements them, with its own types.

tests/worker/kernels/test_conformance.py runs each one on each back end.
"""

from typing import Protocol, TypeVar

from shoal.models.parameters import MixtureWeights, MlpWeights, NormWeights

Rows = TypeVar("Rows")  # [rows, width], in the type that the back end computes in
_Matrix = TypeVar("_Matrix")
_Vector = TypeVar("_Vector")


class Operations(Protocol[_Matrix, _Vector, Rows]):
    """The operations on one step's rows.

    An operation with an argument `onto` adds its result to those rows, and may overwrite them. A back end may
    also reuse a result's memory when the same operation next runs, so a caller holds no result for longer.
    """

    def embed(self, table: _Matrix, scale: float) -> Rows:
        """The table's row for each of the step's tokens, times the scale."""

    def embed_positions(self, table: _Matrix, onto: Rows) -> Rows:
        """Adds the table's row for each row's position."""

    def norm(self, x: Rows, weights: NormWeights[_Vector]) -> Rows: ...

    def add(self, x: Rows, onto: Rows) -> Rows: ...

    def project(self, x: Rows, matrix: _Matrix, onto: Rows | None = None) -> Rows:
        """A linear layer, with its bias."""

    def project_up(self, x: Rows, mlp: MlpWeights[_Matrix]) -> Rows:
        """The first half of an MLP: activation(gate(x)) * up(x), or without gates, activation(up(x))."""

    def mix_experts(self, x: Rows, mixture: MixtureWeights[_Matrix, _Vector], onto: Rows | None) -> Rows:
        """The weighted sum of the outputs of each row's experts."""

    def rotate_and_store(
        self, qkv: Rows, layer: int, norms: tuple[NormWeights[_Vector], NormWeights[_Vector]] | None
    ) -> Rows:
        """Applies the norms and the layer's rope to each head of Q and K. Caches K and V, and returns Q."""

    def attend(self, queries: Rows, layer: int) -> Rows:
        """Each row attends to its sequence's keys, from the start of its window to the end of its block."""

    def keep_logit_rows(self, hidden: Rows, queries: Rows) -> tuple[Rows, Rows]:
        """Narrows the step to its logit rows, for these two and for every later operation."""

    def all_reduce(self, x: Rows) -> Rows:
        """The sum of every rank's rows, under tensor parallelism. It may overwrite x."""

    def all_gather(self, x: Rows, width: int) -> Rows:
        """Every rank's columns side by side, cut to `width`. Each rank gives width / ranks, rounded up."""
