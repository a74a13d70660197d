"""Real models on simulated cards: all that a worker allocates fits its plan, and little is left unused."""

import gc

import numpy as np
import pytest
import torch

from shoal.common.errors import SetupError
from shoal.worker.kernels.triton import scratch
from shoal.worker.kernels.triton.executor import TritonExecutor
from shoal.worker.kernels.triton.weights import DeviceStore
from shoal.worker.runner import memory_plan
from tests.worker.kernels.triton.memory.allocator import MIB
from tests.worker.kernels.triton.memory.shapes import LLAMA_8B, run_hardest_steps, run_step, whole

pytestmark = pytest.mark.slow

GIB = 1 << 30
L4, H100 = 22.0, 79.1  # in GiB, as CUDA reports cards of 24 and 80 GB
SHALLOW = whole("llama-8b", 2)
WIDE_VOCABULARY = whole("llama-8b", 1, hidden_size=512, max_position_embeddings=1 << 20)
HYBRID = whole("qwen3.5-27b", 64, full_attention_interval=4)
# A card, a config, a quantized form, settings, and the most GiB that may go to graphs or stay unused.
EVERYDAY = {
    "Llama-3.1-8B on 24 GB": (L4, LLAMA_8B, None, {}, 2),
    "Llama-3.1-8B on 80 GB": (H100, LLAMA_8B, None, {}, 2),
    "gpt-oss-20b in MXFP4": (L4, whole("gpt-oss-20b", 24), "MXFP4", {}, 2),
    "Qwen3.5-27B": (H100, HYBRID, None, {}, 4),
    "Qwen3-30B-A3B": (H100, whole("qwen3-30b", 48), None, {}, 2),
    "32 adapters": (H100, whole("llama-8b", 8), "FP8 by block", {"adapter_slots": 32}, 2),
}
OTHERS = {
    "Llama-3.1-8B in 4 bits": (L4, LLAMA_8B, "INT4 by group", {}, 2),
    "Llama-3.1-8B in FP8": (H100, LLAMA_8B, "FP8 by block", {}, 2),
    "Llama-3.1-8B in float32": (H100, LLAMA_8B, None, {"dtype": "float32"}, 4),
    "Llama-3.1-8B, deterministic": (L4, LLAMA_8B, None, {"deterministic": True}, 2),
    "Llama-3.1-8B without graphs": (L4, LLAMA_8B, None, {"no_graphs": True}, 2),
    "Llama-3.1-8B in large steps": (H100, LLAMA_8B, None, {"max_step_tokens": 16_384}, 5),
    "Llama-3.1-8B with 32 adapters": (H100, LLAMA_8B, None, {"adapter_slots": 32}, 2),
    "Qwen3-30B-A3B in 4 bits": (L4, whole("qwen3-30b", 48), "INT4 by group", {}, 2),
    "Qwen3-30B-A3B in FP8": (H100, whole("qwen3-30b", 48), "FP8 by block", {}, 2),
    "gpt-oss-120b in MXFP4": (H100, whole("gpt-oss-20b", 36, num_local_experts=128), "MXFP4", {}, 2),
    "Gemma 4 26B": (H100, whole("gemma4-26b", 30), None, {}, 4),
    "DeepSeek V3's dense layers": (L4, whole("deepseek-v3", 3, first_k_dense_replace=3), None, {}, 4),
    "LLaDA2-mini": (H100, whole("llada2-mini", 20), None, {}, 4),
}
FEW_LAYERS = {
    "llama-8b": {},
    "qwen3-next": {"num_experts": 16},
    "gemma4-26b": {"num_experts": 16, "intermediate_size": 2048, "moe_intermediate_size": 768},
    "deepseek-v3": {"n_routed_experts": 16, "n_group": 2, "topk_group": 2},
    "lfm2-1.2b": {},
}


def cache_bytes(runner):
    return runner._memory._bytes(runner.cache_groups) + runner.state_count * runner.state_bytes


def run_and_find_unused(card, runner):
    """The bytes that are neither CUDA's own, nor the weights', the cache's or those of the largest step."""
    allocator = card.allocator
    allocator.most_allocated, segments = 0, allocator.large_segments
    run_hardest_steps(runner)
    assert allocator.large_segments == segments, "a step did not fit the memory that was set aside"
    return card.total - (card.held - allocator.reserved) - allocator.most_allocated


@pytest.fixture
def no_margin(monkeypatch):
    """The margin is for what no model can show, so the sums must hold without it."""
    monkeypatch.setattr(memory_plan, "_GPU_CACHE_SHARE", 1)


