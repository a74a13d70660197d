"""The size that a model's weights will have once loaded, judged from its config alone."""

import math
import re
from collections import Counter
from dataclasses import replace
from functools import cache

from shoal.checkpoint.files import Json
from shoal.checkpoint.quantization.coverage import Coverage
from shoal.checkpoint.quantization.scheme import Scheme
from shoal.checkpoint.safetensors_file import FLOAT_DTYPES, float_type
from shoal.checkpoint.tensors import FLOAT32
from shoal.models.declarations import list_matrices, list_parameters
from shoal.models.parameters import Role
from shoal.models.spec import ModelSpec


class EstimatedWeights:
    """Implements `WeightSizes`. `quantization` has the fields of a `quantization_config`, or is empty."""

    def __init__(self, spec: ModelSpec, quantization: Json) -> None:
        floats = float_type(spec.dtype)
        schemes = _matrix_schemes(spec, Coverage(quantization)) if quantization else {}
        sizes: Counter[str] = Counter()
        self.quantized_sizes: dict[str, int] = {}
        for name, parameter in list_parameters(spec).items():
            count = math.prod(parameter.shape)
            if not (scheme := schemes.get(name)):
                sizes[floats] += count * FLOAT_DTYPES[floats].itemsize
            elif spec.names.is_transposed(name):
                sizes[scheme.format] += count * FLOAT32.itemsize  # Transposed matrices are widened.
            else:
                scheme = replace(scheme, grouping=scheme.grouping.within(parameter.shape))
                self.quantized_sizes[name] = scheme.loaded_size(count, scheme.has_zero_points)
                sizes[scheme.format] += self.quantized_sizes[name]
        self.spec, self.size, self.format = spec, sizes.total(), max(sizes, key=sizes.__getitem__)
        self.sizes_by_format, self.is_quantized = sizes, any(schemes.values())


def _matrix_schemes(spec: ModelSpec, coverage: Coverage) -> dict[str, Scheme | None]:
    """Each matrix's scheme, by the weight's name. Routers are left out, since tools leave them in floats."""
    names, schemes = spec.names, {}
    routers = f".{names.router}", f".{names.shared_gate}"
    expert_number = re.compile(rf"(?<={re.escape(names.experts)}\.)\d+")

    @cache
    def scheme_of(module: str, role: Role) -> Scheme | None:
        stored = [module]
        stored += [old + module.removeprefix(new) for old, new in names.aliases if module.startswith(new)]
        if role is not Role.TABLE:
            return None if module.endswith(routers) else coverage.of_linear(stored)
        return coverage.of_head(stored) if module == names.head else coverage.of_embedding(stored)

    for matrix in list_matrices(spec):
        for weight, _ in matrix.parts:
            # A layer's first expert stands for all, since a model may have tens of thousands of them.
            module = expert_number.sub("0", weight.name.removesuffix(".weight"))
            schemes[weight.name] = scheme_of(module, matrix.role)
    return schemes
