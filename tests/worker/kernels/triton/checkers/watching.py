"""Passes every load, store and atomic of Triton's interpreter through the checks of bounds and of races."""

import inspect

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.worker.kernels.triton.checkers.bounds import (
    KernelFault,
    LaunchBounds,
    PublishedAddresses,
    untagged,
)
from tests.worker.kernels.triton.checkers.races import (
    READS,
    STORES,
    UPDATES,
    Access,
    check_lanes,
    check_races,
)

_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)  # along each axis of a grid


class Watcher:
    """`launched` holds the Python function of each kernel that has run under the checks."""

    def __init__(self):
        self.launched = set()
        self._published, self._builder = PublishedAddresses(), interpreter.interpreter_builder
        self._bounds, self._accesses, self._barriers, self._names = None, [], 0, {}

    def install(self, patch):
        """`patch` is a pytest.MonkeyPatch."""

        def wrap(owner, name, wrapper):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *arguments, **more: wrapper(original, *arguments, **more))

        def wrap_builder(name, wrapper):
            """Undoing `setattr` would leave the instance a bound method of a class that it no longer has."""
            original = getattr(self._builder, name)
            patch.setitem(vars(self._builder), name, lambda *each, **more: wrapper(original, *each, **more))

        patch.setattr(triton.knobs.compilation, "front_end_debugging", True)  # Faults keep their tracebacks.
        patch.setattr(torch.Tensor, "data_ptr", lambda tensor: self._published.publish(tensor), raising=False)
        wrap(interpreter.InterpretedFunction, "run", self._launch)
        wrap(interpreter, "_implicit_cvt", self._convert_argument)
        wrap(TensorHandle, "set_attr", _check_hint)
        # The tensors are on the host already. Copies of them would lose their names.
        patch.setattr(interpreter.GridExecutor, "_init_args_hst", lambda _, *arguments: arguments)
        patch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
        wrap_builder("create_masked_load", self._load)
        wrap_builder("create_masked_store", self._store)
        wrap_builder("create_atomic_rmw", self._update)
        wrap_builder("create_atomic_cas", self._swap)
        wrap_builder("create_int_to_ptr", self._to_pointer)
        wrap_builder("create_barrier", self._barrier)

    def _launch(self, run, function, *arguments, grid, warmup, **keywords):
        if warmup:
            return
        if not callable(grid) and any(size > most for size, most in zip(grid, _MOST_PROGRAMS, strict=False)):
            raise KernelFault(f"{function.__name__}: no card takes a grid of {grid}")
        # A tensor that is passed twice needs two objects, to have two names.
        arguments = [each.detach() if isinstance(each, torch.Tensor) else each for each in arguments]
        named = dict(zip(inspect.signature(function.fn).parameters, arguments, strict=False)) | keywords
        self._names = {id(value): name for name, value in named.items()}
        self._bounds, self._accesses = LaunchBounds(self._published), []
        try:
            run(function, *arguments, grid=grid, warmup=warmup, **keywords)
            check_races(self._accesses)
        except KernelFault as fault:
            fault.args = (f"{function.__name__}: {fault}",)
            raise
        finally:
            self._accesses = []
        self.launched.add(function.fn)
        return

    def _convert_argument(self, convert, argument):
        if not isinstance(argument, torch.Tensor):
            return convert(argument)
        address = self._bounds.tag_argument(self._names.get(id(argument), "a tuple's member"), argument)
        pointer = tl.str_to_ty(triton.runtime.jit.mangle_type(_Typed(argument.dtype)), None)
        return tl.tensor(TensorHandle(np.array([address], np.uint64), pointer), pointer)

    def _to_pointer(self, convert, integers, pointer_type):
        converted = convert(integers, pointer_type)
        return TensorHandle(self._bounds.tag_loaded(converted.data), converted.dtype)

    def _barrier(self, _):
        self._barriers += 1

    def _load(self, load, pointers, mask, *more, **keywords):
        return load(self._checked(READS, pointers, mask.data), mask, *more, **keywords)

    def _store(self, store, pointers, values, mask, *more):
        plain, chosen = self._checked(STORES, pointers, mask.data), mask.data.astype(bool, copy=False)
        check_lanes(plain.data[chosen], values.data.reshape(chosen.shape)[chosen])
        return store(plain, values, mask, *more)

    def _update(self, update, operation, pointers, values, mask, *more):
        return update(operation, self._checked(UPDATES, pointers, mask.data), values, mask, *more)

    def _swap(self, swap, pointers, *more):
        return swap(self._checked(UPDATES, pointers, np.ones(pointers.data.shape, bool)), *more)

    def _checked(self, verb, pointers, mask):
        """The pointers without their tags."""
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        for extent, addresses in self._bounds.check(verb, pointers.data[mask.astype(bool, copy=False)], size):
            self._accesses.append(
                Access(verb, self._builder.grid_idx, self._barriers, extent, addresses, size)
            )
        return TensorHandle(untagged(pointers.data), pointers.dtype)


class _Typed:
    """Triton asks a tensor for its address to name its type, and an argument's address is not published."""

    def __init__(self, dtype):
        self.dtype = dtype

    def data_ptr(self):
        return 0


def _check_hint(set_attribute, handle, name, values):
    """The compiler believes `tl.multiple_of`, and a card faults on a wide load that is not aligned."""
    if name == "tt.divisibility" and handle.data.size == 1 and handle.data.item() % values[0]:
        raise KernelFault(f"misaligned: tl.multiple_of is given a value that is no multiple of {values[0]}")
    set_attribute(handle, name, values)
