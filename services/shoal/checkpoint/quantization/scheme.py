"""What the formats have in common: a scheme says which tensors store a matrix, and how to decode them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from shoal.checkpoint.quantized_matrix import QuantizedMatrix
from shoal.checkpoint.safetensors_file import StoredTensor
from shoal.checkpoint.tensors import Tensor
from shoal.models.parameters import Shape

ALL = 2**31 - 1  # as a side of a grouping: however many the matrix has


class Grouping(NamedTuple):
    """The rectangle of weights that share one scale. Those at a matrix's far edges may be smaller."""

    outputs: int
    inputs: int

    def within(self, shape: Shape) -> "Grouping":
        return Grouping(min(self.outputs, shape[0]), min(self.inputs, shape[1]))

    def counts(self, shape: Shape) -> tuple[int, int]:
        return -(-shape[0] // self.outputs), -(-shape[1] // self.inputs)

    def for_each_output(self, values: Tensor, outputs: int) -> Tensor:
        """Repeats each rectangle's value for all its outputs, giving [outputs, groups]."""
        return values.repeat(self.outputs, 0)[:outputs]


BY_TENSOR, BY_CHANNEL = Grouping(ALL, ALL), Grouping(1, ALL)


class SourcePicker:
    """Picks a matrix's tensors by the last part of their names, and checks each from its header alone."""

    def __init__(self, module: str, tensors: Mapping[str, StoredTensor]) -> None:
        self._module, self._tensors = module, tensors
        self.picked: dict[str, StoredTensor] = {}

    def dtype_of(self, suffix: str) -> str | None:
        """None if there is no such tensor."""
        return self._tensors[suffix].dtype if suffix in self._tensors else None

    def pick(self, suffix: str, dtypes: Collection[str], shape: Shape, required: bool = True) -> None:
        if not (tensor := self._tensors.get(suffix)):
            if required:
                raise ValueError(f"the tensor {self._module}.{suffix} is missing")
            return
        if tensor.dtype not in dtypes:
            raise ValueError(f"{tensor.name} is {tensor.dtype}, but the config needs {' or '.join(dtypes)}")
        # Tools differ in the axes of length 1 that they keep: a lone scale may be [], [1] or [1, 1].
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(
                f"{tensor.name} has the shape {list(tensor.shape)}, but the config needs {list(shape)}"
            )
        self.picked[suffix] = replace(tensor, shape=shape)


@dataclass(frozen=True, kw_only=True)
class Scheme(ABC):
    """One way of storing a matrix. A checkpoint may use several. Shapes are [outputs, inputs]."""

    bits: int
    grouping: Grouping

    @property
    @abstractmethod
    def label(self) -> str:
        """Names the layout. It is part of fingerprints, which are stored, so it must never change."""

    @property
    def format(self) -> str:
        """The short name that `shoal inspect` and the log show."""
        return f"{self.label} in {self.bits} bits"

    @property
    def has_zero_points(self) -> bool:
        """Whether its matrices must have them. Those of some schemes may have them all the same."""
        return False

    def loaded_size(self, weights: int, has_zero_points: bool) -> int:
        """An estimate: each 64 weights or fewer get a 16-bit scale, and a 32-bit offset for a zero point."""
        groups = weights // min(self.grouping.inputs, 64)
        return weights * self.bits // 8 + groups * (6 if has_zero_points else 2)

    @abstractmethod
    def pick(self, sources: SourcePicker, shape: Shape) -> None:
        """Picks the codes, and then their companions. Raises ValueError if they do not fit this scheme."""

    @abstractmethod
    def decode(self, values: Mapping[str, Tensor], shape: Shape) -> QuantizedMatrix:
        """Takes the picked tensors, and may overwrite them. Raises ValueError if they are damaged."""
