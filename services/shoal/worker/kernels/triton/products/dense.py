"""The products of all matrices but the routed experts'.

cuBLAS multiplies dense floats, unless the answers must be deterministic: it chooses its order of summing by
the number of rows. Everything else runs in kernel.py.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from shoal.models.spec import Activation
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.adapters.low_rank import ShrunkRows
from shoal.worker.kernels.triton.products.parts import is_packed, list_parts, packed
from shoal.worker.kernels.triton.products.product import Product
from shoal.worker.kernels.triton.products.tile_choices import Launch, TileChoices


class DenseProducts:
    def __init__(self, choices: TileChoices, deterministic: bool) -> None:
        self._choices, self._deterministic = choices, deterministic
        # By the id of a matrix, which the executor keeps alive for as long as this object, and by its use.
        self._launches: dict[tuple[object, ...], list[Launch]] = {}

    def project(self, x: Tensor, matrix: Linear, onto: Tensor | None = None) -> Tensor:
        if self._suits_cublas(matrix):
            if onto is None:
                return functional.linear(x, matrix.floats, matrix.bias)
            onto.addmm_(x, matrix.floats.T)  # cuBLAS adds as it writes, which saves a kernel.
            return onto if matrix.bias is None else onto.add_(matrix.bias)
        if onto is None:
            return self._run(x, matrix, x.new_empty(len(x), matrix.outputs))
        if is_packed(onto):
            return self._run(x, matrix, onto, adds=True)
        return onto.add_(self.project(x, matrix))

    def project_gated(
        self, x: Tensor, matrix: Linear, activation: Activation, shrunk: ShrunkRows | None = None
    ) -> Tensor:
        """The matrix has gates, and then as many ups."""
        if self._suits_cublas(matrix) or len(matrix.parts) > 1:
            sums = self.project(x, matrix)
            return rowwise.gate_halves(shrunk.expand_onto(sums) if shrunk else sums, activation)
        out = x.new_empty(len(x), matrix.outputs // 2)
        return self._run(x, matrix, out, activation=activation.value, shrunk=shrunk)

    def project_heads(self, x: Tensor, matrices: Linear, heads: int) -> Tensor:
        out = x.new_empty(len(x), matrices.outputs)
        if not self._suits_cublas(matrices):
            return self._run(x, matrices, out, heads=heads)
        # cuBLAS reads and writes each head in place, where torch's einsum would copy the result.
        inputs, outputs = (torch.unflatten(each, 1, (heads, -1)).transpose(0, 1) for each in (x, out))
        torch.bmm(inputs, matrices.floats.view(heads, -1, x.shape[1] // heads).mT, out=outputs)
        return out

    def router_logits(self, x: Tensor, router: Linear) -> Tensor:
        """Without its bias, and in float32: in 16 bits, close logits would tie and change the choice."""
        if not self._suits_cublas(router):
            return self._run(x, router, x.new_empty(len(x), router.outputs, dtype=torch.float32), routes=True)
        if x.is_cpu:  # where torch has no `out_dtype`
            return x.float() @ router.floats.T.float()
        return torch.mm(x, router.floats.T, out_dtype=torch.float32)

    def _suits_cublas(self, matrix: Linear) -> bool:
        return not (self._deterministic or matrix.is_quantized)

    def _run(
        self,
        x: Tensor,
        matrix: Linear,
        out: Tensor,
        adds: bool = False,
        activation: str | None = None,
        heads: int = 1,
        routes: bool = False,
        shrunk: ShrunkRows | None = None,
    ) -> Tensor:
        if (use := (id(matrix), adds, activation, heads, routes)) not in self._launches:
            self._launches[use] = []
            for spec, tensors in list_parts(matrix, x.dtype, activation):
                spec = replace(spec, outputs=spec.outputs // heads, heads=heads, adds=adds)
                spec = replace(spec, keeps_float32=True, fp8_block=0) if routes else spec
                product = Product(spec, x.dtype, tensors, None if routes else matrix.bias)
                self._launches[use].append(self._choices.launch_of(product))
        x = packed(x)
        for launch in self._launches[use]:
            launch(x, out, None, shrunk)
        return out
