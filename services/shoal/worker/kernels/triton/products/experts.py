"""The experts of a mixture, as two grouped products and a sum.

A pair is a row and one of its choices. Routing lists each expert's pairs, and each product gives a row for
each pair. It finds the weights through a table of addresses, so experts are stored like any other matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.models.spec import Activation
from shoal.models.weights import MixtureWeights
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.adapters.stack_slots import HeldStack
from shoal.worker.kernels.triton.adapters.stacked_low_rank import ShrunkPairs, shrink_pairs
from shoal.worker.kernels.triton.jit import power_of_two
from shoal.worker.kernels.triton.products.dequantizing import WeightTensors
from shoal.worker.kernels.triton.products.kernel import ProductSpec
from shoal.worker.kernels.triton.products.parts import list_parts, packed
from shoal.worker.kernels.triton.products.product import ExpertTable, Product
from shoal.worker.kernels.triton.products.routing import RoutedPairs, route
from shoal.worker.kernels.triton.products.tile_choices import Launch, TileChoices

_Layer = MixtureWeights[Linear, Tensor]


@dataclass(frozen=True)
class ExpertAdapters:
    """For a step with adapters, on a worker that has room for experts."""

    ups: HeldStack
    downs: HeldStack
    row_slots: Tensor


@dataclass(frozen=True)
class _GroupedProduct:
    """One matrix of each of a layer's experts. Each part of each may have its own form."""

    launches: Sequence[Launch]  # one for each kind of part
    outputs: int
    late_activation: Activation | None  # where gates and ups are in different parts, so no launch has both

    def __call__(
        self, x: Tensor, routing: RoutedPairs, before_activation: ShrunkPairs | None = None
    ) -> Tensor:
        out = x.new_empty(len(routing.shares), self.outputs)
        for launch in self.launches:
            launch(x, out, routing, None if self.late_activation else before_activation)
        if self.late_activation and before_activation:
            before_activation.expand_onto(out)
        return rowwise.gate_halves(out, self.late_activation) if self.late_activation else out


class GroupedExperts:
    def __init__(self, choices: TileChoices) -> None:
        self._choices = choices
        # By the id of a layer, which the executor keeps alive for as long as this object.
        self._products: dict[int, tuple[_GroupedProduct, _GroupedProduct]] = {}

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        real_rows: Tensor,
        layer: _Layer,
        onto: Tensor | None,
        adapters: ExpertAdapters | None = None,
    ) -> Tensor:
        """The weighted sum of each row's experts. A row that is only padding has none."""
        if id(layer) not in self._products:  # A layer's first run is never a captured one.
            self._products[id(layer)] = (
                self._group([each.up for each in layer.experts], layer, x, layer.spec.activation),
                self._group([each.down for each in layer.experts], layer, x, None),
            )
        (up, down), x = self._products[id(layer)], packed(x)
        if adapters:
            choices = x.new_empty(len(x), layer.spec.chosen, dtype=torch.int32)
            routing, row_slots = route(logits, real_rows, layer, choices), adapters.row_slots
            inner = up(x, routing, shrink_pairs(x, adapters.ups, row_slots, choices))
            shrunk = shrink_pairs(inner.view(len(x), -1), adapters.downs, row_slots, choices)
            results = shrunk.expand_onto(down(inner, routing), routing.shares)
        else:
            routing = route(logits, real_rows, layer)
            results = down(up(x, routing), routing)
        terms = results.view(len(x), layer.spec.chosen, -1)
        out = x.new_empty(len(x), down.outputs) if onto is None else onto
        rowwise.sum_terms(terms, out, onto is not None, real_rows=real_rows)
        return out

    def _group(
        self, matrices: Sequence[Linear], layer: _Layer, x: Tensor, activation: Activation | None
    ) -> _GroupedProduct:
        count, is_fused = len(matrices), all(len(each.parts) == 1 for each in matrices)
        fused_activation = activation.value if activation and is_fused else None
        kinds: dict[ProductSpec, tuple[WeightTensors, list[list[int]]]] = {}
        for expert, matrix in enumerate(matrices):
            for spec, tensors in list_parts(matrix, x.dtype, fused_activation):
                if spec not in kinds:
                    kinds[spec] = tensors, [[0] * len(tensors)] * count
                kinds[spec][1][expert] = [0 if each is None else each.data_ptr() for each in tensors]
        biases = [each.bias for each in matrices if each.bias is not None]
        bias, launches = torch.stack(biases) if biases else None, []
        for part, (tensors, addresses) in kinds.items():
            spec = replace(
                part,
                experts=count,
                expert_width=power_of_two(count),
                chosen=layer.spec.chosen,
                takes_pairs=activation is None,
            )
            table = ExpertTable(layer, torch.tensor(addresses, device=x.device))
            launches.append(self._choices.launch_of(Product(spec, x.dtype, tensors, bias, table)))
        return _GroupedProduct(launches, spec.all_outputs, None if is_fused else activation)
