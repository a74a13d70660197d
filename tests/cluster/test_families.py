"""Each kind of cache, through the real services. test_hybrid.py has DeltaNet's."""

import pytest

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

    assert cluster.stream_through_a_killed_worker().diagnostics.moves == 1