@pytest.mark.parametrize("case", [*EVERYDAY, *(pytest.param(each, marks=pytest.mark.gpu) for each in OTHERS)])
def test_the_weights_the_cache_the_graphs_and_the_hardest_steps_fit(card_of, no_margin, case):
    size, config, form, settings, most_unused = (EVERYDAY | OTHERS)[case]
    card = card_of(size)
    runner = card.open(config, form, **settings)
    assert run_and_find_unused(card, runner) < most_unused * GIB
    assert 0 <= card.weights_reserved - runner.weight_bytes < 0.01 * runner.weight_bytes + 64 * MIB


@pytest.mark.parametrize("form", [None, "FP8 by block"])
@pytest.mark.parametrize("name", FEW_LAYERS)
def test_steps_of_any_sizes_in_any_order_fit_what_is_set_aside(card_of, no_margin, name, form):
    """With a small vocabulary, the room for logits cannot hide a layer that needs more than its own."""
    card, chance = card_of(H100), np.random.default_rng(0)
    config = whole(name, 2, vocab_size=512, **FEW_LAYERS[name])
    runner = card.open(config, form, kv_cache_tokens=4096, max_step_tokens=8192)
    segments = card.allocator.large_segments
    for rows in [*chance.integers(1537, 8192, 4), 8192]:
        batch = [1] * chance.choice([0, 511])
        context = chance.integers(runner.context_length - rows)
        run_step(runner, [*batch, rows - len(batch)], context, every_logit=chance.random() < 0.5)
    assert card.allocator.large_segments == segments


def test_two_models_on_one_card_both_keep_room_for_their_steps(card_of, no_margin):
    """Each keeps its last logits while the other runs, so one model's room would not do for both."""
    card = card_of(L4)
    draft = card.open(whole("smollm2-360m", 2, vocab_size=128_256), kv_cache_tokens=4096)
    target = card.open(whole("llama-8b", 2, vocab_size=128_256, intermediate_size=2048))
    segments = card.allocator.large_segments
    for runner in (draft, target, draft, target):
        run_step(runner, [runner.max_step_tokens], every_logit=True)
    assert card.allocator.large_segments == segments


def test_a_step_has_room_to_shrink_the_highest_ranks(card_of, no_margin):
    card, settings = card_of(H100), {"kv_cache_tokens": 4096, "adapter_slots": 1, "max_adapter_rank": 1024}
    runner = card.open(
        whole("smollm2-360m", 2, vocab_size=512), "INT4 by group", deterministic=True, **settings
    )
    segments = card.allocator.large_segments
    run_step(runner, [runner.max_step_tokens], every_logit=True)
    assert card.allocator.large_segments == segments


def test_an_encoder_has_room_for_its_longest_input_and_keeps_none_for_logits(card_of, monkeypatch):
    monkeypatch.setattr(TritonExecutor, "logits", lambda _: None)  # This card's tensors have no values.
    card = card_of(L4)
    runner = card.open(whole("bge-reranker", 2))
    segments = card.allocator.large_segments
    for runs in ([runner.context_length], [8] * runner.max_running):
        run_step(runner, runs)
    assert card.allocator.large_segments == segments
    assert card.allocator.reserved - runner.weight_bytes < 2 * GIB  # Logits would take 4 GB.


def test_a_worker_warns_if_its_steps_have_lost_their_memory(card_of, caplog):
    card = card_of(L4)
    runner = card.open(SHALLOW)
    card.others = card.total - card.held + 100 * MIB
    runner._device.trim()
    assert "has less memory left than was planned" in caplog.text


