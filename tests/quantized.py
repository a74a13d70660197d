"""Random quantized matrices, in every form that a real format is decoded to. It needs no torch."""

from collections.abc import Sequence

from shoal.checkpoint.quantized_matrix import (
    DOUBLED_FP4,
    FP8,
    INT4,
    INT8,
    Coding,
    QuantizedMatrix,
    Weight,
    cut_weight,
)
from shoal.checkpoint.tensors import BFLOAT16, FLOAT16, FLOAT32, Cut
from shoal.checkpoint.weights import RandomWeights
from shoal.models.declarations import list_parameters
from shoal.models.spec import ModelSpec
from shoal.worker.doctor.trial_weights import QuantizedForm, random_quantized

# The uneven levels of GGUF's IQ4_NL and IQ4_XS.
NONLINEAR4 = Coding(4, table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


FORMS = {
    "Q8_0": QuantizedForm(INT8, 32, FLOAT16),
    "Q4_0": QuantizedForm(INT4, 32, FLOAT16),
    "Q4_1": QuantizedForm(Coding(4), 32, FLOAT16, FLOAT16),
    "Q5_0": QuantizedForm(Coding(5, zero=16), 32, FLOAT16),
    "Q5_1": QuantizedForm(Coding(5), 32, FLOAT16, FLOAT16),
    "Q2_K": QuantizedForm(Coding(2), 16, range(16), range(16)),
    "Q3_K": QuantizedForm(Coding(3, zero=4), 16, range(-32, 32)),
    "Q4_K": QuantizedForm(Coding(4), 32, range(64), range(64)),
    "Q5_K": QuantizedForm(Coding(5), 32, range(64), range(64)),
    "Q6_K": QuantizedForm(Coding(6, zero=32), 16, range(-128, 128)),
    "IQ4_NL": QuantizedForm(NONLINEAR4, 32, FLOAT16),
    "IQ4_XS": QuantizedForm(NONLINEAR4, 32, range(-32, 32)),
    "MXFP4": QuantizedForm(DOUBLED_FP4, 32, BFLOAT16),
    "NVFP4": QuantizedForm(DOUBLED_FP4, 16, FLOAT16),
    "NVFP4, float32 scales": QuantizedForm(DOUBLED_FP4, 16, FLOAT32),
    "FP8 by channel": QuantizedForm(FP8, None, FLOAT32),
    "FP8 by block": QuantizedForm(FP8, 128, BFLOAT16),
    "INT8 by channel": QuantizedForm(INT8, None, BFLOAT16),
    "INT8 with zero points": QuantizedForm(INT8, 128, FLOAT16, FLOAT32),
    "INT4 by channel": QuantizedForm(INT4, None, FLOAT16),
    "INT4 by group": QuantizedForm(INT4, 128, BFLOAT16),
    "INT4 with zero points": QuantizedForm(Coding(4), 64, FLOAT16, FLOAT32),
    "GPTQ, act-order": QuantizedForm(INT4, 32, FLOAT16, FLOAT32, scattered=True),
    "GPTQ, 2 bits": QuantizedForm(Coding(2, zero=2), 64, FLOAT16),
    "GPTQ, 3 bits": QuantizedForm(Coding(3), 128, FLOAT16, FLOAT32),
}


def random_matrix(form: str | QuantizedForm, outputs: int, inputs: int, seed: int = 0) -> QuantizedMatrix:
    return random_quantized(FORMS[form] if isinstance(form, str) else form, outputs, inputs, seed)


class RandomQuantizedWeights(RandomWeights):
    """A model whose matrices take these forms in turn. None leaves a matrix in floats."""

    is_quantized = True

    def __init__(self, spec: ModelSpec, forms: Sequence[str | None] = (*FORMS, None)) -> None:
        super().__init__(spec)
        shapes = {name: each.shape for name, each in list_parameters(spec).items() if len(each.shape) == 2}
        self._matrices = {
            name: (form, *shape, number)
            for number, (name, shape) in enumerate(shapes.items())
            if (form := forms[number % len(forms)])
        }

    def read(self, name: str) -> Weight:
        return random_matrix(*self._matrices[name]) if name in self._matrices else super().read(name)

    def read_cut(self, name: str, cut: Cut) -> Weight:
        return cut_weight(self.read(name), cut)
