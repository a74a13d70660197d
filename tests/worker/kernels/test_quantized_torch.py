"""Quantized weights on the reference and triton back ends, against the same weights decoded beforehand."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.quantized_matrix import as_tensor
from shoal.checkpoint.tensors import widen
from shoal.common.settings import WorkerSettings
from shoal.worker.kernels.reference import weights as torch_weights
from shoal.worker.kernels.reference.packed_codes import pack_codes
from shoal.worker.runner.backends import open_backend
from shoal.worker.runner.decoder import Decoder
from tests.checkpoints import make_checkpoint
from tests.quantized import FORMS, RandomQuantizedWeights, random_matrix
from tests.worker.kernels.cases.bench import device_for
from tests.worker.models.driving import Feed, make_step, random_tokens

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels for no other system")
BACKENDS = ["reference", pytest.param("triton", marks=[needs_triton, pytest.mark.slow])]


def awkward_matrices(form):
    """Whole blocks, a short last group that ends inside a byte, and cuts between groups and inside one."""
    whole = random_matrix(form, 3, 512)
    cuts = [whole.take_columns(start, stop) for start, stop in ((128, 384), (70, 331), (3, 8))]
    return whole, random_matrix(form, 3, 301), *cuts


def open_on(name, spec):
    settings = WorkerSettings(
        backend=name, device=device_for(name), threads=1, max_step_tokens=64, kv_cache_dtype="float32"
    )
    return open_backend(spec, settings)


def logits_of(backend, model, tokens):
    executor = backend.executor(model, [4])
    executor.forward(make_step(Feed(tokens, 0, [3, 0, 2])))
    return executor.logits()


@pytest.mark.parametrize("form", FORMS)
def test_packed_codes_decode_to_the_same_bits(form):
    for matrix in awkward_matrices(form):
        packed, expected = pack_codes(matrix, lambda tensor: tensor), matrix.dequantize()
        np.testing.assert_array_equal(packed.decode(slice(1, 9)).numpy(), expected[1:], strict=True)
        np.testing.assert_array_equal(packed.decode(torch.tensor([2, 0, 2])).numpy(), expected[[2, 0, 2]])


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_of_a_matrix_holds_its_codes_at_their_width_and_no_more_of_the_whole(form):
    matrix, held = random_matrix(form, 256, 1024).take_rows(slice(0, 128)), []
    pack_codes(matrix, lambda tensor: held.append(tensor) or tensor)
    numbers = [
        each for part in (matrix.scales, matrix.offsets) if part for each in (part.values, part.factors)
    ]
    numbers = [each for each in (*numbers, matrix.input_groups, matrix.coding.levels) if each is not None]
    expected = matrix.codes.size * matrix.coding.bits // 8 + sum(each.nbytes for each in numbers)
    assert sum(tensor.nbytes for tensor in held) == expected
    assert not np.shares_memory(held[2].view(torch.uint8).numpy(), matrix.scales.values)


@needs_triton
@pytest.mark.parametrize("form", FORMS)
def test_a_kernel_decodes_the_same_bits(form):
    from shoal.worker.kernels.triton.products.dequantizing import decode_into, describe
    from shoal.worker.kernels.triton.weights import DeviceStore

    store = DeviceStore(torch.device("cpu"), torch.float32)
    for matrix in awkward_matrices(form):
        (part,), out = store.matrix([matrix], None, False).parts, torch.empty(matrix.shape)
        decode_into(out, *describe(part), 0)
        np.testing.assert_array_equal(out.numpy(), matrix.dequantize())


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("name", BACKENDS)
def test_a_product_takes_parts_in_every_form_a_slice_at_a_time(tmp_path, monkeypatch, name, adds):
    monkeypatch.setattr(torch_weights, "_DECODED_SLICE_ON_CPU", 4 * 301)
    chance, tokens = np.random.default_rng(0), random_tokens(5, 20)
    parts = [random_matrix(form, 11, 301, seed) for seed, form in enumerate(FORMS)]
    floats = chance.standard_normal((3, 13, 301), np.float32) / 17
    parts[7:7] = floats[0].astype(np.float16), floats[1]
    parts.append((floats[2].view(np.uint32) >> 16).astype(np.uint16))
    weights = np.concatenate([widen(as_tensor(part)) for part in parts]).astype(np.float64)
    table, residuals = random_matrix("Q6_K", 20, 301), random_matrix("Q5_1", 20, len(weights))
    bias = chance.standard_normal(len(weights), np.float32)

    backend = open_on(
        name, read_spec(make_checkpoint(tmp_path, vocab_size=len(weights), num_hidden_layers=1))
    )
    store = backend.store()
    matrix, tables = (
        store.matrix(parts, bias, False),
        [store.matrix([each], None, False) for each in (table, residuals)],
    )

    def forward(ops):
        return ops.project(ops.embed(tables[0], 17), matrix, ops.embed(tables[1], 1) if adds else None)

    expected = 17 * table.dequantize()[tokens] @ weights.T + bias + adds * residuals.dequantize()[tokens]
    got = logits_of(backend, SimpleNamespace(forward=forward), tokens)
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5)


EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "hidden_size": 40, "num_hidden_layers": 1}
MODELS = {
    "learned positions, a tied head": ("gpt2", {"num_hidden_layers": 1}, ["Q4_1", "Q8_0"]),
    "experts of one form": ("qwen3_moe", EXPERTS, ["Q4_K"]),
    # No two experts are alike, and the forms of an expert's gates and ups differ.
    "experts of many forms": (
        "qwen3_moe",
        EXPERTS,
        ["Q3_K", None, "GPTQ, act-order", "FP8 by block", "MXFP4"],
    ),
    "experts with only their downs quantized": ("qwen3_moe", EXPERTS, ["Q5_0", None, None]),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", BACKENDS)
def test_a_model_gives_the_logits_of_its_decoded_weights(tmp_path, name, model):
    family, config, forms = MODELS[model]
    spec, tokens = read_spec(make_checkpoint(tmp_path, family, **config)), random_tokens(30, 320)
    weights = RandomQuantizedWeights(spec, forms)
    decoded = SimpleNamespace(read=lambda name: as_tensor(weights.read(name)))
    backend, oracle = open_on(name, spec), open_on("reference", spec)
    expected = logits_of(oracle, Decoder(spec, decoded, oracle.store()), tokens)
    got = logits_of(backend, Decoder(spec, weights, backend.store()), tokens)
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5, equal_nan=False)
