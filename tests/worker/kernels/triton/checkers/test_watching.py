"""Each check of bounds and races can fail, and lets the nearest sound kernel pass."""

import os

import pytest
import torch
import triton.language as tl

from shoal.worker.kernels.triton.jit import kernel
from tests.worker.kernels.triton.checkers.bounds import KernelFault

pytestmark = pytest.mark.skipif(os.environ["TEST_DEVICE"] != "cpu", reason="they check the interpreter")


@kernel
def _touch(x, first: int, count: int, HOW: tl.constexpr):
    lanes = tl.arange(0, 16)
    _access(x + first + lanes, lanes < count, HOW)


@kernel
def _access(at, inside, HOW: tl.constexpr):
    if HOW == "reads":
        tl.load(at, inside)
    elif HOW == "stores":
        tl.store(at, 1, inside)
    else:
        tl.atomic_add(at, 1, inside)


@kernel
def _touch_by_address(addresses, count: int):
    lanes = tl.arange(0, 16)
    tl.store(tl.multiple_of(tl.load(addresses).to(tl.pointer_type(tl.int32)), 16) + lanes, 1, lanes < count)


@kernel
def _read_either(first, second, count: int):
    lanes = tl.arange(0, 16)
    tl.load(tl.where(lanes % 2 == 0, first, second) + lanes // 2, lanes // 2 < count)


@kernel
def _meet(first, second, FIRST: tl.constexpr, SECOND: tl.constexpr):
    if tl.program_id(1) == 0:
        _access(first, None, FIRST)
    else:
        _access(second, None, SECOND)


@kernel
def _reverse(x, BARRIER: tl.constexpr):
    lanes = tl.arange(0, 16)
    tl.store(x + lanes, lanes)
    if BARRIER:
        tl.debug_barrier()
    tl.load(x + 15 - lanes)


@kernel
def _scatter(x, step: int):
    tl.store(x + tl.arange(0, 16) // 2, tl.arange(0, 16) * step)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


VERBS = ["reads", "stores", "atomically updates"]


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(("first", "count", "byte"), [(0, 11, 40), (-1, 3, -4)])
def test_an_access_just_outside_a_view_is_stopped_before_it_happens(verb, first, count, byte):
    whole = integers(30)
    with pytest.raises(KernelFault, match=f"_touch: out of bounds: {verb} byte {byte} of `x`, of 40 bytes"):
        _touch[(1,)](whole[10:20], first, count, verb)
    assert not whole.any()
    _touch[(1,)](whole[10:20], 0, 10, verb)
    assert whole.sum() == (0 if verb == "reads" else 10)


def test_the_gaps_between_the_rows_of_a_view_are_out_of_bounds():
    columns = integers(3, 8)[:, 2:6]
    _touch[(1,)](columns, 8, 4, "reads")
    with pytest.raises(KernelFault, match="out of bounds: reads byte 48 of `x`"):
        _touch[(1,)](columns, 8, 5, "reads")


def test_a_pointer_that_strays_into_another_argument_is_out_of_bounds():
    first, second = integers(12).split([4, 8])
    _read_either[(1,)](first, second, 4)
    with pytest.raises(KernelFault, match="out of bounds: reads byte 16 of `first`"):
        _read_either[(1,)](first, second, 5)


def test_an_address_from_memory_has_the_bounds_and_the_life_of_its_tensor():
    slab = integers(32)
    addresses = torch.tensor([slab[:8].data_ptr(), slab[8:].data_ptr()])
    _touch_by_address[(1,)](addresses, 8)
    with pytest.raises(KernelFault, match=r"out of bounds: stores byte 32 of a tensor of shape \(8,\)"):
        _touch_by_address[(1,)](addresses, 9)
    with pytest.raises(KernelFault, match=r"misaligned: tl\.multiple_of"):
        _touch_by_address[(1,)](addresses + 4, 1)
    del slab
    with pytest.raises(KernelFault, match="in no living tensor"):
        _touch_by_address[(1,)](addresses, 8)


@pytest.mark.parametrize("first", VERBS)
@pytest.mark.parametrize("second", VERBS)
def test_two_programs_may_share_an_address_only_to_read_it_or_with_atomics(first, second):
    x = integers(2)
    _meet[(1, 2)](x[:1], x[1:], first, second)
    if first == second != "stores":
        _meet[(1, 2)](x, x, first, second)
        return
    with pytest.raises(KernelFault, match=rf"race: program \(0, 0, 0\) {first} .* \(0, 1, 0\) {second} it"):
        _meet[(1, 2)](x, x, first, second)


def test_accesses_of_different_widths_race_where_they_overlap():
    x = integers(1)
    with pytest.raises(KernelFault, match=r"race: .* byte 3 of `first`"):
        _meet[(1, 2)](x, x.view(torch.int8)[3:], "reads", "stores")


def test_a_program_needs_a_barrier_to_read_what_it_has_stored():
    _reverse[(1,)](integers(16), True)
    with pytest.raises(KernelFault, match="reads back byte 0 of `x` without a barrier"):
        _reverse[(1,)](integers(16), False)


def test_the_lanes_of_a_store_may_share_an_address_only_with_one_value():
    _scatter[(1,)](integers(8), 0)
    with pytest.raises(KernelFault, match="different values to one address"):
        _scatter[(1,)](integers(8), 1)


def test_a_grid_that_no_card_takes_is_refused():
    with pytest.raises(KernelFault, match=r"no card takes a grid of \(1, 65536\)"):
        _touch[(1, 65536)](integers(1), 0, 0, "reads")
