"""Which tiles each kind of product takes in each size of step: the plain ones, or those that tuning finds."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from shoal.worker.kernels.triton.products.kernel import ProductSpec
from shoal.worker.kernels.triton.products.product import Product, Shrunk
from shoal.worker.kernels.triton.products.routing import RoutedPairs
from shoal.worker.kernels.triton.products.tiles import STEP_SIZES, Tiles, other_tiles, plain_tiles, step_size
from shoal.worker.kernels.triton.products.tuning import Contest, Tuner

_LEAST_TUNED_WEIGHTS = 1 << 19  # A smaller matrix takes as long as its launch does, whatever its tiles.
# Tiles are compared on about so many results, in no more rows than this, which no tile's height divides.
_COMPARED_RESULTS, _COMPARED_ROWS = 1 << 21, 300
# A change to any of these files makes the remembered winners of tuning stale.
_SOURCES = ("product.py", "kernel.py", "dequantizing.py", "../float8.py", "../rowwise.py")

# Takes x, the results, with experts the routing, and any adapters' updates that come before its activation.
Launch = Callable[[Tensor, Tensor, RoutedPairs | None, Shrunk | None], None]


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


def _launch(
    product: Product,
    chosen: dict[int, Tiles],
    x: Tensor,
    out: Tensor,
    routing: RoutedPairs | None,
    shrunk: Shrunk | None,
) -> None:
    product.run(chosen[step_size(len(out) // product.spec.chosen)], x, out, routing, shrunk)


def _weight_count(spec: ProductSpec) -> int:
    return spec.form.inputs * spec.outputs * spec.heads * max(1, spec.experts)


@cache
def _source_hash() -> str:
    return hashlib.sha256(
        b"".join((Path(__file__).parent / each).read_bytes() for each in _SOURCES)
    ).hexdigest()
