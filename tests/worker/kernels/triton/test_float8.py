"""The conversions to and from FP8, against torch's."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from shoal.checkpoint.quantized_matrix import FP8
from shoal.worker.kernels.triton.float8 import round_rows, round_to_e4m3, widen_e4m3
from shoal.worker.kernels.triton.jit import kernel


@kernel
def convert(source, out, WIDENS: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, widen_e4m3(tl.load(source + at)) if WIDENS else round_to_e4m3(tl.load(source + at)))


def test_every_code_widens_to_its_value(place):
    out = torch.empty(256, dtype=torch.float16, device=place)
    convert[(1,)](torch.arange(256, device=place).to(torch.uint8), out, True)
    np.testing.assert_array_equal(out.float().cpu().numpy(), FP8.levels)


def test_values_round_to_the_nearest_code_with_ties_to_even_and_saturate(place):
    levels = np.sort(FP8.levels[np.isfinite(FP8.levels)])
    ties = (levels[1:] + levels[:-1]) / 2
    values = [levels, ties, np.nextafter(ties, 999), np.nextafter(ties, -999), [465, -1e30, np.inf, np.nan]]
    values = torch.from_numpy(np.resize(np.concatenate(values).astype(np.float32), 1024))
    out = torch.empty(1024, dtype=torch.uint8, device=place)
    with np.errstate(invalid="ignore"):
        convert[(4,)](values.to(place), out, False)
    assert torch.equal(out.cpu(), values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))


def test_a_rows_codes_do_not_depend_on_how_nearly_the_card_divides(place, monkeypatch):
    def divide_nearly(builder, left, right):
        return builder.binary_op(left, right, lambda a, b: np.nextafter(a / b, np.float32(np.inf)))

    monkeypatch.setattr(InterpreterBuilder, "create_fdiv", divide_nearly)
    x = torch.tensor([[448, 17, 21, 25]], dtype=torch.float16)  # The scale is 1, and the others are ties.
    codes, _ = round_rows(x.to(place), 4)
    assert codes.cpu().view(torch.float8_e4m3fn).tolist() == [[448, 16, 20, 24]]
