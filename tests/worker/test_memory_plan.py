"""How memory is divided between pages and state slots, at the sizes of real hybrid models."""

from types import SimpleNamespace

import pytest

from shoal.common.errors import SetupError
from shoal.common.page_hashes import PAGE_SIZE
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.kv_cache import CacheGroup, capacity_tokens
from shoal.worker.engine.state_pool import most_running
from shoal.worker.runner.memory_plan import MemoryPlan

GB, CONTEXT = 10**9, 262_144
# The weights, a token of KV cache and a state slot, in bytes.
QWEN3_5_SMALLEST = 1_600_000_000, 24_576, 20_000_000
QWEN3_5_27B = 54 * GB, 65_536, 157_000_000


def plan(model, free, on_gpu=False, adapter_bytes=0, **settings):
    weight_bytes, token_bytes, state_bytes = model
    sizes = {"page_bytes": [PAGE_SIZE * token_bytes], "state_bytes": state_bytes}
    device = SimpleNamespace(on_gpu=on_gpu, free_memory=lambda: free, adapter_bytes=adapter_bytes, **sizes)
    max_running = settings.get("max_running", 512 if on_gpu else 64)
    groups = [CacheGroup(PAGE_SIZE, CONTEXT, CONTEXT)]
    made = MemoryPlan(device, WorkerSettings(**settings), groups, weight_bytes, max_running, 256)
    assert weight_bytes + capacity_tokens(made.groups) * token_bytes + made.state_count * state_bytes <= free
    return made


def test_a_small_host_runs_16_streams_of_the_smallest_model_with_their_snapshots_and_a_whole_context():
    made = plan(QWEN3_5_SMALLEST, 20 * GB)
    assert made.state_count >= 4 * 16
    assert capacity_tokens(made.groups) >= CONTEXT


def test_a_gpu_gives_state_half_of_what_the_weights_leave_unless_it_may_be_shared():
    own = plan(QWEN3_5_27B, 80 * GB, on_gpu=True)
    assert own.state_count == 13 * GB // QWEN3_5_27B[2]
    assert capacity_tokens(own.groups) * QWEN3_5_27B[1] > 12 * GB
    assert plan(QWEN3_5_27B, 80 * GB, on_gpu=True, kv_cache_tokens=65_536).state_count < own.state_count / 4


def test_a_small_kv_cache_gets_few_slots_and_a_model_without_state_none():
    assert plan(QWEN3_5_SMALLEST, 20 * GB, kv_cache_tokens=1024).state_count == 16
    assert plan((*QWEN3_5_SMALLEST[:2], 0), 20 * GB).state_count == 0


def test_the_cache_leaves_room_for_the_adapters_slots():
    weight_bytes, token_bytes, _ = model = (*QWEN3_5_27B[:2], 0)
    made = plan(model, 80 * GB, on_gpu=True, adapter_bytes=10 * GB)
    assert 15 * GB < capacity_tokens(made.groups) * token_bytes <= 70 * GB - weight_bytes
    with pytest.raises(SetupError, match=r"slots \(30,000 MB\); lower --adapter-slots"):
        plan(model, 80 * GB, on_gpu=True, adapter_bytes=30 * GB)


@pytest.mark.parametrize("max_running", [1, 7, 50, 101])
def test_a_named_max_running_gets_its_slots(max_running):
    assert most_running(plan(QWEN3_5_27B, 80 * GB, max_running=max_running).state_count) >= max_running


@pytest.mark.parametrize(
    ("free", "settings", "cause"),
    [
        (80 * GB, {"max_running": 150}, r"200 slots of recurrent state \(31,400 MB\).* lower --max-running"),
        (80 * GB, {"kv_cache_tokens": 1_000_000}, "4 slots of recurrent state.* lower --kv-cache-tokens"),
        (54.5 * GB, {}, "4 slots of recurrent state.* use a smaller model"),
    ],
)
def test_slots_that_do_not_fit_are_refused_with_what_would_help(free, settings, cause):
    with pytest.raises(SetupError, match=cause):
        plan(QWEN3_5_27B, free, **settings)
