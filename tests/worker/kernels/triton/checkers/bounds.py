"""Stops a kernel in the interpreter before it touches memory outside the tensor that its pointer came from.

An address needs only 48 bits. The bits above them carry the number of the pointer's tensor through all
arithmetic, so a stray access is caught even where it lands in another tensor. An address that a kernel loads
from memory belongs to the tensor whose `data_ptr()` gave it.
"""

import weakref
from typing import NamedTuple

import numpy as np
import torch

_ADDRESS_BITS = 48
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1
_address_of = torch.Tensor.data_ptr


class KernelFault(AssertionError):
    pass


class Extent(NamedTuple):
    """The bytes of one tensor."""

    name: str
    start: int
    end: int
    gaps: tuple[tuple[int, int], ...] = ()  # for a view that skips bytes: (stride, length), widest first

    @classmethod
    def of(cls, name, tensor):
        start, size = _address_of(tensor), tensor.itemsize
        axes = [(stride * size, length) for stride, length in zip(tensor.stride(), tensor.shape, strict=True)]
        axes = sorted((each for each in axes if each[0] and each[1] > 1), reverse=True)
        span = size + sum(stride * (length - 1) for stride, length in axes) if tensor.numel() else 0
        has_gaps = span > size * tensor.numel()
        return cls(name, start, start + span, (*axes, (1, size)) if has_gaps else ())

    def holds(self, addresses, size):
        """For each address, whether `size` bytes from there are the tensor's."""
        inside = (addresses >= self.start) & (addresses + size <= self.end)
        offsets = addresses - self.start
        for stride, length in self.gaps:
            index, offsets = np.divmod(offsets, stride)
            inside &= index < length
        return inside


_NOWHERE = Extent("an address that is in no living tensor", 0, 0)


class PublishedAddresses:
    """The tensors whose addresses the host has asked for, and so may have put in a table for a kernel."""

    def __init__(self):
        self._by_start = {}

    def publish(self, tensor):
        """Stands in for `Tensor.data_ptr`."""
        address = _address_of(tensor)
        if address and tensor.is_cpu:
            extent = Extent.of(f"a tensor of shape {tuple(tensor.shape)}, reached by its address", tensor)
            if address not in self._by_start or self._by_start[address][0].end < extent.end:
                # The storage outlives a temporary view. Its end takes the address out of the table.
                forget = weakref.ref(tensor.untyped_storage(), lambda _: self._by_start.pop(address, None))
                self._by_start[address] = extent, forget
        return address

    def find(self, address):
        if address in self._by_start:
            return self._by_start[address][0]
        around = (each for each, _ in list(self._by_start.values()) if each.start <= address < each.end)
        return next(around, _NOWHERE)


class LaunchBounds:
    """The tensors of one launch."""

    def __init__(self, published):
        self._published, self._extents, self._numbers = published, [_NOWHERE], {_NOWHERE: 0}

    def tag_argument(self, name, tensor):
        return self._tag(Extent.of(f"`{name}`", tensor)) | _address_of(tensor)

    def tag_loaded(self, addresses):
        """An integer that was a pointer keeps its tag."""
        distinct, places = np.unique(addresses, return_inverse=True)
        tagged = [
            each if each >> _ADDRESS_BITS else each | self._tag(self._published.find(each))
            for each in distinct.tolist()
        ]
        return np.array(tagged, np.uint64)[places].reshape(addresses.shape)

    def check(self, verb, pointers, size):
        """Gives each tensor that the pointers belong to, with its plain addresses."""
        if not len(pointers):
            return []
        lowest, highest = int(pointers.min()), int(pointers.max())
        number = lowest >> _ADDRESS_BITS
        if number != highest >> _ADDRESS_BITS:
            is_first = pointers >> _ADDRESS_BITS == number
            return self.check(verb, pointers[is_first], size) + self.check(verb, pointers[~is_first], size)
        extent = self._extents[number] if number < len(self._extents) else _NOWHERE
        addresses = untagged(pointers).view(np.int64)
        is_plainly_inside = (
            extent.start <= lowest & _ADDRESS_MASK <= highest & _ADDRESS_MASK <= extent.end - size
        )
        if (extent.gaps or not is_plainly_inside) and not (inside := extent.holds(addresses, size)).all():
            offset, length = int(addresses[~inside][0]) - extent.start, extent.end - extent.start
            raise KernelFault(f"out of bounds: {verb} byte {offset:,} of {extent.name}, of {length:,} bytes")
        if lowest % size:
            raise KernelFault(f"misaligned: {verb} {size} bytes at an address in {extent.name}")
        return [(extent, addresses)]

    def _tag(self, extent):
        if extent not in self._numbers:
            self._numbers[extent] = len(self._extents)
            self._extents.append(extent)
        return self._numbers[extent] << _ADDRESS_BITS


def untagged(pointers):
    return pointers & np.uint64(_ADDRESS_MASK)
