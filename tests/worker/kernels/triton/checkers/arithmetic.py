"""Makes Triton's interpreter compute as a card does.

The interpreter holds bfloat16 and FP8 values as unsigned integers. Left alone, it adds and multiplies those
integers, and truncates where a card rounds. It also keeps all of float32's bits in a TF32 product, and lets a
NaN through `tl.maximum`.

Not modelled: the order of the sums within a product or a reduction, the shorter sums of Hopper's FP8 tensor
cores, the fusing of a product with a sum, and the last bits of `exp` and its like.
"""

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from shoal.worker.kernels.triton.devices import Interpreter

_FP8_NAN = 0x7F
_FP8_MAGNITUDES = np.array(
    [np.ldexp((code & 7) + 8 * (code >= 8), max(code >> 3, 1) - 10) for code in range(_FP8_NAN)], np.float32
)
_FP8_VALUES = np.concatenate([_FP8_MAGNITUDES, [np.nan], -_FP8_MAGNITUDES, [np.nan]], dtype=np.float32)


def _is_emulated(dtype):
    return dtype.scalar.name in ("bf16", "fp8e4nv")


def _rounded(values, mantissa_bits, lowest_exponent, toward_zero):
    """Rounds in float64, which holds every input exactly, so that nothing is rounded twice."""
    values = values.astype(np.float64)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, lowest_exponent) - mantissa_bits)
    return (np.trunc if toward_zero else np.rint)(values / spacing) * spacing


@np.errstate(all="ignore")
def _encoded(values, dtype, toward_zero=False):
    """`values` in `dtype`. FP8 saturates, as PTX's `cvt.satfinite` does."""
    if dtype.name == "bf16":
        bits = _rounded(values, 7, -126, toward_zero).astype(np.float32).view(np.uint32) >> 16
        return TensorHandle(bits.astype(np.uint16), dtype)
    if dtype.name == "fp8e4nv":
        magnitudes = np.minimum(np.abs(_rounded(values, 3, -6, toward_zero)), _FP8_MAGNITUDES[-1])
        codes = np.searchsorted(_FP8_MAGNITUDES, magnitudes)  # A NaN sorts last, which is also its code.
        return TensorHandle((codes | np.signbit(values) << 7).astype(np.uint8), dtype)
    return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)


def _decoded(handle):
    if not _is_emulated(handle.dtype):
        return handle.data
    if handle.dtype.scalar.name == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return _FP8_VALUES[handle.data]


class _CardBuilder(InterpreterBuilder):
    def get_bf16(self, value):
        return _encoded(np.float32([value]), tl.bfloat16)

    def cast_impl(self, src, dst_type):
        return _encoded(_decoded(src), dst_type.scalar)

    def create_fp_to_fp(self, src, dst_type, rounding_mode):
        toward_zero = rounding_mode == ir.ROUNDING_MODE.RTZ
        if _is_emulated(dst_type) or (_is_emulated(src.dtype) and not dst_type.scalar.is_fp8()):
            return _encoded(_decoded(src), dst_type.scalar, toward_zero)
        return super().create_fp_to_fp(src, dst_type, rounding_mode)

    def binary_op(self, lhs, rhs, op):
        if not _is_emulated(lhs.dtype):
            return super().binary_op(lhs, rhs, op)
        result = op(_decoded(lhs).astype(np.float64), _decoded(rhs))
        return TensorHandle(result, tl.int1) if result.dtype == bool else _encoded(result, lhs.dtype.scalar)

    def create_minnumf(self, lhs, rhs):
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs, rhs):
        return self.binary_op(lhs, rhs, np.fmax)

    def create_clampf(self, arg, lo, hi, propagate_nans):
        if propagate_nans == ir.PROPAGATE_NAN.ALL:
            return self.create_minimumf(self.create_maximumf(arg, lo), hi)
        return self.create_minnumf(self.create_maxnumf(arg, lo), hi)

    def create_fma(self, x, y, z):
        return _encoded(_decoded(x).astype(np.float64) * _decoded(y) + _decoded(z), z.dtype.scalar)

    def create_dot(self, a, b, d, input_precision, max_num_imprecise_acc):
        if a.dtype.scalar.name == "fp32" and input_precision == ir.INPUT_PRECISION.TF32:
            a, b = (_as_tf32(each) for each in (a, b))
        elif _is_emulated(a.dtype) and _is_emulated(b.dtype):
            a, b = (TensorHandle(_decoded(each), tl.float32) for each in (a, b))
            if d.dtype.scalar.name == "fp16":
                a, b = (self.cast_impl(each, tl.float16) for each in (a, b))
        return super().create_dot(a, b, d, input_precision, max_num_imprecise_acc)

    def create_atomic_rmw(self, operation, ptr, val, mask, sem, scope):
        if _is_emulated(val.dtype):
            raise NotImplementedError(f"atomics on {val.dtype} are not modelled")
        return super().create_atomic_rmw(operation, ptr, val, mask, sem, scope)


def _as_tf32(handle):
    """Tensor cores ignore the low 13 bits of a float32."""
    return TensorHandle((handle.data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32), tl.float32)


def _element_by_element(shortcut, general):
    """The interpreter's shortcuts hand a reduction to numpy, which would see integers."""

    def apply(operation, inputs):
        is_emulated = any(_is_emulated(each.dtype) for each in inputs)
        if is_emulated and getattr(operation, "reverse", False):
            raise NotImplementedError("a reversed scan in bfloat16 is not modelled")
        return (general if is_emulated else shortcut)(operation, inputs)

    return apply


def install(patch):
    """`patch` is a pytest.MonkeyPatch."""
    patch.setattr(interpreter.interpreter_builder, "__class__", _CardBuilder)
    patch.setattr(
        ReduceOps, "apply_impl", _element_by_element(ReduceOps.apply_impl, ReduceOps.generic_reduce)
    )
    patch.setattr(ScanOps, "apply_impl", _element_by_element(ScanOps.apply_impl, ScanOps.generic_scan))
    convert = interpreter._implicit_cvt

    def convert_argument(argument):
        """A float argument is a float32. As a Python float, it would take the other operand's type."""
        if isinstance(argument, float):
            return tl.tensor(interpreter.interpreter_builder.get_fp32(argument), tl.float32)
        return convert(argument)

    patch.setattr(interpreter, "_implicit_cvt", convert_argument)
    patch.setattr(Interpreter, "has_bfloat16", True)
