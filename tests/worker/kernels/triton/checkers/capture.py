"""A model of a CUDA graph: it keeps the calls made during its capture, with the addresses that they had."""

import weakref
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class CudaFault(AssertionError):
    pass


class _Address(NamedTuple):
    """A tensor as a graph holds it, which keeps no memory alive."""

    storage: weakref.ref
    dtype: torch.dtype
    layout: tuple

    @classmethod
    def of(cls, tensor):
        layout = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        return cls(weakref.ref(tensor.untyped_storage()), tensor.dtype, layout)

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Capture(TorchDispatchMode):
    """While it is entered, torch's operations are recorded, and change no tensor that was made before."""

    def __init__(self, place):
        super().__init__()
        self._place, self._calls, self._storages, self._pool = place, [], {}, []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        given = _tensors((arguments, keywords))
        self._refuse_what_needs_the_host(operation, given)
        if operation.is_view:
            return operation(*arguments, **keywords)
        if operation._schema.is_mutable:
            self.add(operation, arguments, keywords)
            outputs = [keywords[each.name] for each in operation._schema.arguments if each.is_out]
            return tuple(outputs) if len(outputs) > 1 else (outputs or arguments)[0]
        result = operation(*arguments, **keywords)
        self._pool += (made := _tensors(result))
        if "empty" not in operation.__name__:
            self.add(_run_into, (made, operation, arguments, keywords), {})
        return result

    def _refuse_what_needs_the_host(self, operation, given):
        if operation is torch.ops.aten.index.Tensor:
            waits = any(each.dtype == torch.bool for each in given[1:])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if waits:
            raise CudaFault(f"{operation} waits for the device during a capture")
        from_host = operation is torch.ops.aten.lift_fresh.default
        if any(each.dim() and (from_host or each.device != self._place) for each in given):
            raise CudaFault(f"{operation} brings values from the host during a capture")

    def add(self, function, arguments, keywords):
        with _disable_current_modes():
            for each in _tensors((arguments, keywords)):
                if each.dim() == 0 and each._base is None:  # a number that torch has wrapped
                    self._pool.append(each)
                self._storages[weakref.ref(each.untyped_storage())] = tuple(each.shape)
            if self._place.type != "meta":
                self._calls.append(
                    (function, pytree.tree_map_only(torch.Tensor, _Address.of, (arguments, keywords)))
                )

    def replay(self):
        for storage, shape in self._storages.items():
            if storage() is None:
                raise CudaFault(f"a graph uses a tensor of shape {shape}, which was freed after its capture")
        for function, recorded in self._calls:
            arguments, keywords = pytree.tree_map_only(
                _Address, _Address.tensor, recorded, is_leaf=lambda each: isinstance(each, _Address)
            )
            function(*arguments, **keywords)


def _run_into(outputs, operation, arguments, keywords):
    for output, result in zip(outputs, _tensors(operation(*arguments, **keywords)), strict=True):
        output.copy_(result)


def _tensors(tree):
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]
