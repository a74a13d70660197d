"""How a product is cut into tiles: the plain way, and the others that tuning tries.

No figure here was measured on a card. Plain tiles fit every card's shared memory and registers, and tuning
skips any other that does not.
"""

from typing import NamedTuple

import torch

from shoal.worker.kernels.triton.jit import ceil_div, power_of_two
from shoal.worker.kernels.triton.products.kernel import ProductSpec

# A step takes the tiles of the first of these that holds its rows, or else of the last.
STEP_SIZES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)

_MOST_SPLITS = 8
_LEAST_SPLIT_STEPS = 4  # A shorter loop would hardly fill its pipeline.
_DECODING_ROWS = 1024  # With so many, decoding a matrix takes a small part of the time that its product does.


class Tiles(NamedTuple):
    rows: int
    outputs: int
    depth: int  # the inputs of one step of the loop
    warps: int
    stages: int  # the steps whose loads are under way at once
    splits: int = 1  # programs that share a tile's inputs. A second kernel adds their sums.


# In place of the kernel, cuBLAS multiplies weights that are decoded a slice at a time.
DECODE_FOR_CUBLAS = Tiles(0, 0, 0, 0, 0)
_SMALL_TILES = Tiles(32, 64, 32, 4, 2)


def step_size(rows: int) -> int:
    return min(max(power_of_two(rows), STEP_SIZES[0]), STEP_SIZES[-1])


def plain_tiles(spec: ProductSpec, dtype: torch.dtype, rows: int, deterministic: bool) -> Tiles:
    """To be `deterministic`, every step takes the same tiles, and so runs the very same instructions."""
    sharing = 64 if deterministic else _rows_sharing_weights(spec, rows)
    if sharing >= _DECODING_ROWS and _can_decode(spec):
        return DECODE_FOR_CUBLAS
    if _needs_many_registers(spec, dtype):
        return _SMALL_TILES
    if sharing <= 64:
        return Tiles(16 if sharing <= 16 else 64, 64, 128, 4, 3)
    if spec.scales_each_step:  # It holds two sets of sums.
        return Tiles(64, 128, 128, 8, 3)
    return Tiles(128, 128, 128 if spec.fp8_block else 64, 8, 3)


def other_tiles(
    spec: ProductSpec, dtype: torch.dtype, rows: int, deterministic: bool, programs: int
) -> list[Tiles]:
    """`programs` is how many keep the card busy. None of the results splits a `deterministic` sum."""
    plain, sharing = plain_tiles(spec, dtype, rows, deterministic), _rows_sharing_weights(spec, rows)
    if _needs_many_registers(spec, dtype):
        shapes = [_SMALL_TILES]
    elif sharing <= 64:
        height = max(16, power_of_two(sharing))
        shapes = [Tiles(height, 64, 128, 4, 4), Tiles(height, 64, 256, 4, 3), Tiles(height, 128, 128, 8, 3)]
    else:
        depth = 128 if spec.fp8_block else 64
        shapes = [Tiles(64, 64, 128, 4, 4), Tiles(64, 128, 128, 8, 3), Tiles(128, 128, depth, 8, 4)]
        if sharing > 128 and not spec.scales_each_step:
            shapes += [Tiles(128, 128, depth, 4, 3), Tiles(256, 128, depth, 8, 4)]
    found = [each for each in shapes if each.depth == spec.fp8_block or not spec.scales_each_step]
    if not deterministic:
        found += [each._replace(splits=_splits(spec, each, rows, programs)) for each in found]
        found += [DECODE_FOR_CUBLAS] * (sharing > 64 and _can_decode(spec))
    return [each for each in dict.fromkeys(found) if each != plain]


def _rows_sharing_weights(spec: ProductSpec, rows: int) -> int:
    """Routing is uneven, so an expert is taken to have half as many pairs again as the mean."""
    return min(rows, ceil_div(3 * rows * spec.chosen, 2 * spec.experts)) if spec.experts else rows


def _needs_many_registers(spec: ProductSpec, dtype: torch.dtype) -> bool:
    """float32 uses no tensor cores, and the other forms load something for each single weight."""
    form = spec.form
    is_irregular = form.is_scattered or (form.groups > 1 and form.group_size % 16 != 0)
    return dtype == torch.float32 or form.levels == "table" or is_irregular


def _can_decode(spec: ProductSpec) -> bool:
    return spec.form.levels != "floats" and not (spec.experts or spec.fp8_block or spec.keeps_float32)


def _splits(spec: ProductSpec, tiles: Tiles, rows: int, programs: int) -> int:
    """Enough for two programs on each of the card's processors. Gated and grouped products have that many."""
    if spec.activation or spec.experts or spec.heads > 1:
        return 1
    whole = ceil_div(rows, tiles.rows) * ceil_div(spec.outputs, tiles.outputs)
    steps = ceil_div(spec.form.inputs, tiles.depth)
    return max(1, min(programs // 4 // whole, steps // _LEAST_SPLIT_STEPS, _MOST_SPLITS))
