"""--quantize."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.quantized_matrix import FP8, QuantizedMatrix
from shoal.checkpoint.tensors import widen
from shoal.checkpoint.weights import Checkpoint
from shoal.common.errors import SetupError
from shoal.worker.kernels.cpu.rounding import round_to_fp8, round_weights
from shoal.worker.kernels.roundings import TO_INT4, TO_INT8
from shoal.worker.runner.decoder import Decoder
from shoal.worker.runner.quantizing import quantized_size
from tests.checkpoints import make_checkpoint
from tests.gguf_files import write_gguf
from tests.worker.models.driving import BACKENDS, all_logits, open_runner, random_tokens

pytestmark = pytest.mark.slow


def heavy_tailed(*shape):
    return np.random.default_rng(0).standard_t(5, shape).astype(np.float32) / 50


def test_int4_is_as_near_to_the_weights_as_q4_0_is():
    weights, kind = heavy_tailed(200, 1024), gguf.GGMLQuantizationType.Q4_0
    q4_0 = gguf.dequantize(gguf.quantize(weights, kind), kind)
    assert np.std(round_weights(weights, TO_INT4).dequantize() - weights) < 1.002 * np.std(q4_0 - weights)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_int8_is_within_a_level_of_each_weight_at_any_size_and_shape(size):
    weights = heavy_tailed(37, 150) * np.float32(size)
    weights[3], weights[4, :64] = 0, -size
    errors = abs(round_weights(weights, TO_INT8).dequantize() - weights)
    for start in range(0, 150, 64):
        group = slice(start, start + 64)
        assert (errors[:, group] <= abs(weights[:, group]).max(1, keepdims=True) / 80).all()


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_fp8_has_the_codes_that_torch_gives_each_scaled_row(size):
    weights = heavy_tailed(2000, 150) * np.float32(size)  # two slabs, and no whole number of vectors
    weights[3], weights[4, 0] = 0, -1e3 * size  # The outlier makes the rest of its row subnormal.
    rounded = round_to_fp8(weights)
    scales = rounded.scales.values
    assert (rounded.coding, rounded.group_size, scales.shape) == (FP8, 150, (2000, 1))
    np.testing.assert_allclose(scales[:, 0] * 448, abs(weights).max(1), rtol=1e-6, atol=1e-35)
    expected = torch.from_numpy(weights / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    np.testing.assert_array_equal(rounded.codes, expected)


def test_fp8_keeps_each_of_its_values_and_rounds_each_tie_to_the_even_code():
    levels, codes = FP8.levels[:127], np.arange(127)
    row = np.concatenate([levels, (levels[:-1] + levels[1:]) / 2])
    expected = np.concatenate([codes, codes[:-1] + codes[:-1] % 2])
    np.testing.assert_array_equal(round_to_fp8(np.stack([row, -row])).codes, [expected, expected + 128])


def test_bfloat16_and_its_float32_round_alike():
    narrow = (heavy_tailed(20, 96).view(np.uint32) >> 16).astype(np.uint16)
    first, second = (round_weights(each, TO_INT4).dequantize() for each in (narrow, widen(narrow)))
    assert np.array_equal(first, second)


@pytest.mark.parametrize("family", ["qwen3_moe", "llada2_moe"])  # The second has Q, K and V in one tensor.
def test_int4_gives_more_bits_to_tables_values_and_routers(tmp_path, family):
    spec = read_spec(make_checkpoint(tmp_path, family, tie_word_embeddings=False))
    rows = {}

    def matrix(parts, bias, gated):
        for part in parts:
            rows.setdefault(part.coding.bits if isinstance(part, QuantizedMatrix) else None, []).append(
                part.shape[0]
            )

    Decoder(spec, Checkpoint(tmp_path, spec), SimpleNamespace(matrix=matrix, vector=len), quantize="int4")
    values = [layer.mixer.kv_heads * layer.mixer.head_size for layer in spec.layers]
    assert rows.keys() == {4, 6, None}
    assert rows[6] == [spec.vocab_size, spec.vocab_size, *values]
    assert set(rows[None]) == {spec.layers[-1].feed_forward.count}


@pytest.mark.parametrize(
    "family",
    ["qwen3_next", "qwen3_5_text", "lfm2", "deepseek_v3", "gpt_oss", "gemma4", "gemma4_text", "phi3"],
)
@pytest.mark.parametrize("flag", ["int4", "fp8"])
def test_the_planned_size_is_that_of_the_rounded_matrices(tmp_path, family, flag):
    spec, sizes = read_spec(make_checkpoint(tmp_path, family)), []

    def matrix(parts, *_):
        for part in parts:
            if isinstance(part, QuantizedMatrix):
                sizes.append(
                    part.codes.size * (part.coding.bits / 8 + part.scales.values.itemsize / part.group_size)
                )
            else:
                sizes.append(part.nbytes)

    store = SimpleNamespace(matrix=matrix, head_matrices=matrix, vector=len)
    Decoder(spec, Checkpoint(tmp_path, spec), store, quantize=flag)
    assert quantized_size(spec, flag, itemsize=4) == round(sum(sizes))


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4", "gemma4_text"])
def test_int4_finds_v_beside_gates_in_k_and_not_in_a_layer_without_it(tmp_path, family):
    spec, fine_rows = read_spec(make_checkpoint(tmp_path, family, tie_word_embeddings=True)), []

    def matrix(parts, bias, gated):
        if len(parts) > 1 and isinstance(parts[-1], QuantizedMatrix) and parts[-1].coding.bits == 6:
            assert {part.coding.bits for part in parts[:-1]} == {4}
            fine_rows.append(parts[-1].shape[0])

    Decoder(spec, Checkpoint(tmp_path, spec), SimpleNamespace(matrix=matrix, vector=len), quantize="int4")
    assert fine_rows == [
        each.kv_heads * each.head_size for each in spec.attentions.values() if each.has_cache
    ]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("flag", "error", "size"), [("int8", 0.05, 0.55), ("fp8", 0.25, 0.65)])
def test_8_bits_stay_near_the_original_in_less_memory(tmp_path, family, backend, flag, error, size):
    folder, tokens = make_checkpoint(tmp_path, family), random_tokens(40, 320)
    original, rounded = open_runner(folder, backend), open_runner(folder, backend, quantize=flag)
    expected = all_logits(original, tokens)
    assert 0 < np.std(all_logits(rounded, tokens) - expected) < error * np.std(expected)
    assert (rounded.weight_format, rounded.fingerprint) == (flag, original.fingerprint)
    assert rounded.weight_bytes < size * original.weight_bytes


def test_quantized_weights_are_refused_at_the_start_and_as_an_update(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    file, refusal = (
        write_gguf(folder, tmp_path / "model.gguf", "Q8_0"),
        "--quantize int4: .* quantized already",
    )
    with pytest.raises(SetupError, match=refusal):
        open_runner(file, quantize="int4")
    runner = open_runner(folder, quantize="int4")
    with pytest.raises(SetupError, match=refusal):
        runner.check(file)
    assert runner.fingerprint
