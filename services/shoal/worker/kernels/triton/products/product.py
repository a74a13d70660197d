"""Launches one product with any tiles: a part of a dense matrix, or the like parts of a layer's experts."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from shoal.models.spec import Activation
from shoal.models.weights import MixtureWeights
from shoal.worker.kernels.reference.weights import DECODING_BYTES, Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.adapters.low_rank import ShrunkRows
from shoal.worker.kernels.triton.adapters.stacked_low_rank import ShrunkPairs
from shoal.worker.kernels.triton.float8 import round_rows
from shoal.worker.kernels.triton.jit import UNFUSED, ceil_div
from shoal.worker.kernels.triton.products.dequantizing import WeightTensors, decode_into
from shoal.worker.kernels.triton.products.kernel import ProductSpec, multiply
from shoal.worker.kernels.triton.products.routing import RoutedPairs, route
from shoal.worker.kernels.triton.products.tiles import DECODE_FOR_CUBLAS, Tiles

Shrunk = ShrunkRows | ShrunkPairs

# Of weights that are decoded for cuBLAS. It is also far more than the sums of split products take.
_SLICE_BYTES = DECODING_BYTES // 2


@dataclass(frozen=True)
class ExpertTable:
    layer: MixtureWeights[Linear, torch.Tensor]
    addresses: torch.Tensor  # [experts, WeightTensors]. An expert that has no such part has zeros.


@dataclass(frozen=True)
class Product:
    spec: ProductSpec
    dtype: torch.dtype  # of the rows that it takes
    weights: WeightTensors
    bias: torch.Tensor | None  # of the whole matrix, or of each expert's
    experts: ExpertTable | None = None
    deterministic: bool = False

    def run(
        self,
        tiles: Tiles,
        x: torch.Tensor,
        out: torch.Tensor,
        routing: RoutedPairs | None = None,
        shrunk: Shrunk | None = None,
    ) -> None:
        """Writes its own columns of `out`. With experts, that has a row for each pair.

        Only a product with an activation takes `shrunk`, since the adapters' updates must come before that.
        """
        spec = self.spec
        if tiles == DECODE_FOR_CUBLAS:
            self._run_in_cublas(x, out, shrunk)
        elif tiles.splits == 1:
            self._launch(spec, tiles, x, self.bias, out, routing, shrunk)
        else:
            sums = x.new_empty(tiles.splits, len(x), spec.outputs, dtype=torch.float32)
            self._launch(self._split_spec, tiles, x, None, sums, None, None)
            rowwise.sum_terms(sums.transpose(0, 1), self._own(out), spec.adds, self._own_bias)

    def random_arguments(self, rows: int) -> tuple[torch.Tensor, torch.Tensor, RoutedPairs | None]:
        """For `run`, as a step of so many rows might have them. The results start as zeros."""
        spec, place = self.spec, self.weights.codes.device
        results, routing = rows * spec.chosen, None
        if self.experts:
            logits = torch.randn(rows, spec.experts, device=place)
            routing = route(logits, logits.new_ones(rows, dtype=torch.bool), self.experts.layer)
        shape = results if spec.takes_pairs else rows, spec.heads * spec.form.inputs
        x = torch.randn(shape, dtype=self.dtype, device=place)
        kind = torch.float32 if spec.keeps_float32 else self.dtype
        return x, x.new_zeros(results, spec.all_outputs, dtype=kind), routing

    @cached_property
    def _split_spec(self) -> ProductSpec:
        return replace(self.spec, first_output=0, all_outputs=self.spec.outputs, adds=False)

    @cached_property
    def _own_bias(self) -> torch.Tensor | None:
        return self.bias if self.bias is None or self.spec.activation else self._own(self.bias)

    def _own(self, columns: torch.Tensor) -> torch.Tensor:
        return columns.narrow(-1, self.spec.first_output, self.spec.outputs)

    def _launch(
        self,
        spec: ProductSpec,
        tiles: Tiles,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        routing: RoutedPairs | None,
        shrunk: Shrunk | None,
    ) -> None:
        rows, row_tiles = len(x), ceil_div(len(x), tiles.rows)
        grouping: tuple[torch.Tensor | None, ...] = (None,) * 4
        if routing and self.experts:
            shares = routing.shares if spec.takes_pairs else None
            grouping = (self.experts.addresses, routing.counts, routing.members, shares)
            # The most that any routing can need, since each expert's last tile may be nearly empty.
            rows, row_tiles = routing.members.shape[1], min(len(out), len(out) // tiles.rows + spec.experts)
        operand = round_rows(x, spec.fp8_block) if spec.fp8_block else (x, None)
        across = ceil_div(spec.outputs * (2 if spec.activation else 1), tiles.outputs)
        counts = (rows, row_tiles, ceil_div(spec.form.inputs, tiles.depth * tiles.splits))
        updates = shrunk.expand_apart(x.dtype) if shrunk else (None, None)
        tensors = (*operand, *self.weights, bias, *grouping, *updates, out)
        options = {"num_warps": tiles.warps, "num_stages": tiles.stages} | (
            UNFUSED if self.deterministic else {}
        )
        multiply[(row_tiles * across, tiles.splits, spec.heads)](
            *tensors, *counts, spec, *tiles[:3], **options
        )

    def _run_in_cublas(self, x: torch.Tensor, out: torch.Tensor, shrunk: Shrunk | None) -> None:
        spec, inputs = self.spec, self.spec.form.inputs
        sums = x.new_empty(len(x), 2 * spec.outputs) if spec.activation else self._own(out)
        # Slices start at multiples of 128 outputs, where cuBLAS finds the alignment that it needs to be fast.
        outputs, step = sums.shape[1], max(1, _SLICE_BYTES // (128 * inputs * x.itemsize)) * 128
        room = x.new_empty(min(step, outputs), inputs)
        for first in range(0, outputs, step):
            decode_into(weights := room[: outputs - first], spec.form, self.weights, first)
            sums[:, first : first + step].addmm_(x, weights.T, beta=int(spec.adds))
        if self._own_bias is not None:
            sums.add_(self._own_bias)
        if shrunk:
            shrunk.expand_onto(sums)
        if spec.activation:
            rowwise.gate_halves(sums, Activation(spec.activation), out)
