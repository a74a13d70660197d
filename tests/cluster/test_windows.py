"""A model with sliding windows, through the real services."""

from tests.harness import wait_until

WINDOW = 24


def test_a_stream_far_past_its_window_hits_the_cache_and_survives_its_worker(
    start_cluster, make_tiny_model, tmp_path
):
    cluster = start_cluster(2, make_tiny_model(tmp_path, family="gemma3_text", sliding_window=WINDOW))
    stream = cluster.start_endless()
    wait_until(lambda: cluster.tokens_made() > 5 * WINDOW)
    cluster.workers[cluster.busy_worker()].kill()
    cluster.wait_ready()
    cluster.check_undisturbed(stream)

    prompt = list(range(100, 100 + 5 * WINDOW))
    first, again = (cluster.client.generate(prompt, max_tokens=8, temperature=0, logprobs=True) for _ in "12")
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 112)
    assert first.completions[0].logprobs == again.completions[0].logprobs
    cluster.wait_idle()
