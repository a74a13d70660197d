"""The KV cache's types: how they round, which one a worker takes, and what follows from it."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numba
import numpy as np
import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.weights import RandomWeights
from shoal.common.settings import WorkerSettings
from shoal.models.spec import Attention
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.cpu.cache import page_bytes
from shoal.worker.kernels.cpu.native import vectors
from shoal.worker.kernels.cpu.native.jit import instruction
from shoal.worker.kernels.cpu.native.structs import address
from shoal.worker.parallel.placement import place_ranks
from shoal.worker.runner import memory_plan
from shoal.worker.runner.backends import open_backend, with_cache_type
from tests.checkpoints import make_checkpoint
from tests.worker.kernels.cases.attention import NARROW_TYPES, rounded
from tests.worker.kernels.cases.bench import spec_of
from tests.worker.kernels.test_conformance import BACKENDS
from tests.worker.models.driving import Feed, all_logits, make_step, open_runner, random_tokens

SIZE = 22


def through_the_cache(backend_name, cache_type, heads):
    """Each row of `heads` is the V of a sequence of one token, so attention returns it as it was stored."""
    attention = Attention(heads=1, kv_heads=1, head_size=SIZE, scale=1, rope=None)
    spec = replace(spec_of(attention), vocab_size=SIZE)
    settings = WorkerSettings(
        backend=backend_name, device="cpu", threads=1, max_step_tokens=16, kv_cache_dtype=cache_type
    )
    backend = open_backend(spec, settings)
    table = backend.store().matrix([np.pad(heads, ((0, 0), (2 * SIZE, 0)))], None, False)
    model = SimpleNamespace(
        forward=lambda ops: ops.attend(ops.rotate_and_store(ops.embed(table, 1), 0, None), 0)
    )
    executor = backend.executor(model, [len(heads)])
    executor.forward(make_step(*(Feed([row], 0, [row]) for row in range(len(heads)))))
    return executor.logits()


@pytest.mark.parametrize("cache_type", NARROW_TYPES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_rounds_to_the_same_values(backend, cache_type):
    steps = np.arange(SIZE) * (-1) ** np.arange(SIZE)
    rows = {
        "ordinary": np.random.default_rng(0).standard_normal(SIZE),
        "ties in float16": 1 + steps * 2.0**-11,
        "ties in bfloat16": 1 + steps * 2.0**-8,
        "ties in int8": [127, *steps[1:] / 2],
        "ties in fp8": [448, *steps[1:] + 16 * np.sign(steps[1:])],
        "subnormal in fp8": [448, *steps[1:] * 2.0**-10],
        "subnormal in float16": steps * 2.0**-25,
        "beyond float16": steps * 1e4,
        "zeros": np.zeros(SIZE),
        "a NaN": [*steps[1:], np.nan],
    }
    heads = np.array(list(rows.values()), np.float32)
    np.testing.assert_array_equal(through_the_cache(backend, cache_type, heads), rounded(heads, cache_type))


def test_a_processor_without_f16c_rounds_to_the_same_float16(monkeypatch):
    monkeypatch.setattr(vectors, "CONVERTS_FLOAT16", False)

    @instruction(vectors.vector, vectors.vector)
    def float16_bits(builder, x):
        return builder.uitofp(vectors.emit_round_to_float16(builder, x), vectors.FLOATS)

    @numba.njit
    def round_in_place(start, count):
        for at in range(0, count, vectors.LANES):
            place = vectors.floats(start) + at
            vectors.store(place, float16_bits(vectors.load(place)))

    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    beside_ties = [np.nextafter(ties, np.float32(towards)) for towards in (0, np.inf)]
    positive = np.concatenate([exact, ties, *beside_ties, np.float32([1e-45, 1e-20, 1e-8])])
    values = np.concatenate([positive, -positive, np.full(vectors.LANES, np.nan, np.float32)])
    expected = values.astype(np.float16).view(np.uint16)
    round_in_place(address(values), len(values))
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    ("backend", "is_quantized", "settings", "remark"),
    [
        ("cpu", False, {}, "2 threads)"),
        ("cpu", True, {}, "2 threads, float16 KV cache)"),
        ("cpu", False, {"quantize": "int8"}, "2 threads, float16 KV cache)"),
        ("cpu", True, {"kv_cache_dtype": "float32"}, "2 threads)"),
        ("reference", False, {}, "threads: 1)"),
        ("reference", True, {}, "threads: 1, float16 KV cache)"),
        ("reference", False, {"kv_cache_dtype": "int8"}, "threads: 1, int8 KV cache)"),
    ],
)
def test_a_quantized_model_has_16_bits_by_default(
    tmp_path, monkeypatch, backend, is_quantized, settings, remark
):
    monkeypatch.setattr(RandomWeights, "is_quantized", is_quantized)
    runner = open_runner(make_checkpoint(tmp_path), backend, random_weights=True, **settings)
    assert runner.description.endswith(remark)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton and tensor parallelism need Linux")
@pytest.mark.parametrize(
    ("dtype", "expected"), [("float16", "float16"), ("bfloat16", "bfloat16"), ("float32", "bfloat16")]
)
def test_on_triton_every_rank_takes_the_models_own_16_bits(tmp_path, dtype, expected):
    spec = replace(read_spec(make_checkpoint(tmp_path)), dtype=dtype)
    settings = WorkerSettings(backend="triton", device="cpu", tensor_parallel=2)
    ranks = place_ranks(with_cache_type(spec, settings, is_quantized=True))
    assert [each.kv_cache_dtype for each in ranks] == [expected] * 2


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_narrower_cache_holds_more_tokens_in_the_same_memory(tmp_path, monkeypatch, backend):
    folder, budget = make_checkpoint(tmp_path), 1 << 20
    monkeypatch.setattr(memory_plan, "_CPU_CACHE_BYTES", budget)
    heads = 2 * 2 * 2  # layers, KV heads, and K and V
    sizes = {"float32": 64, "float16": 32, "bfloat16": 32, "int8": 16 + 4, "fp8": 16 + 4}
    for cache_type, head_bytes in sizes.items():
        runner = open_runner(folder, backend, kv_cache_tokens=None, kv_cache_dtype=cache_type)
        assert runner.cache_tokens == budget // (heads * head_bytes) // 16 * 16


def test_a_heads_pages_do_not_all_fall_in_the_same_sets_of_the_processors_cache():
    spec = spec_of(Attention(heads=32, kv_heads=32, head_size=64, scale=1, rope=None))
    (size,) = page_bytes(spec, CacheType.FLOAT16)
    assert len({page * size % (128 << 10) for page in range(32)}) == 32


@pytest.mark.parametrize(
    ("cache_type", "error"), [("float16", 0.01), ("bfloat16", 0.08), ("int8", 0.08), ("fp8", 0.5)]
)
def test_a_model_stays_near_its_answers_in_float32(tmp_path, cache_type, error):
    folder, tokens = make_checkpoint(tmp_path, "gemma3_text", num_hidden_layers=2), random_tokens(150, 320)
    exact = all_logits(open_runner(folder), tokens)
    for backend in ("cpu", "reference"):
        logits = all_logits(open_runner(folder, backend, kv_cache_dtype=cache_type), tokens)
        assert error / 100 < np.abs(logits - exact).max() < error
