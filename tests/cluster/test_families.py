"""Each kind of cache, through the real services. test_hybrid.py has DeltaNet's."""

import pytest

from tests.harness import wait_until

FAMILIES = {
    "shared and windowed KV": {"family": "gemma4_text", "vocab_size_per_layer_input": 49152},
    "sinks": {"family": "gpt_oss"},
    "latent": {"family": "deepseek_v3"},
    "short convolution": {"family": "lfm2"},
}


@pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)
def test_the_prefix_cache_hits_and_a_stream_survives_its_worker(
    start_cluster, make_tiny_model, tmp_path, config
):
    cluster = start_cluster(2, make_tiny_model(tmp_path / "model", **config))
    cold, warm = (
        cluster.client.generate(list(range(100, 200)), max_tokens=8, temperature=0, logprobs=True)
        for _ in range(2)
    )
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 96)
    assert cold.completions[0].logprobs == warm.completions[0].logprobs

    cluster.wait_idle()
    made, stream = cluster.tokens_made(), cluster.start_endless()
    wait_until(lambda: cluster.tokens_made() > made + 100)
    cluster.workers[cluster.busy_worker()].kill()
    cluster.wait_ready()
    assert cluster.check_undisturbed(stream).diagnostics.moves == 1
