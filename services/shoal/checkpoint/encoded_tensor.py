"""A parameter that the files hold in another form than the model uses, such as codes and their scales."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoal.checkpoint.quantized_matrix import FP8, QuantizedMatrix, Weight, cut_weight
from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.checkpoint.tensors import Cut, Tensor, is_finite
from shoal.common.errors import SetupError
from shoal.models.parameters import Shape


@dataclass(frozen=True, kw_only=True)
class EncodedTensor:
    name: str  # as the files have it
    dtype: str  # the encoding, with every option that changes its meaning. It is part of the fingerprint.
    format: str  # the short name that `shoal inspect` and the log show
    shape: Shape  # once decoded
    sources: tuple[StoredTensor, ...]
    # Takes each source's values, and raises ValueError if they are damaged. Ranks get it through pickle.
    decode: Callable[..., Weight]
    loaded_size: int  # in bytes. Kernels may keep scales in a wider form than the files do.
    is_quantized: bool = True

    @property
    def path(self) -> Path:
        return self.sources[0].path

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)

    def read(self, on_block: Callable[[Tensor], None], cut: Cut | None = None) -> Weight:
        try:
            weight = self.decode(*(source.read(on_block) for source in self.sources))
            _require_finite(weight)
        except ValueError as error:
            raise SetupError(f"{self.path}: the tensor {self.name} {error}") from None
        return cut_weight(weight, cut) if cut else weight


def _require_finite(weight: Weight) -> None:
    if not isinstance(weight, QuantizedMatrix):
        numbers = [weight]
    else:
        if weight.coding == FP8 and (weight.codes & 127).max() == 127:
            raise ValueError("holds a NaN")
        parts = filter(None, (weight.scales, weight.offsets))
        numbers = [each for part in parts for each in (part.values, part.factors) if each is not None]
    if not all(each.dtype == np.int8 or is_finite(each) for each in numbers):
        raise ValueError("holds a NaN or an infinity")
