"""Finds the accesses of one launch whose order a card would not keep.

The interpreter runs programs one after another, each as one thread. A card runs them in any order, and shares
each among many threads. So these are faults, though the interpreter gives the expected answer:

- two programs touch one address, unless both only read it or both use atomics;
- a program reads what it has stored itself, with no `tl.debug_barrier()` in between.
"""

from typing import NamedTuple

import numpy as np

from tests.worker.kernels.triton.checkers.bounds import Extent, KernelFault

READS, STORES, UPDATES = "reads", "stores", "atomically updates"


class Access(NamedTuple):
    verb: str
    program: tuple[int, int, int]
    barriers: int  # how many the launch has passed
    extent: Extent
    addresses: np.ndarray
    size: int


def check_races(accesses):
    """`accesses` are in the order in which they ran."""
    written = {each.extent for each in accesses if each.verb != READS}
    at_risk = {
        extent
        for extent in {each.extent for each in accesses}
        if any(extent.start < other.end and other.start < extent.end for other in written)
    }
    if not (accesses := [each for each in accesses if each.extent in at_risk]):
        return
    unit = min(each.size for each in accesses)
    touched = [(each.addresses[:, None] + np.arange(0, each.size, unit)).ravel() for each in accesses]
    addresses = np.concatenate(touched)
    order = np.argsort(addresses, kind="stable")
    addresses = addresses[order]
    numbers = np.repeat(np.arange(len(accesses)), [len(each) for each in touched])[order]
    # Each address now has its accesses side by side, in the order in which they ran.
    is_repeat = addresses[1:] == addresses[:-1]
    if not is_repeat.any():
        return

    def column(values):
        return np.unique(values, axis=0, return_inverse=True)[1].ravel()[numbers]

    programs, barriers = column([each.program for each in accesses]), column([e.barriers for e in accesses])
    is_read, is_store = (
        np.array([each.verb == verb for each in accesses])[numbers] for verb in (READS, STORES)
    )
    starts = np.flatnonzero(np.concatenate([[True], ~is_repeat]))
    is_shared = np.minimum.reduceat(programs, starts) != np.maximum.reduceat(programs, starts)
    is_harmless = np.logical_and.reduceat(is_read, starts) | np.logical_and.reduceat(
        ~is_read & ~is_store, starts
    )
    for start in starts[is_shared & ~is_harmless][:1]:
        rivals = [accesses[each] for each in numbers[addresses == addresses[start]]]
        first, second = next(
            (a, b)
            for a in rivals
            for b in rivals
            if a.program != b.program and (a.verb != b.verb or a.verb == STORES)
        )
        raise KernelFault(
            f"race: program {first.program} {first.verb} {_place(first, addresses[start])},"
            f" and program {second.program} {second.verb} it"
        )
    for at in np.flatnonzero(is_repeat & is_store[:-1] & is_read[1:] & (barriers[:-1] == barriers[1:]))[:1]:
        access = accesses[numbers[at]]
        raise KernelFault(
            f"race: program {access.program} reads back {_place(access, addresses[at])} without a barrier"
        )


def check_lanes(pointers, values):
    """Of several lanes of one store that share an address, any may win."""
    if len(pointers) > 1 and not (pointers[1:] > pointers[:-1]).all():
        order = np.argsort(pointers)
        pointers, bits = pointers[order], values[order].view(f"u{values.itemsize}")
        if ((pointers[1:] == pointers[:-1]) & (bits[1:] != bits[:-1])).any():
            raise KernelFault("race: one store writes different values to one address")


def _place(access, address):
    return f"byte {address - access.extent.start:,} of {access.extent.name}"
