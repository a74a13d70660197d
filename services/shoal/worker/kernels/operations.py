"""The operations that the decoder is made of. Each back end implements them, with its own types.

tests/worker/kernels/test_conformance.py runs each one on each back end.
"""

from typing import Protocol, TypeVar

from shoal.common.pooling import PoolingMode
from shoal.models.spec import Activation, QueryGrowth
from shoal.models.weights import (
    ConvolutionWeights,
    DecayWeights,
    HeadNorms,
    MixtureWeights,
    MlpWeights,
    NormWeights,
)

Rows = TypeVar("Rows")  # [rows, width], in the type that the back end computes in
_Matrix = TypeVar("_Matrix")
_Vector = TypeVar("_Vector")


class Operations(Protocol[_Matrix, _Vector, Rows]):
    """The operations on one step's rows.

    An operation with an argument `onto` adds its result to those rows, and may overwrite them. Otherwise a
    result stays valid for as long as the caller holds it, unless an operation says that it may overwrite it.
    """

    def embed(self, table: _Matrix, scale: float) -> Rows:
        """The table's row for each of the step's tokens, times the scale."""

    def embed_positions(self, table: _Matrix, onto: Rows) -> Rows:
        """Adds the table's row for each row's position."""

    def embed_token_types(self, table: _Matrix, onto: Rows) -> Rows:
        """Adds the table's row for each row's token type."""

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        """A view, which any operation takes as an input."""

    def norm(self, x: Rows, weights: NormWeights[_Vector]) -> Rows:
        """If x is wider than the norm's scale, each run of that length is a head and is normed by itself."""

    def gate(self, x: Rows, gates: Rows, activation: Activation | None) -> Rows:
        """x * activation(gates). `gates` is as wide as x, or has one column for all of them."""

    def scale(self, x: Rows, factor: _Vector) -> Rows:
        """`factor` is one number. It may overwrite x."""

    def cap(self, x: Rows, limit: float) -> Rows:
        """limit * tanh(x / limit). It may overwrite x."""

    def add(self, x: Rows, onto: Rows) -> Rows: ...

    def project(self, x: Rows, matrix: _Matrix, onto: Rows | None = None) -> Rows:
        """A linear layer, with its bias. Here and in the next three, a row's adapter adds its updates."""

    def project_heads(self, x: Rows, matrices: _Matrix, heads: int) -> Rows:
        """Multiplies each head of x by its own matrix. `matrices` comes from the store's `head_matrices`."""

    def project_up(self, x: Rows, mlp: MlpWeights[_Matrix]) -> Rows:
        """The first half of an MLP: activation(gate(x)) * up(x), or without gates, activation(up(x))."""

    def mix_experts(
        self,
        x: Rows,
        mixture: MixtureWeights[_Matrix, _Vector],
        onto: Rows | None,
        routed_by: Rows | None = None,
    ) -> Rows:
        """The weighted sum of the outputs of each row's experts. The router reads `routed_by`, or else x."""

    def rotate_and_store(self, qkv: Rows, layer: int, norms: HeadNorms[_Vector] | None) -> Rows:
        """Applies the norms and the layer's rope to each head of Q and K. Caches K and V, and returns Q.

        V gets the layer's value_norm. A layer that reads another's cache has only Q. It may overwrite qkv.
        """

    def store_latent(
        self, queries: Rows, query_ropes: Rows, latent: Rows, key_rope: Rows, layer: int
    ) -> Rows:
        """Applies the rope to `query_ropes` and `key_rope`, and caches the latent followed by `key_rope`.

        Returns each head of `queries`, which are in the latent's space, followed by its rope part.
        """

    def scale_queries(self, queries: Rows, growth: QueryGrowth) -> Rows:
        """By each row's position. It may overwrite the queries."""

    def attend(
        self, queries: Rows, layer: int, sinks: _Vector | None = None, logit_rows_only: bool = False
    ) -> Rows:
        """Each row attends to its sequence's keys, from the start of its window to the end of its block.

        In a bidirectional model, the block is the whole sequence. A head's sink is one more score in its
        softmax, for a value of zeros. `logit_rows_only` has the effect of `keep_logit_rows` on the result.
        """

    def convolve(self, x: Rows, layer: int, weights: ConvolutionWeights[_Vector]) -> Rows:
        """Convolves each channel along its sequence. The inputs before the step come from the state slots."""

    def delta_rule(self, qkv: Rows, controls: Rows, layer: int, decay: DecayWeights[_Vector]) -> Rows:
        """Runs DeltaNet's memory over each sequence, and gives what each row's queries read from it.

        `controls` has a logit of the writing strength for each value head, and then the input of its decay.
        """

    def keep_logit_rows(self, x: Rows) -> Rows:
        """The logit rows of x, which has all the step's rows. Every later operation is on the logit rows."""

    def pool_rows(self, x: Rows, mode: PoolingMode) -> Rows:
        """For each logit row, the mean or the maximum of the rows from it to the end of its sequence.

        x has all the step's rows. Every later operation is on the logit rows.
        """

    def all_reduce(self, x: Rows) -> Rows:
        """The sum of every rank's rows, under tensor parallelism. It may overwrite x."""

    def all_gather(self, x: Rows, width: int) -> Rows:
        """Every rank's columns side by side, cut to `width`. Each rank gives width / ranks, rounded up."""
