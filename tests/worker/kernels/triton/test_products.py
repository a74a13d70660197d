"""The product kernel against float64: each form of weights, each way of tiling, and the experts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from shoal.checkpoint.quantized_matrix import FP8, INT4, GroupValues, QuantizedMatrix, as_tensor
from shoal.checkpoint.tensors import FLOAT16
from shoal.models.spec import Activation, Mixture
from shoal.models.weights import MixtureWeights, MlpWeights
from shoal.worker.kernels.triton.float8 import has_fp8_products
from shoal.worker.kernels.triton.products import experts, product
from shoal.worker.kernels.triton.products import parts as matrix_parts
from shoal.worker.kernels.triton.products.dense import DenseProducts
from shoal.worker.kernels.triton.products.parts import list_parts
from shoal.worker.kernels.triton.products.product import Product
from shoal.worker.kernels.triton.products.tile_choices import TileChoices
from shoal.worker.kernels.triton.products.tiles import (
    DECODE_FOR_CUBLAS,
    STEP_SIZES,
    Tiles,
    other_tiles,
    plain_tiles,
)
from shoal.worker.kernels.triton.weights import DeviceStore
from tests.checkpoints import make_checkpoint
from tests.quantized import FORMS, QuantizedForm, random_matrix
from tests.worker.kernels.cases.bench import ACTIVATIONS, softmax
from tests.worker.models.driving import Feed, forward, open_runner

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# Results are near 1 in size. Each limit is a few roundings of the type.
TOLERANCES = {torch.bfloat16: 0.04, torch.float16: 0.005, torch.float32: 2e-5}
INPUTS = 301  # more than a block of K-quants, and ending inside a group and inside a word


def weights_of(form, outputs, inputs, seed=0):
    if form != "floats":
        return random_matrix(form, outputs, inputs, seed)
    return np.random.default_rng(seed).standard_normal((outputs, inputs), np.float32) / inputs**0.5


def random_rows(rows, inputs, dtype, place, seed=1):
    return torch.randn(rows, inputs, generator=torch.Generator().manual_seed(seed)).to(place, dtype)


def exactly(x):
    return x.cpu().double().numpy()


def times(x, weights):
    """In float64, of x as the product takes it: FP8 weights have it rounded to FP8, in their own groups."""
    is_fp8 = isinstance(weights, QuantizedMatrix) and weights.coding == FP8
    if is_fp8 and x.dtype != torch.float32 and matrix_parts.has_fp8_products():
        blocks = x.cpu().float().split(weights.group_size, 1)
        scales = [each.abs().amax(1, keepdim=True) * (1 / 448) for each in blocks]
        codes = [
            (each * (1 / scale)).to(torch.float8_e4m3fn) for each, scale in zip(blocks, scales, strict=True)
        ]
        x = torch.cat([each.double() * scale for each, scale in zip(codes, scales, strict=True)], 1)
    return exactly(x) @ as_tensor(weights).astype(np.float64).T


def dense_products():
    return DenseProducts(TileChoices(False, 1056, None), deterministic=True)  # Floats take the kernel too.


def assert_projects(place, weights, dtype):
    x = random_rows(5, weights.shape[1], dtype, place)
    matrix = DeviceStore(torch.device(place), dtype).matrix([weights], None, False)
    found = dense_products().project(x, matrix)
    np.testing.assert_allclose(exactly(found), times(x, weights), rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["floats", *FORMS])
def test_a_dense_product_of_each_form(place, form, dtype):
    assert_projects(place, weights_of(form, 37, INPUTS), dtype)


@pytest.mark.parametrize("size", [12, 48, 192])
def test_groups_need_not_divide_a_tile(place, size):
    assert_projects(place, random_matrix(QuantizedForm(INT4, size, FLOAT16, FLOAT16), 37, 384), torch.float16)


@pytest.mark.parametrize("form", ["FP8 by channel", "FP8 by block"])
def test_a_card_without_fp8_widens_the_weights_and_keeps_the_rows(place, monkeypatch, form):
    monkeypatch.setattr(matrix_parts, "has_fp8_products", lambda: False)
    assert_projects(place, weights_of(form, 37, INPUTS), torch.float16)


@pytest.mark.parametrize("form", ["FP8 by channel", "FP8 by block"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_are_rounded_to_fp8_each_by_itself(place, form):
    if not has_fp8_products():
        pytest.skip("this card does not multiply FP8")
    matrix = DeviceStore(torch.device(place), torch.bfloat16).matrix([weights_of(form, 37, 256)], None, False)
    x, dense = random_rows(5, 256, torch.bfloat16, place), dense_products()
    alone = dense.project(x[:1], matrix)
    x[1] *= 1e20
    x[2], x[3, 7], x[4, 9] = 0, torch.nan, torch.inf
    together = dense.project(x, matrix)
    assert torch.equal(together[:1], alone)
    assert together[1].isfinite().all()
    assert not together[2].any()
    assert not together[3:].isfinite().any()


TILINGS = {
    "several bands of rows": (Tiles(16, 64, 128, 4, 3), 150),
    "large tiles": (Tiles(64, 128, 128, 8, 3), 70),
    "split": (Tiles(16, 64, 128, 4, 3, splits=2), 19),
    "a split with nothing to sum": (Tiles(16, 64, 128, 4, 3, splits=4), 3),
    "decoded for cuBLAS": (DECODE_FOR_CUBLAS, 19),
}


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("form", ["Q4_K", "INT8 by channel", "FP8 by block"])
def test_any_tiles_add_a_part_and_its_bias_to_its_own_columns(place, monkeypatch, form, tiling):
    monkeypatch.setattr(product, "_SLICE_BYTES", 1)
    (tiles, rows), dtype = TILINGS[tiling], torch.float16
    if tiles == DECODE_FOR_CUBLAS:
        monkeypatch.setattr(matrix_parts, "has_fp8_products", lambda: False)
    parts = [weights_of("floats", 9, INPUTS), weights_of(form, 70 if rows > 100 else 133, INPUTS)]
    bias = np.linspace(-1, 1, 9 + parts[1].shape[0], dtype=np.float32)
    matrix = DeviceStore(torch.device(place), dtype).matrix(parts, bias, False)
    x, out = random_rows(rows, INPUTS, dtype, place), random_rows(rows, len(bias), dtype, place, 2)
    expected = exactly(out)
    expected[:, 9:] += times(x, parts[1]) + bias[9:]
    _, (spec, tensors) = list_parts(matrix, dtype, None)
    Product(replace(spec, adds=True), dtype, tensors, matrix.bias).run(tiles, x, out)
    np.testing.assert_allclose(exactly(out), expected, rtol=0, atol=2 * TOLERANCES[dtype])


@pytest.mark.parametrize("tiling", ["large tiles", "decoded for cuBLAS"])
def test_gates_and_ups_of_one_form_are_joined_and_gated_in_one_product(place, tiling):
    (tiles, rows), dtype = TILINGS[tiling], torch.float16
    parts, bias = [weights_of("Q4_0", 75, 128, seed) for seed in (0, 1)], np.linspace(-1, 1, 150, dtype="f4")
    matrix = DeviceStore(torch.device(place), dtype).matrix(parts, bias, True)
    ((spec, tensors),), x = list_parts(matrix, dtype, "silu"), random_rows(rows, 128, dtype, place)
    Product(spec, dtype, tensors, matrix.bias).run(tiles, x, out := x.new_empty(rows, 75))
    expected = ACTIVATIONS[Activation.SILU](times(x, parts[0]) + bias[:75]) * (times(x, parts[1]) + bias[75:])
    np.testing.assert_allclose(exactly(out), expected, rtol=0, atol=4 * TOLERANCES[dtype])


def test_parts_that_differ_in_any_way_are_not_joined(place):
    first = random_matrix("GPTQ, act-order", 4, 64)
    others = [
        random_matrix("GPTQ, act-order", 4, 64, seed=1),
        replace(first, input_groups=None),
        replace(first, offsets=None),
        replace(first, scales=GroupValues(first.scales.values.astype(np.float32))),
        replace(first, coding=replace(first.coding, zero=7)),
    ]
    store = DeviceStore(torch.device(place), torch.float16)
    assert [len(store.matrix([first, each], None, False).parts) for each in (first, *others)] == [1] + [2] * 5


@pytest.mark.parametrize("form", ["floats", *FORMS])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_experts_of_each_form(place, form):
    dtype, spec = torch.float16, Mixture(count=3, chosen=2, mlp_size=24, normalised=False)
    store, x = DeviceStore(torch.device(place), dtype), random_rows(4, 48, dtype, place)
    weights = [(weights_of(form, 48, 48, seed), weights_of(form, 48, 24, seed)) for seed in range(3)]
    mlps = [
        MlpWeights(spec.expert, *(store.matrix([each], None, False) for each in pair)) for pair in weights
    ]
    logits = torch.tensor([[3, 0, 2], [1, 0, 2], [0, 3, 2], [2, 0, 1]], dtype=torch.float32)
    real, layer = torch.tensor([True, True, False, True]), MixtureWeights(spec, mlps[0].up, None, mlps)

    expected, shares = exactly(x), softmax(exactly(logits)) * (real[:, None] & (logits > 0)).numpy()
    for (up, down), share in zip(weights, shares.T, strict=True):
        gates, ups = np.split(times(x, up), 2, 1)
        activated = torch.from_numpy(ACTIVATIONS[Activation.SILU](gates) * ups).to(dtype)
        expected += share[:, None] * times(activated, down)
    mix = experts.GroupedExperts(TileChoices(False, 1056, None))
    found = mix(x, logits.to(place), real.to(place), layer, x.clone())
    # With FP8, a last bit of the first product can move a code of the second's row.
    np.testing.assert_allclose(exactly(found), expected, rtol=0, atol=0.05 if "FP8" in form else 0.01)


def test_padding_rows_are_not_routed(tmp_path, place, monkeypatch):
    """The first layer has the step's rows, and the last only those whose logits are wanted."""
    sizes = {"num_hidden_layers": 2, "num_experts": 3, "num_experts_per_tok": 2}
    runner = open_runner(
        make_checkpoint(tmp_path, "qwen3_moe", **sizes), "triton", device=place, threads=1, max_step_tokens=16
    )
    if place != "cpu":
        pytest.skip("a card replays its graphs without calling Python")
    routed, route = [], experts.route

    def watched(logits, *more):
        routing = route(logits, *more)
        routed.append((len(logits), int(routing.counts.sum())))
        return routing

    monkeypatch.setattr(experts, "route", watched)
    forward(runner, Feed([1, 2, 3], 0, [0], [0, 2]), Feed([4, 5], 0, [1], [1]))
    assert routed == [(8, 2 * 5), (8, 2 * 3)]


