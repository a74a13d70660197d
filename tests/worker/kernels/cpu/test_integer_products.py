"""The cpu back end's products of quantized weights. It imports no torch, so it runs in an emulator too."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from shoal.checkpoint.quantized_matrix import INT8, Coding, GroupValues
from shoal.checkpoint.tensors import FLOAT16
from shoal.worker.kernels.cpu.integer.kernels import dot_units
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.operations.embedding import EmbedIntegers
from shoal.worker.kernels.cpu.operations.integer_linear import (
    ProjectIntegers,
    RoundRows,
    allocate_rounded_rows,
)
from shoal.worker.kernels.cpu.operations.operation import Buffer, RowSet
from shoal.worker.kernels.cpu.thread_pool import OperationList, ThreadPool
from shoal.worker.kernels.cpu.weights import Packer
from tests.quantized import FORMS, QuantizedForm, random_matrix

OUTPUTS, INPUTS = 70, 600
EXACT_FORMS = [name for name in FORMS if "FP8" not in name]
# Between them, these take every path of a dot unit: signed and unsigned bytes, a table, and two group sizes.
# AVX2 also widens its sums at other times for each width of code.
UNITS_AND_FORMS = [
    pytest.param(unit, form, id=f"{unit.name}-{form}")
    for unit in dot_units()
    for form in ["Q8_0", "Q6_K", "MXFP4", *["INT4 with zero points", "Q5_1"] * unit.is_avx2]
]
pytestmark = pytest.mark.slow  # Each form's kernels take a second or two to compile.


@cache
def pool():
    return ThreadPool(2)


def run(*operations):
    program = OperationList(operations)
    pool().reserve_scratch(program.scratch_floats)
    pool().run(program)


def buffer_of(rows, width):
    values = mapped((rows, width + 48))
    values[:] = np.nan  # Padding must never reach a result.
    return Buffer(values=values, stride=values.shape[1], width=width)


def pack(weights, unit=None):
    (matrix,) = Packer(unit).matrix([weights], None, False)
    return matrix


def multiply(x, matrix):
    rows, source, target = RowSet(count=len(x)), buffer_of(*x.shape), buffer_of(len(x), matrix.outputs)
    source.values[:, : x.shape[1]] = x
    rounded = allocate_rounded_rows(*x.shape)
    run(
        RoundRows(rows=rows, source=source, target=rounded, matrix=matrix),
        ProjectIntegers(rows=rows, source=rounded, target=target, matrix=matrix),
    )
    return target.values[:, : matrix.outputs].copy()


def random_rows(count):
    return np.random.default_rng(1).standard_normal((count, INPUTS)).astype(np.float32)


def rounded_like(x, matrix):
    """What the rows become, rounded to int8 in the matrix's groups."""
    order, size = np.arange(INPUTS) if matrix.order is None else matrix.order, matrix.kernels.group_size
    rounded = np.empty(x.shape)
    for start in range(0, INPUTS, size):
        group = x[:, order[start : start + size]]
        peaks = abs(group).max(1, keepdims=True)
        rounded[:, order[start : start + size]] = np.rint(group * (np.float32(127) / peaks)) * peaks / 127
    return rounded


@pytest.mark.parametrize("form", [*EXACT_FORMS, QuantizedForm(Coding(8), 32, FLOAT16, FLOAT16)], ids=str)
def test_a_product_is_that_of_the_decoded_weights_and_the_rounded_rows(form):
    weights, x = random_matrix(form, OUTPUTS, INPUTS), random_rows(19)
    matrix = pack(weights)
    expected = rounded_like(x, matrix) @ weights.dequantize().T
    np.testing.assert_allclose(multiply(x, matrix), expected, atol=2e-5, rtol=0)

    tokens, target = np.int32([69, 0, 17, 33]), buffer_of(4, INPUTS)
    run(EmbedIntegers(rows=RowSet(count=4, tokens=tokens), table=matrix, target=target))
    np.testing.assert_allclose(target.values[:, :INPUTS], weights.dequantize()[tokens], atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    "form", ["FP8 by channel", "FP8 by block", QuantizedForm(INT8, 24, FLOAT16)], ids=str
)
def test_a_form_without_integer_levels_or_with_odd_groups_is_rounded_to_8_bits(form):
    weights, x = random_matrix(form, OUTPUTS, INPUTS), random_rows(3)
    expected = x @ weights.dequantize().T
    assert np.std(multiply(x, pack(weights)) - expected) < 0.015 * np.std(expected)


@pytest.mark.parametrize(("unit", "form"), UNITS_AND_FORMS)
def test_every_dot_unit_and_every_tile_gives_the_same_bits(unit, form):
    weights, x = random_matrix(form, OUTPUTS, INPUTS), random_rows(300)
    usual = pack(weights)
    expected = np.concatenate([multiply(row[None], usual) for row in x])
    matrix = pack(weights, unit)
    for count in (*range(1, 19), 41, 300):
        assert multiply(x[:count], matrix).tobytes() == expected[:count].tobytes()


@pytest.mark.parametrize(("unit", "form"), UNITS_AND_FORMS)
def test_the_largest_products_do_not_saturate(unit, form):
    weights = random_matrix(form, 2, INPUTS)
    weights.codes[0], weights.codes[1] = weights.coding.levels.argmin(), weights.coding.levels.argmax()
    weights = replace(weights, scales=GroupValues(abs(weights.scales.values), weights.scales.factors))
    x = np.float32([[1], [-1]] * 8).repeat(INPUTS, 1)
    np.testing.assert_allclose(multiply(x, pack(weights, unit)), x @ weights.dequantize().T, rtol=1e-4)


def test_a_matrix_whose_streams_are_staggered_is_read_whole():
    weights, x = random_matrix("Q8_0", 1000, INPUTS), random_rows(3)
    matrix = pack(weights)
    expected = rounded_like(x, matrix) @ weights.dequantize().T
    np.testing.assert_allclose(multiply(x, matrix), expected, atol=2e-5, rtol=0)

    target = buffer_of(1, INPUTS)
    run(EmbedIntegers(rows=RowSet(count=1, tokens=np.int32([990])), table=matrix, target=target))
    np.testing.assert_allclose(target.values[0, :INPUTS], weights.dequantize()[990], atol=1e-7, rtol=0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_or_an_infinity_spoils_its_own_row_and_no_other(bad):
    matrix, x = pack(random_matrix("Q8_0", OUTPUTS, INPUTS)), random_rows(16)
    x[7] = 0
    expected = multiply(x, matrix)
    x[3, 77] = bad
    found = multiply(x, matrix)
    assert np.isnan(found[3]).all()
    assert not found[7].any()
    assert np.array_equal(np.delete(found, 3, 0), np.delete(expected, 3, 0))
