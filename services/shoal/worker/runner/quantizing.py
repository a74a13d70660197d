"""What --quantize does to each matrix. It rounds a matrix at a time, never holding the whole original.

Some matrices keep more bits. A router is small, and its errors change which experts run, so it stays as it
is. The embeddings' and the head's errors reach every token. V gives its smallest weights to the inputs that
have outliers, and four bits would round those weights to zero.

FP8 has no finer form, so it leaves the embeddings and the head as they are, as FP8 checkpoints do.
"""

from shoal.checkpoint.quantized_matrix import Weight, cut_weight
from shoal.checkpoint.tensors import FLOAT32, Cut
from shoal.models.declarations import list_matrices
from shoal.models.parameters import LinearParameters, Role
from shoal.models.spec import ModelSpec
from shoal.worker.kernels.roundings import TO_INT4, TO_INT6, TO_INT8

_USUAL_AND_FINE = {"int8": (TO_INT8, TO_INT8), "int4": (TO_INT4, TO_INT6)}


def quantize_matrix(matrix: LinearParameters, parts: list[Weight], flag: str) -> list[Weight]:
    """Each part is [outputs, inputs]."""
    # Other back ends need Numba only for this.
    from shoal.worker.kernels.cpu.rounding import round_to_fp8, round_weights

    if matrix.role is Role.UNROUNDED:
        return parts
    if flag == "fp8":
        return parts if matrix.role is Role.TABLE else [round_to_fp8(part) for part in parts]
    usual, fine = _USUAL_AND_FINE[flag]
    if matrix.role is not Role.QKV:
        return [round_weights(part, fine if matrix.role is Role.TABLE else usual) for part in parts]
    if len(parts) == 1:
        rows = parts[0].shape[0]
        values_start = rows - _value_rows(matrix)
        parts = [cut_weight(parts[0], cut) for cut in (Cut(0, 0, values_start), Cut(0, values_start, rows))]
    return [*(round_weights(part, usual) for part in parts[:-1]), round_weights(parts[-1], fine)]


def quantized_size(spec: ModelSpec, flag: str, itemsize: float) -> int:
    """In bytes, of the matrices. Beside them, a model's vectors are next to nothing.

    `itemsize` is what a weight would take without the flag.
    """
    if flag == "fp8":
        return int(sum(_fp8_size(matrix, itemsize) for matrix in list_matrices(spec)))
    usual, fine = (each.bytes_per_weight for each in _USUAL_AND_FINE[flag])
    size = 0.0
    for matrix in list_matrices(spec):
        size += matrix.weight_count * {Role.TABLE: fine, Role.UNROUNDED: FLOAT32.itemsize}.get(
            matrix.role, usual
        )
        if matrix.role is Role.QKV:
            size += _value_rows(matrix) * spec.hidden_size * (fine - usual)
    return int(size)


def _fp8_size(matrix: LinearParameters, itemsize: float) -> float:
    if matrix.role is Role.UNROUNDED:
        return matrix.weight_count * FLOAT32.itemsize
    if matrix.role is Role.TABLE:
        return matrix.weight_count * itemsize
    inputs = matrix.parts[0][0].shape[0 if matrix.transposed else 1]
    return matrix.weight_count + matrix.weight_count // inputs * FLOAT32.itemsize


def _value_rows(qkv: LinearParameters) -> int:
    heads, head_size = qkv.parts[-1][0].sections[-1]
    return heads * head_size