def test_tiles_of_experts_grow_with_the_step(place):
    matrix = DeviceStore(torch.device(place), torch.bfloat16).matrix(
        [weights_of("floats", 8, 8)], None, False
    )
    ((spec, _),) = list_parts(matrix, torch.bfloat16, None)
    spec = replace(spec, experts=128, chosen=8)
    heights = [plain_tiles(spec, torch.bfloat16, rows, False).rows for rows in (16, 128, 512, 4096)]
    assert heights == [16, 16, 64, 128]


@pytest.mark.parametrize("form", ["floats", "Q4_0", "FP8 by channel", "FP8 by block", "IQ4_NL"])
def test_deterministic_steps_start_from_one_tiling_and_never_split_a_sum(place, form):
    dtype = torch.bfloat16
    matrix = DeviceStore(torch.device(place), dtype).matrix([weights_of(form, 8, 4096)], None, False)
    ((spec, _),) = list_parts(matrix, dtype, None)
    (plain,) = {plain_tiles(spec, dtype, rows, True) for rows in STEP_SIZES}
    fixed, free = (
        [t for rows in STEP_SIZES for t in other_tiles(spec, dtype, rows, each, 1056)]
        for each in (True, False)
    )
    assert {(each.splits, each == DECODE_FOR_CUBLAS) for each in (plain, *fixed)} == {(1, False)}
    assert max(each.splits for each in free) > 1
