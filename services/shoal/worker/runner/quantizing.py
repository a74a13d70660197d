"""What --quantize does to each matrix. It rounds one tensor at a time, never holding the whole original."""

import math

from shoal.checkpoint.quantized_matrix import Weight
from shoal.models.parameters import LinearParameters, Role, build_weights
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.cpu.rounding import SCHEMES, round_weights

_FLOAT_BYTES = 4  # at most


def quantize_part(part: Weight, role: Role, flag: str) -> Weight:
    scheme = _scheme_for(role, flag)
    return round_weights(part, scheme) if scheme else part


def quantized_size(spec: ModelSpec, flag: str) -> int:
    """In bytes."""
    sizes: list[int] = []

    def add_matrix(linear: LinearParameters) -> None:
        count, scheme = (
            sum(math.prod(weight.shape) for weight, _ in linear.parts),
            _scheme_for(linear.role, flag),
        )
        sizes.append(SCHEMES[scheme].size(count) if scheme else count * _FLOAT_BYTES)

    build_weights(spec, add_matrix, lambda vector, _: sizes.append(vector.shape[0] * _FLOAT_BYTES))
    return sum(sizes)


def _scheme_for(role: Role, flag: str) -> str | None:
    """A router is small, and its errors change which experts run. A table's errors reach every token."""
    return {Role.LAYER: flag, Role.TABLE: "int8", Role.ROUTER: None}[role]
