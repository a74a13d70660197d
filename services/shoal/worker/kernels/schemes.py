"""The forms that Shoal itself rounds weights to. Each group has one scale in bfloat16."""

from typing import NamedTuple

from shoal.checkpoint.quantized_matrix import INT4, INT8, Coding
from shoal.checkpoint.tensors import BFLOAT16


class Scheme(NamedTuple):
    coding: Coding
    group_size: int
    trials: int  # of scales for each group

    @property
    def bytes_per_weight(self) -> float:
        return self.coding.bits / 8 + BFLOAT16.itemsize / self.group_size


SCHEMES = {"int8": Scheme(INT8, 64, trials=1), "int4": Scheme(INT4, 32, trials=9)}
