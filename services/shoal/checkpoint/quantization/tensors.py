"""Finds the stored tensors that together make up each quantized matrix."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shoal.checkpoint.encoded_tensor import EncodedTensor
from shoal.checkpoint.files import faults_in
from shoal.checkpoint.quantization.config import find_schemes
from shoal.checkpoint.quantization.integers import Awq, Gptq
from shoal.checkpoint.quantization.scheme import Scheme, SourcePicker
from shoal.checkpoint.quantized_matrix import Weight
from shoal.checkpoint.safetensors_file import FLOAT_DTYPES, StoredTensor
from shoal.checkpoint.tensors import Tensor, widen
from shoal.models.declarations import list_parameters
from shoal.models.parameters import Shape
from shoal.models.spec import ModelSpec

_CODE_SUFFIXES = ("qweight", "weight_packed", "weight")
# These say how a tool would round activations and the KV cache. Shoal chooses its own precision for both.
_NOT_APPLIED = {
    *("act_scale", "activation_scale", "input_global_scale", "input_scale", "input_scale_ub"),
    *("input_zero_point", "output_scale", "output_zero_point"),
    *("k_bias", "k_scale", "kv_scale", "v_bias", "v_scale"),
}


def combine_quantized(
    folder: Path, stored: dict[str, StoredTensor], spec: ModelSpec
) -> dict[str, StoredTensor | EncodedTensor]:
    """The same tensors, and each quantized matrix as one more, under the name of its unquantized weight.

    Only headers are read. Matrices that the model does not use, such as a vision tower's, are left alone.
    """
    names, shapes = spec.names, {name: each.shape for name, each in list_parameters(spec).items()}
    shapes.setdefault(f"{names.head}.weight", shapes[f"{names.embedding}.weight"])
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        # A companion is a tensor of the module, or of a module directly within it.
        for module in {name.rsplit(".", 1)[0], name.rsplit(".", 2)[0]}:
            is_matrix = len(shapes.get(names.canonical(f"{module}.weight"), ())) == 2
            if is_matrix and (name == f"{module}.weight" or names.canonical(name) not in shapes):
                modules[module][name[len(module) + 1 :]] = tensor

    combined: dict[str, StoredTensor | EncodedTensor] = dict(stored)
    quantized = {module: each for module, each in modules.items() if _find_codes(each) or _has_scales(each)}
    schemes = find_schemes(folder) if quantized else ()
    for module, tensors in quantized.items():
        name = names.canonical(f"{module}.weight")
        transposed = names.is_transposed(name)
        with faults_in(folder):
            if schemes:
                combined[f"{module}.weight"] = _encoded(module, tensors, schemes, shapes[name], transposed)
            elif codes := _find_codes(tensors):
                raise ValueError(f"{codes.name} is {codes.dtype}, and no quantization_config describes it")
    return combined


def _has_scales(tensors: Mapping[str, StoredTensor]) -> bool:
    return any("scale" in suffix for suffix in tensors.keys() - _NOT_APPLIED)


def _find_codes(tensors: Mapping[str, StoredTensor]) -> StoredTensor | None:
    found = (tensors[suffix] for suffix in _CODE_SUFFIXES if suffix in tensors)
    return next((each for each in found if each.dtype not in FLOAT_DTYPES), None)


def _encoded(
    module: str,
    tensors: Mapping[str, StoredTensor],
    schemes: Sequence[Scheme],
    shape: Shape,
    transposed: bool,
) -> EncodedTensor:
    matrix_shape = shape[::-1] if transposed else shape
    scheme, picker = _fitting_scheme(module, tensors, schemes, matrix_shape)
    if transposed and not isinstance(scheme, Gptq | Awq):  # Other formats do not say which way theirs lie.
        raise ValueError(f"{module} is a transposed matrix, and {scheme.label} is not supported for those")
    picker.pick("bias", FLOAT_DTYPES, matrix_shape[:1], required=False)  # one that the model has no place for
    if unknown := sorted(tensors.keys() - picker.picked.keys() - _NOT_APPLIED):
        raise ValueError(f"the tensor {module}.{unknown[0]} is not supported in a matrix of {scheme.label}")
    sources = tuple(picker.picked.values())
    contents = ", ".join(f"{suffix} {each.dtype}" for suffix, each in picker.picked.items())
    weights, has_zero_points = math.prod(shape), any("zero" in suffix for suffix in picker.picked)
    return EncodedTensor(
        name=module,
        dtype=f"{scheme.label} in {scheme.bits} bits by {list(scheme.grouping)}: {contents}",
        format=scheme.format,
        shape=shape,
        sources=sources,
        decode=_Decoder(scheme, tuple(picker.picked), matrix_shape, transposed),
        loaded_size=weights * 4 if transposed else scheme.loaded_size(weights, has_zero_points),
    )


def _fitting_scheme(
    module: str, tensors: Mapping[str, StoredTensor], schemes: Sequence[Scheme], shape: Shape
) -> tuple[Scheme, SourcePicker]:
    """The scheme that the tensors' types and shapes fit. If none does, the error is that of the nearest."""
    fits, misfits = [], []
    for each in schemes:
        scheme, picker = replace(each, grouping=each.grouping.within(shape)), SourcePicker(module, tensors)
        try:
            scheme.pick(picker, shape)
            fits.append((scheme, picker))
        except ValueError as error:
            misfits.append((len(picker.picked), error))
    if not fits:
        raise max(misfits, key=lambda misfit: misfit[0])[1]
    if len({(scheme.label, scheme.grouping) for scheme, _ in fits}) > 1:
        raise ValueError(f"the tensors of {module} fit more than one of the config's schemes")
    # Codes that have a byte each fit schemes of any width, and mean the same in each that holds them.
    return max(fits, key=lambda fit: fit[0].bits)


@dataclass(frozen=True)
class _Decoder:
    scheme: Scheme
    suffixes: tuple[str, ...]
    shape: Shape
    transposed: bool  # A quantized matrix cannot be transposed, so these are widened.

    def __call__(self, *sources: Tensor) -> Weight:
        values = dict(zip(self.suffixes, sources, strict=True))
        # Old GPTQ files give every matrix a bias of zeros, whether the model has biases or not.
        if "bias" in values and widen(values["bias"]).any():
            raise ValueError("has a bias that is not all zeros, but the config gives it none")
        matrix = self.scheme.decode(values, self.shape)
        return matrix.dequantize().T.copy() if self.transposed else matrix
