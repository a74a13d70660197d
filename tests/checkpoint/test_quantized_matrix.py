import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from shoal.checkpoint.quantized_matrix import (
    DOUBLED_FP4,
    FP8,
    INT4,
    INT8,
    Coding,
    GroupValues,
    QuantizedMatrix,
    cut_weight,
    join_rows,
    pad_rows,
)
from shoal.checkpoint.tensors import Cut
from tests.quantized import FORMS, random_matrix


def test_a_weight_is_its_level_times_its_scale_plus_its_offset():
    matrix = QuantizedMatrix(
        codes=np.uint8([[0, 8, 15, 9, 10]]),
        coding=INT4,
        group_size=2,
        scales=GroupValues(np.float16([[0.5, 2, -1]])),
        offsets=GroupValues(np.uint16([[0x3F80, 0, 0x4120]])),  # 1, 0 and 10 in bfloat16
    )
    assert matrix.dequantize().tolist() == [[-3, 1, 14, 2, 8]]
    scattered = replace(matrix, input_groups=np.int32([2, 0, 0, 1, 1]))
    assert scattered.dequantize().tolist() == [[18, 1, 4.5, 2, 4]]


def test_a_factor_multiplies_the_groups_of_its_block():
    scales = GroupValues(np.int8([[1, -2, 3]]), np.float32([[0.5, 10]]))
    assert scales.widen(group_size=128).tolist() == [[0.5, -1, 30]]


def test_the_levels_of_small_floats():
    every_byte = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(FP8.levels, every_byte.view(torch.float8_e4m3fn).float().numpy())
    sizes = [0, 0.5] + [(1 + fraction / 2) * 2**exponent for exponent in range(3) for fraction in range(2)]
    assert (DOUBLED_FP4.levels / 2).tolist() == sizes + [-size for size in sizes]


def test_a_coding_equals_its_copy_in_another_process_and_no_other_coding():
    codings = [FP8, INT8, INT4, DOUBLED_FP4, Coding(4), Coding(5)]
    copies = pickle.loads(pickle.dumps(codings))
    assert [copies.index(each) for each in codings] == list(range(len(codings)))
    assert set(copies) == set(codings)


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_has_exactly_the_same_weights_wherever_it_falls(form):
    matrix = random_matrix(form, 5, 600)
    edges = (0, 3, 16, 30, 128, 256, 260, 512, 599, 600)
    columns = [Cut(1, start, stop) for start in edges for stop in edges if start < stop]
    for cut in (Cut(0, 1, 4), Cut(0, 5, 5), *columns):
        part, expected = cut_weight(matrix, cut), cut.of(matrix.dequantize())
        np.testing.assert_array_equal(part.dequantize(), expected, str(cut), strict=True)
        if cut.axis and expected.shape[1] > 40:
            np.testing.assert_array_equal(
                part.take_columns(32, 40).dequantize(), expected[:, 32:40], str(cut)
            )


def test_a_cut_keeps_the_plainest_form_that_it_can():
    between_blocks = random_matrix("Q4_K", 2, 768).take_columns(256, 512)
    assert (between_blocks.input_groups, between_blocks.scales.values.dtype) == (None, np.int8)
    assert random_matrix("Q4_K", 2, 768).take_columns(384, 768).input_groups is None
    assert random_matrix("INT8 by channel", 2, 768).take_columns(384, 768).input_groups is None


@pytest.mark.parametrize("form", FORMS)
def test_rows_are_joined_and_padded_with_zeros(form):
    matrix = random_matrix(form, 7, 300)
    rows = pad_rows(join_rows([cut_weight(matrix, Cut(0, 4, 6)), cut_weight(matrix, Cut(0, 0, 1))]), 5)
    expected = np.concatenate([matrix.dequantize()[[4, 5, 0]], np.zeros((2, 300), np.float32)])
    np.testing.assert_array_equal(rows.dequantize(), expected, strict=True)
