"""Spares Triton's interpreter work that changes no result. The time saved pays for the other checkers."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter


def install(patch):
    """`patch` is a pytest.MonkeyPatch."""
    builder = interpreter.interpreter_builder
    # The interpreter tests each integer operation for overflow, and outside debug mode drops the answer.
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    numpy_type, numpy_types = interpreter._get_np_dtype, {}

    def cached_numpy_type(dtype):
        name = dtype.scalar.name
        if name not in numpy_types:
            numpy_types[name] = numpy_type(dtype)
        return numpy_types[name]

    patch.setattr(interpreter, "_get_np_dtype", cached_numpy_type)

    # Each call of one kernel function by another patches all of `tl` again, though the launch has done so.
    patch_language = interpreter._patch_lang

    def call(function, *arguments, **keywords):
        # Triton's own functions, such as tl.sum, go through tl.core, which a launch does not patch.
        if tl.core.is_builtin(tl.core.where) and any(
            each is tl.core for each in function.fn.__globals__.values()
        ):
            patch_language(function.fn)
        return function.rewrite()(*arguments, **keywords)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call)
