"""Ways to make native code: an instruction from LLVM IR, a kernel, and the cached entry point."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from shoal.worker.kernels.cpu.native.disk_cache import load_or_compile

F = TypeVar("F", bound=Callable[..., Any])

# Kernels only touch memory that Python owns, so they need no reference counts and raise nothing.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes emit(builder, *values) callable from kernels, whose arguments are cast to these Numba types."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if value is None else value

        def declare(*_: Any) -> Any:
            return result(*parameters), generate

        # Numba reads the parameters' names from here; the builder's place is its typing context's.
        declare.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        declare.__name__ = emit.__name__
        return cast(Callable[..., Any], intrinsic(declare))

    return decorate


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Calls an LLVM intrinsic, or a function of the C library."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Hides how a value was made. LLVM would rewrite the loop around it, and run out of registers."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


def fence(builder: ir.IRBuilder) -> None:
    """Stops LLVM from loading the next input's operands so early that it runs out of registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)


def kernel(function: F) -> F:
    """A function that only other kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: F) -> F:
    """A kernel that only passes calls on. Numba would otherwise optimise all of its callees again."""
    return cast(F, numba.njit(inline="always", **_OPTIONS)(function))


def entry_point(function: F, signature: Any) -> F:
    """Compiles a function for Python to call without the GIL, or loads it from the disk."""
    compiled = load_or_compile(lambda: numba.njit(nogil=True, **_OPTIONS)(function), signature)
    compiled.disable_compile()
    return cast(F, compiled)
