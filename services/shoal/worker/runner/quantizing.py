"""What --quantize does to each matrix. It rounds one tensor at a time, never holding the whole original."""

from shoal.checkpoint.quantized_matrix import Weight
from shoal.checkpoint.tensors import FLOAT32
from shoal.models.parameters import Role, list_matrices
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.schemes import SCHEMES, Scheme


def quantize_part(part: Weight, role: Role, flag: str) -> Weight:
    from shoal.worker.kernels.cpu.rounding import round_weights  # Other back ends need Numba only for this.

    scheme = _scheme_for(role, flag)
    return round_weights(part, scheme) if scheme else part


def quantized_size(spec: ModelSpec, flag: str) -> int:
    """In bytes, of the matrices. Beside them, a model's vectors are next to nothing."""
    size = 0.0
    for matrix in list_matrices(spec):
        scheme = _scheme_for(matrix.role, flag)
        size += matrix.weight_count * (scheme.bytes_per_weight if scheme else FLOAT32.itemsize)
    return int(size)


def _scheme_for(role: Role, flag: str) -> Scheme | None:
    """A router is small, and its errors change which experts run. A table's errors reach every token."""
    return {Role.LAYER: SCHEMES[flag], Role.TABLE: SCHEMES["int8"], Role.ROUTER: None}[role]
