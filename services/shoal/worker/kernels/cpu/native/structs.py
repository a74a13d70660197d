"""Structs: typed values that Python builds, and that kernels read and write through a pointer.

    class Scale(Struct):
        values: Floats
        count: int

A field is an `int`, a `bool`, a `float`, a pointer (`Floats`, `Ints`), or another struct. Python gives a
pointer as a numpy array, which the struct keeps alive. In a kernel, a pointer that was None is false, and
`struct[i]` is the i-th of several structs that lie side by side.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self, dataclass_transform, get_args

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from shoal.worker.kernels.cpu.native.vectors import I64, float_pointer, int_pointer

Floats = Annotated[Any, float_pointer]
Ints = Annotated[Any, int_pointer]
Address = Annotated[Any, types.int64]  # of memory that kernels count in bytes


class _StructType(types.Type):  # type: ignore[misc]
    """In memory, every field takes one 64-bit word."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        super().__init__(name)
        self.members = members


@dataclass_transform(kw_only_default=True)
class Struct:
    numba_type: ClassVar[_StructType]
    dtype: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls) -> None:
        declared: Any = dataclass(kw_only=True, eq=False)(cls)
        members = {each.name: _numba_type(each.type) for each in fields(declared)}
        cls.numba_type = _StructType(cls.__name__, members)
        cls.dtype = np.dtype(
            [(name, "f8" if kind == types.float64 else "i8") for name, kind in members.items()]
        )

    @cached_property
    def memory(self) -> np.ndarray[Any, Any]:
        """An array of one, which is what kernels see. Python changes no field after this is made."""
        return np.array([tuple(_word(getattr(self, name)) for name in self.numba_type.members)], self.dtype)

    def __getitem__(self, index: int) -> Self:
        raise TypeError("only a kernel can index a struct")


def side_by_side(structs: Sequence[Struct]) -> Any:
    """Copies of the structs, for a field that kernels index. The originals must stay alive too."""
    return np.concatenate([each.memory for each in structs])


def address(array: np.ndarray[Any, Any] | None) -> int:
    return 0 if array is None else int(array.ctypes.data)


def _numba_type(annotation: Any) -> Any:
    if annotation in (int, bool, float):
        return types.float64 if annotation is float else types.int64
    return get_args(annotation)[1] if get_args(annotation) else annotation.numba_type


def _word(value: Any) -> Any:
    value = value.memory if isinstance(value, Struct) else value
    return address(value) if value is None or isinstance(value, np.ndarray) else value


register_model(_StructType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64.as_pointer()))


@infer_getattr
class _MemberTypes(AttributeTemplate):  # type: ignore[misc]
    key = _StructType

    def generic_resolve(self, kind: _StructType, name: str) -> Any:
        return kind.members.get(name)


def _member(context: Any, builder: ir.IRBuilder, kind: _StructType, struct: ir.Value, name: str) -> ir.Value:
    word = builder.gep(struct, [I64(list(kind.members).index(name))])
    return builder.bitcast(word, context.get_value_type(kind.members[name]).as_pointer())


def _set_member(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, name: str) -> None:
    kind, given = signature.args
    value = context.cast(builder, values[1], given, kind.members[name])
    builder.store(value, _member(context, builder, kind, values[0], name))


lower_getattr_generic(_StructType)(
    lambda context, builder, *rest: builder.load(_member(context, builder, *rest))
)
lower_setattr_generic(_StructType)(_set_member)
type_callable(operator.getitem)(
    lambda _: lambda struct, index: struct if isinstance(struct, _StructType) else None
)
lower_builtin(operator.getitem, _StructType, types.Integer)(
    lambda context, builder, signature, values: builder.gep(
        values[0],
        [builder.mul(builder.sext(values[1], I64), I64(len(signature.args[0].members)))],
    )
)
type_callable(bool)(lambda _: lambda value: types.boolean if isinstance(value, types.CPointer) else None)
lower_builtin(bool, types.CPointer)(
    lambda context, builder, signature, values: builder.icmp_unsigned("!=", values[0], values[0].type(None))
)