def test_a_plan_that_forgets_the_logits_is_caught(card_of, no_margin, monkeypatch):
    monkeypatch.setattr(scratch, "values_per_row", lambda spec: -spec.vocab_size // 2)
    with pytest.raises((SetupError, torch.OutOfMemoryError), match="no room"):
        run_hardest_steps(card_of(L4).open(SHALLOW))


@pytest.mark.parametrize("size", [70_000, 786_432, 1_100_000, 3 * MIB, 7_000_000, 11 * MIB, 16_588_800])
def test_slabs_waste_little_around_arrays_of_any_size(card_of, size):
    card, store = card_of(H100), DeviceStore(torch.device("meta"), torch.bfloat16)
    arrays = [torch.empty(each, dtype=torch.uint8) for each in (size, size // 2)]
    kept = [store._copy(each, each.dtype) for _ in range(400) for each in arrays]
    stored = sum(each.nbytes for each in kept)
    # The last slab of each of the two sizes may be nearly empty.
    assert card.allocator.reserved - stored < min(0.01 * stored + 2 * 64 * MIB, 0.15 * stored + 20 * MIB)


@pytest.mark.parametrize(
    ("config", "form", "settings", "parameter_bytes"),
    [
        (SHALLOW, None, {"dtype": "float32"}, 4),
        (SHALLOW | {"dtype": "float32"}, None, {"dtype": "bfloat16"}, 2),
        (SHALLOW, "INT4 by group", {"dtype": "float32"}, 4),
    ],
)
def test_floats_are_counted_in_the_type_that_the_device_holds(
    card_of, config, form, settings, parameter_bytes
):
    card = card_of(L4)
    runner = card.open(config, form, **settings)
    assert runner.weight_bytes > parameter_bytes * 2 * config["vocab_size"] * config["hidden_size"]
    assert runner.weight_bytes == pytest.approx(card.weights_reserved, rel=0.01)


def test_the_cache_is_sized_from_what_the_weights_really_leave(card_of, monkeypatch):
    card = card_of(L4)
    usual = card.open(SHALLOW).cache_tokens
    gc.collect()
    card.restart()
    monkeypatch.setattr("shoal.worker.runner.device._converted_size", lambda weights, itemsize: 1)
    assert card.open(SHALLOW).cache_tokens == usual


@pytest.mark.parametrize("others", [0, 40 * GIB])
def test_a_worker_keeps_to_its_share_through_steps_and_a_release(card_of, no_margin, others):
    card = card_of(H100)
    card.others = others
    runner = card.open(whole("llama-8b", 4), memory_share=0.3)
    fingerprint, tokens = runner.fingerprint, runner.cache_tokens
    run_hardest_steps(runner)
    runner.release()
    assert card.allocator.reserved == 0
    card.others = 55 * GIB
    runner.load(card.folder, fingerprint)
    assert runner.cache_tokens == tokens
    assert 0.3 * card.total - GIB < card.most_held <= 0.3 * card.total


def test_a_share_is_only_a_limit_where_less_is_free(card_of):
    card = card_of(H100)
    card.others = 60 * GIB
    runner = card.open(SHALLOW, memory_share=0.5)
    run_hardest_steps(runner)
    assert cache_bytes(runner) > 10 * GIB


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"memory_share": 0.01}, r"--memory-share 0.01 is 849 MB of meta, and CUDA itself needs 1,3\d\d MB"),
        ({"memory_share": 0.2}, r"its weights \(16,061 MB\).* within --memory-share 0.2; raise that share"),
        ({"memory_share": 0.3, "kv_cache_tokens": 10**5}, "--memory-share 0.3; .* lower --kv-cache-tokens"),
    ],
)
def test_a_share_that_is_too_small_is_named(card_of, settings, cause):
    with pytest.raises(SetupError, match=cause):
        card_of(H100).open(LLAMA_8B, **settings)


def test_a_worker_with_hardly_any_cache_can_load_its_weights_again(card_of):
    card = card_of(H100)
    runner = card.open(SHALLOW, kv_cache_tokens=16)
    card.others = runner._memory._free_at_start - runner.weight_bytes - MIB
    runner.load(card.folder, runner.fingerprint)
    assert runner.fingerprint


@pytest.mark.parametrize(("ranks", "vocab_size"), [(2, 128_256), (2, 128_255), (8, 128_256)])
def test_a_rank_has_room_to_gather_the_logits(card_of, no_margin, ranks, vocab_size):
    card = card_of(L4)
    config = WIDE_VOCABULARY | {"vocab_size": vocab_size}
    assert run_and_find_unused(card, card.open(config, tensor_parallel=ranks, max_running=1024)) < 3 * GIB


def test_arrays_that_share_slabs_and_their_ends_keep_their_values():
    store, chance = DeviceStore(torch.device("cpu"), torch.float16), np.random.default_rng(0)
    counts = chance.choice([3, 128, 70_001, 300_000, 5_300_000], 80, p=[0.3, 0.2, 0.3, 0.15, 0.05])
    stored = [
        store.matrix([np.full((1, count), at, np.float32)], None, False) for at, count in enumerate(counts)
    ]
    for at, each in enumerate(stored):
        assert (each.floats.unique().tolist(), each.floats.data_ptr() % 16) == ([at], 0)
