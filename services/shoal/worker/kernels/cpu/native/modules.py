"""Compiles functions that are written wholly in LLVM IR. Kernels call them by their addresses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shoal.worker.kernels.cpu.native.disk_cache import load_or_make
from shoal.worker.kernels.cpu.native.host import CPU_FEATURES, CPU_NAME
from shoal.worker.kernels.cpu.native.jit import instruction
from shoal.worker.kernels.cpu.native.vectors import I64, float_pointer, int_pointer

_engines: list[binding.ExecutionEngine] = []  # An engine owns its machine code, so none is ever dropped.


class NativeModule:
    """`emit` fills the module in, unless the disk has its code. `key` is all that the code depends on."""

    def __init__(self, key: str, emit: Callable[[ir.Module], None]) -> None:
        code = load_or_make(key, lambda: _compile(emit))
        # llvmlite's memory manager keeps the code beside its constants. LLVM's own maps them separately, and
        # aborts the process if they land more than 2 GB apart.
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(), use_lmm=True)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        _engines.append(self._engine)

    def address(self, function: str) -> int:
        """0 if the module has no such function."""
        return int(self._engine.get_function_address(function))


@contextmanager
def define_function(module: ir.Module, name: str, *parameters: ir.Type) -> Iterator[ir.IRBuilder]:
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    yield builder
    builder.ret_void()


@intrinsic  # type: ignore[untyped-decorator]
def call_native(_: Any, function: Any, arguments: Any) -> Any:
    """In a kernel, calls the function at an address with a tuple of integers and addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@instruction(types.int64, float_pointer)
def address_of(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, I64)


@instruction(types.int64, int_pointer)
def address_of_ints(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, I64)


def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, reloc="pic", codemodel="small", jit=True)


def _compile(emit: Callable[[ir.Module], None]) -> bytes:
    machine, module = _machine(), ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    emit(module)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    # The IR is already in the order that it should run in. Only its variables must move to registers.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(parsed))
