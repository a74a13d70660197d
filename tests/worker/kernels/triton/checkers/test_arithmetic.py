"""The patched interpreter against torch's own bfloat16 and FP8. On a card, these tests check the model."""

import pytest
import torch
import triton.language as tl

from shoal.worker.kernels.triton.jit import kernel

FP8 = torch.float8_e4m3fn
SIZE = tl.constexpr(1024)


@kernel
def _copy(x, out):
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + at, tl.load(x + at))


@kernel
def _combine(x, y, out, factor: float, WHAT: tl.constexpr):
    at = tl.arange(0, SIZE)
    a, b = tl.load(x + at), tl.load(y + at)
    if WHAT == "sum":
        result = a + b
    elif WHAT == "product and difference":
        result = (a - b) * b
    elif WHAT == "constant":
        result = -a * 1.5
    elif WHAT == "argument":
        result = a * factor
    elif WHAT == "comparison":
        result = tl.where((a < b) & (b < 1), a, tl.abs(b))
    elif WHAT == "maximum":
        result = tl.maximum(a, b)
    else:
        result = tl.reshape(
            tl.broadcast_to(tl.sum(tl.reshape(a, SIZE // 2, 2), 1)[:, None], SIZE // 2, 2), SIZE
        )
    tl.store(out + at, result)


@kernel
def _multiply(x, y, out, PRECISION: tl.constexpr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(y + at), input_precision=PRECISION))


@pytest.fixture
def skip_without(place):
    def skip(*dtypes):
        if FP8 in dtypes and place != "cpu" and torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("this card has no FP8")

    return skip


def cast(values, dtype, place):
    out = torch.empty(len(values), dtype=dtype, device=place)
    _copy[(len(values) // SIZE.value,)](values.to(place), out)
    return out.cpu()


def assert_identical(found, expected):
    found, expected = found.cpu().double(), expected.double()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert (found.signbit() == expected.signbit())[~expected.isnan()].all()


def every_bfloat16():
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_a_float32_rounds_to_nearest_even_and_fp8_saturates(place, skip_without, dtype, low_bits):
    """These are all the values of either type, all the ties between them, and the ties' neighbours."""
    skip_without(dtype)
    values = (every_bfloat16().float().view(torch.int32) | low_bits).view(torch.float32)
    expected = (values.clamp(-448, 448) if dtype == FP8 else values).to(dtype)
    assert_identical(cast(values, dtype, place), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_fp8_widens_exactly(place, skip_without, dtype):
    skip_without(FP8)
    values = torch.arange(SIZE.value).to(torch.uint8).view(FP8)
    assert_identical(cast(values, dtype, place), values.to(dtype))


def test_bfloat16_converts_to_and_from_other_types(place):
    assert_identical(cast(every_bfloat16(), torch.float16, place), every_bfloat16().half())
    integers = torch.arange(-512, 512, dtype=torch.int32) * 3
    assert_identical(cast(integers, torch.bfloat16, place), integers.bfloat16())
    assert_identical(cast(integers.bfloat16(), torch.int32, place), integers.bfloat16().int())


COMBINATIONS = {
    "sum": lambda a, b: a + b,
    "product and difference": lambda a, b: (a - b) * b,
    "constant": lambda a, b: -a * 1.5,
    "argument": lambda a, b: a.float() * 0.3,
    "comparison": lambda a, b: torch.where((a < b) & (b < 1), a, b.abs()),
    "maximum": torch.fmax,
    "reduction": lambda a, b: (a[::2] + a[1::2]).repeat_interleave(2),
}


@pytest.mark.parametrize("what", COMBINATIONS)
def test_each_operation_on_bfloat16_rounds_once(place, what):
    a, b = torch.randn(2, SIZE.value, generator=torch.Generator().manual_seed(0)).bfloat16()
    a[5] = torch.nan
    out = torch.empty(SIZE.value, device=place)
    _combine[(1,)](a.to(place), b.to(place), out, 0.3, what)
    assert_identical(out, COMBINATIONS[what](a, b))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_a_product_sums_in_float32(place, skip_without, dtype):
    """Small integers make every sum exact in any order, and many too large for bfloat16 to hold."""
    skip_without(dtype)
    a, b = torch.randint(-8, 16, (2, 32, 32), generator=torch.Generator().manual_seed(0)).float()
    out = torch.empty(32, 32, device=place)
    _multiply[(1,)](a.to(place, dtype), b.to(place, dtype), out, None)
    assert_identical(out, a @ b)


@pytest.mark.parametrize(("precision", "expected"), [("tf32", 1), ("ieee", 1 + 2**-12)])
def test_a_product_of_float32_loses_bits_unless_it_asks_for_them(place, precision, expected):
    identity, out = torch.eye(32, device=place), torch.empty(32, 32, device=place)
    _multiply[(1,)](identity * (1 + 2**-12), identity, out, precision)
    assert out[0, 0].item() == expected
