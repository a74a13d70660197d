"""A model with recurrent layers, through the real services."""

from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.test_metrics import get
from tests.harness import free_address, wait_until


def state_slots(address):
    families = {each.name: each for each in text_string_to_metric_families(get(address, "/metrics")[1])}
    return {each.labels["use"]: each.value for each in families["shoal_state_cache_slots"].samples}


def test_a_chat_returns_to_its_snapshot_and_a_stream_survives_its_worker(
    start_cluster, make_tiny_model, tmp_path
):
    cluster = start_cluster(1, make_tiny_model(tmp_path / "model", family="qwen3_5_text"))
    assert "recurrent state has 256 slots" in cluster.workers["w1"].log
    assert cluster.admin.pause().success
    assert cluster.admin.release_memory().success
    cluster.add_worker(metrics_listen=(metrics := free_address()))  # It counts its slots only at Resume.
    wait_until(lambda: len(cluster.status().workers) == 2)
    assert cluster.admin.resume().success
    client = cluster.wait_ready().client

    for first in (100, 300, 500):  # Were routing blind to the cache, it would alternate between the workers.
        prompt = list(range(first, first + 100))
        opening = client.generate(prompt, max_tokens=8, n=3, seed=1)
        turn = client.generate([*prompt[:-6], *range(20)], max_tokens=8, temperature=0, logprobs=True)
        assert (opening.usage.cached_tokens, turn.usage.cached_tokens) == (0, 80)
    wait_until(lambda: state_slots(metrics)["snapshot"] and not state_slots(metrics)["running"])
    assert cluster.admin.flush_cache().success
    assert state_slots(metrics) == {"running": 0, "snapshot": 0, "free": 256}
    again = client.generate([*prompt[:-6], *range(20)], max_tokens=8, temperature=0, logprobs=True)
    assert (again.usage.cached_tokens, again.completions[0].logprobs) == (0, turn.completions[0].logprobs)

    # Were a snapshot to survive an update, new weights would go on from the old ones' state.
    other = make_tiny_model(tmp_path / "other", seed=1, family="qwen3_5_text")
    assert cluster.admin.update_weights(other).success
    assert state_slots(metrics) == {"running": 0, "snapshot": 0, "free": 256}
    cold, warm = (
        client.generate([*prompt[:-6], *range(20)], max_tokens=8, temperature=0, logprobs=True) for _ in "12"
    )
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 112)
    assert turn.completions[0].logprobs != cold.completions[0].logprobs == warm.completions[0].logprobs

    assert cluster.stream_through_a_killed_worker().diagnostics.moves == 1
    cluster.wait_idle()
