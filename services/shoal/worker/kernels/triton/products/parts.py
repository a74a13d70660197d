"""A matrix and its rows, in the form that the kernel takes. Each part of a matrix is a product of its own."""

from collections.abc import Iterator

import torch
from torch import Tensor

from shoal.worker.kernels.reference.weights import Linear
from shoal.worker.kernels.triton.float8 import has_fp8_products
from shoal.worker.kernels.triton.products.dequantizing import WeightForm, WeightTensors, describe
from shoal.worker.kernels.triton.products.kernel import ProductSpec

_FP8_BLOCK = 128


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
    return x if is_packed(x) else x.clone(memory_format=torch.contiguous_format)


def is_packed(x: Tensor) -> bool:
    """Unlike `is_contiguous`, this says the same of one row of a view as of many."""
    return x.stride() == (x.shape[1], 1) and not x.storage_offset()


def _fp8_block(form: WeightForm, tensors: WeightTensors, dtype: torch.dtype) -> int:
    """Rows are rounded in the weights' own groups. A model in float32 wants its precision, and keeps it."""
    if form.levels != "e4m3" or dtype == torch.float32 or not has_fp8_products():
        return 0
    if form.scales_sums:
        return form.inputs
    is_plain = not form.is_scattered and tensors.offsets is None and tensors.scale_factors is None
    return _FP8_BLOCK if is_plain and form.group_size == _FP8_BLOCK else 0
