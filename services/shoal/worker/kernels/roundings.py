"""The integer forms that Shoal itself rounds weights to. Each group has one scale in bfloat16."""

from typing import NamedTuple

from shoal.checkpoint.quantized_matrix import Coding
from shoal.checkpoint.tensors import BFLOAT16


class Rounding(NamedTuple):
    bits: int
    group_size: int

    @property
    def coding(self) -> Coding:
        return Coding(self.bits, zero=1 << self.bits - 1)

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + BFLOAT16.itemsize / self.group_size


TO_INT8, TO_INT6, TO_INT4 = Rounding(8, 64), Rounding(6, 32), Rounding(4, 32)
