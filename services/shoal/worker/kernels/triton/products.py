"""A model's products: which launches each matrix needs, and which tiles each launch takes in a step.

cuBLAS multiplies dense floats, unless the answers must be deterministic: it chooses its order of summing by
the number of rows. Everything else runs in product_kernel.py.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from shoal.models.spec import Activation
from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton import rowwise
from shoal.worker.kernels.triton.decoding import Form, WeightTensors, describe
from shoal.worker.kernels.triton.float8 import has_fp8_products
from shoal.worker.kernels.triton.low_rank import ShrunkRows
from shoal.worker.kernels.triton.product import Product, Shrunk
from shoal.worker.kernels.triton.product_kernel import ProductSpec
from shoal.worker.kernels.triton.product_tiles import STEP_SIZES, Tiles, other_tiles, plain_tiles, step_size
from shoal.worker.kernels.triton.routing import Routing
from shoal.worker.kernels.triton.tuning import Contest, Tuner

_FP8_BLOCK = 128
_LEAST_TUNED_WEIGHTS = 1 << 19  # A smaller matrix takes as long as its launch does, whatever its tiles.
# Tiles are compared on about so many results, in no more rows than this, which no tile's height divides.
_COMPARED_RESULTS, _COMPARED_ROWS = 1 << 21, 300
_SOURCES = ("product.py", "product_kernel.py", "decoding.py", "float8.py", "rowwise.py")

# Takes x, the results, with experts the routing, and any adapters' updates that come before its activation.
Launch = Callable[[Tensor, Tensor, Routing | None, Shrunk | None], None]


class TileChoices:
    """The tiles of each kind of product, for each size of step. Like layers share them."""

    def __init__(self, deterministic: bool, programs: int, tuner: Tuner | None) -> None:
        self._deterministic, self._programs, self._tuner = deterministic, programs, tuner
        self._kinds: dict[tuple[ProductSpec, bool], tuple[Product, dict[int, Tiles]]] = {}

    def launch_of(self, product: Product) -> Launch:
        product = replace(product, deterministic=self._deterministic)
        if (kind := (product.spec, product.bias is None)) not in self._kinds:
            plain = partial(plain_tiles, product.spec, product.dtype, deterministic=self._deterministic)
            self._kinds[kind] = product, {rows: plain(rows) for rows in STEP_SIZES}
        return partial(_launch, product, self._kinds[kind][1])

    def settle(self, most_rows: int, tick: Callable[[], None]) -> None:
        """Tunes the products met so far, and compiles every launch that a step of them can need.

        Small steps come first, since tuning may run out of time, and plain tiles suit those least.
        """
        compiled = set()
        for size in STEP_SIZES[: STEP_SIZES.index(step_size(most_rows)) + 1]:
            for kind, (product, chosen) in self._kinds.items():
                if self._tuner and _weight_count(product.spec) >= _LEAST_TUNED_WEIGHTS:
                    chosen[size] = self._tuner.choose(self._contest(product, min(size, most_rows)), tick)
                if (kind, chosen[size]) not in compiled:
                    compiled.add((kind, chosen[size]))
                    product.run(chosen[size], *product.random_arguments(1))
                    tick()

    def _contest(self, product: Product, rows: int) -> Contest[Tiles]:
        spec, size = product.spec, step_size(rows)
        compared_rows = min(_COMPARED_ROWS, 1 + _COMPARED_RESULTS // (spec.chosen * spec.all_outputs))
        timed, compared = (cache(partial(product.random_arguments, each)) for each in (rows, compared_rows))

        def result(tiles: Tiles) -> Tensor:
            x, zeros, routing = compared()
            product.run(tiles, x, out := zeros.clone(), routing)
            return out

        return Contest(
            name=f"a product of {rows} rows, {spec.form.inputs} inputs and {spec.outputs} outputs",
            key=repr((spec, product.dtype, product.bias is None, _source_hash())),
            plain=plain_tiles(spec, product.dtype, size, self._deterministic),
            others=other_tiles(spec, product.dtype, size, self._deterministic, self._programs),
            run=lambda tiles: product.run(tiles, *timed()),
            result=result,
            exact=self._deterministic,
        )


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
        if _is_packed(onto):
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


def list_parts(
    matrix: Linear, dtype: torch.dtype, activation: str | None
) -> Iterator[tuple[ProductSpec, WeightTensors]]:
    """Only a matrix of one part may have an activation."""
    first, sides = 0, 2 if activation else 1
    for part in matrix.parts:
        form, tensors = describe(part)
        spec = ProductSpec(
            form=form,
            outputs=part.shape[0] // sides,
            first_output=first,
            all_outputs=matrix.outputs // sides,
            activation=activation,
            fp8_block=_fp8_block(form, tensors, dtype),
        )
        yield spec, tensors
        first += part.shape[0]


def packed(x: Tensor) -> Tensor:
    return x if _is_packed(x) else x.clone(memory_format=torch.contiguous_format)


def _is_packed(x: Tensor) -> bool:
    """Unlike `is_contiguous`, this says the same of one row of a view as of many."""
    return x.stride() == (x.shape[1], 1) and not x.storage_offset()


def _fp8_block(form: Form, tensors: WeightTensors, dtype: torch.dtype) -> int:
    """Rows are rounded in the weights' own groups. A model in float32 wants its precision, and keeps it."""
    if form.levels != "e4m3" or dtype == torch.float32 or not has_fp8_products():
        return 0
    if form.scales_sums:
        return form.inputs
    is_plain = not form.is_scattered and tensors.offsets is None and tensors.scale_factors is None
    return _FP8_BLOCK if is_plain and form.group_size == _FP8_BLOCK else 0


def _launch(
    product: Product,
    chosen: dict[int, Tiles],
    x: Tensor,
    out: Tensor,
    routing: Routing | None,
    shrunk: Shrunk | None,
) -> None:
    product.run(chosen[step_size(len(out) // product.spec.chosen)], x, out, routing, shrunk)


def _weight_count(spec: ProductSpec) -> int:
    return spec.form.inputs * spec.outputs * spec.heads * max(1, spec.experts)


@cache
def _source_hash() -> str:
    return hashlib.sha256(
        b"".join(Path(__file__).with_name(each).read_bytes() for each in _SOURCES)
    ).hexdigest()
