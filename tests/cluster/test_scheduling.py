"""The queue, priorities, a small cache, and workers that come and go."""

from collections import Counter

import pytest

from shoal.client import InvalidRequest, Overloaded, Unavailable
from tests.harness import ENDLESS, is_serving, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tight(start_module_cluster):
    return start_module_cluster(worker={"kv_cache_tokens": 1024}, scheduler={"max_queue": 8})


def test_a_request_that_no_worker_can_hold_is_refused_with_the_three_numbers(tight):
    with pytest.raises(InvalidRequest, match=r"\(1,000 tokens\) and max_tokens \(25\) exceed the 1,024"):
        tight.client.generate([5] * 1000, max_tokens=25)
    assert len(tight.client.generate([5] * 1000, max_tokens=24, ignore_eos=True).token_ids) == 24
    assert tight.client.get_model().context_length == 1024


def test_without_max_tokens_the_caches_cap_is_labelled_length(tight):
    answer = tight.client.generate([5] * 1000, ignore_eos=True)
    assert (len(answer.token_ids), answer.finish_reason) == (24, "length")


def test_eight_long_requests_in_a_cache_that_fits_three_get_the_bits_that_they_get_alone(tight):
    requests = [
        {"prompt": [9 + seed] * 20, "max_tokens": 310, "seed": seed, "ignore_eos": True, "logprobs": True}
        for seed in range(8)
    ]
    together = [each.result() for each in [tight.client.submit(**each) for each in requests]]
    assert sum(each.diagnostics.preemptions for each in together) > 0
    assert [each.completions for each in together] == [
        tight.client.generate(**each).completions for each in requests
    ]
    tight.wait_idle()


def test_the_queue_is_bounded_and_served_by_priority_and_then_by_arrival(tight):
    priorities, futures, order = [0, -1, 5, 0, 5, 1, 0, -1], [], []
    tight.admin.configure(max_running=1)
    tight.admin.pause()
    for number, priority in enumerate(priorities):
        prompt = [7] * 200
        futures.append(tight.client.submit(prompt, max_tokens=30, priority=priority, ignore_eos=True))
        wait_until(lambda: tight.status().queued_requests == len(futures))
        futures[-1].add_done_callback(lambda _, number=number: order.append(number))
    with pytest.raises(Overloaded, match="queue is full") as refusal:
        tight.client.generate("a", priority=-1)
    assert refusal.value.retry_after > 0
    urgent = tight.client.submit("a", max_tokens=1, priority=9)
    urgent.add_done_callback(lambda _: order.append("urgent"))
    with pytest.raises(Overloaded, match="higher priority took this one's place") as displacement:
        futures[7].result()
    assert displacement.value.retry_after > 0
    tight.admin.resume()
    wait_until(lambda: len(order) == len(futures) + 1)
    tight.admin.configure(reset=True)
    assert order == [7, "urgent", 2, 4, 5, 0, 3, 6, 1]


def test_a_higher_priority_preempts_on_a_full_worker_and_the_loser_resumes_unharmed(start_cluster):
    cluster = start_cluster(worker={"max_running": 1})
    with cluster.client.stream("a", request_id="low", logprobs=True, **ENDLESS) as low:
        next(low)
        equal = cluster.client.submit("b", max_tokens=2)
        wait_until(lambda: cluster.status().queued_requests == 1)
        assert cluster.client.generate("c", max_tokens=2, priority=1).token_ids
        made = cluster.status().workers[0].generated_tokens
        wait_until(lambda: cluster.status().workers[0].generated_tokens > made + 5)
        assert not equal.done()

        # Work waits in the scheduler, so a new worker takes it at once.
        cluster.add_worker()
        assert equal.result().diagnostics.worker_ids == ("w2",)
        cluster.client.abort("low")
        answer = low.result()
    alone = cluster.client.generate("a", logprobs=True, **ENDLESS | {"max_tokens": len(answer.token_ids)})
    assert (answer.diagnostics.preemptions, answer.completions[0].logprobs) == (
        1,
        alone.completions[0].logprobs,
    )


def test_workers_may_come_late_and_share_the_load_and_a_stranger_is_refused(
    start_cluster, make_tiny_model, tmp_path
):
    cluster = start_cluster(workers=0, scheduler={"worker_wait": 0.2})
    assert not is_serving(cluster.address, "shoal.v1.InferenceService")
    with pytest.raises(Unavailable, match="no worker"):
        cluster.client.generate("a")
    result = cluster.admin.flush_cache()
    assert (result.success, result.message, result.results) == (False, "there are no workers", ())
    assert cluster.admin.abort_requests(all=True).success

    for _ in range(2):
        cluster.add_worker()
    cluster.wait_ready()
    assert cluster.admin.flush_cache().success
    futures = [cluster.client.submit([number + 5], max_tokens=200, ignore_eos=True) for number in range(16)]
    shares = Counter(each.result().diagnostics.worker_ids for each in futures)
    assert min(shares["w1",], shares["w2",]) >= 4

    stranger = cluster.add_worker(model=make_tiny_model(tmp_path, seed=1))
    wait_until(lambda: "is not the one that the others started from" in stranger.log)
    assert [each.state for each in cluster.status().workers] == ["ready", "ready", "refused"]
    for name in ("w1", "w2"):
        cluster.workers[name].kill()
    wait_until(
        lambda: [(each.worker_id, each.state) for each in cluster.status().workers] == [("w3", "ready")]
    )
    assert cluster.client.generate("a", max_tokens=1).diagnostics.worker_ids == ("w3",)
    assert is_serving(cluster.address, "shoal.v1.InferenceService")
