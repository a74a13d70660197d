"""Queueing and routing, with no sockets: workers are reports that the test writes."""

import asyncio
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest

from shoal.common.errors import Code, SetupError
from shoal.scheduler.desired_state import INITIAL_STATE, ClusterState, NamedBy, PoolState, WeightsRef
from shoal.scheduler.state_file import StateFile


async def test_a_request_goes_to_the_longest_cached_prefix_as_workers_report_it(make):
    await (scene := make()).join("a", "b", "c")
    scene.report("a", 64, gained=[1, 2])
    scene.report("b", 64, gained=[1, 2, 3, 4, 5, 6])
    assert scene.finish(scene.submit(range(1, 8))) == "b"
    scene.report("b", 64, lost=[2, 3, 4, 5, 6])
    assert scene.finish(scene.submit(range(1, 8))) == "a"


async def test_a_worker_that_has_not_sized_its_cache_promises_no_room_beyond_the_others(make):
    await (scene := make()).join("unsized", cache=0)
    scene.dispatcher.paused = True
    early = scene.submit(max_tokens=500)
    await scene.join("small", cache=128)
    assert (early is not None, scene.submit(max_tokens=500)) == (True, None)
    assert [each.code for each in await scene.failures()] == [Code.INVALID_ARGUMENT] * 2


async def test_with_one_system_prompt_for_64_requests_affinity_yields_to_load(make):
    await (scene := make()).join(*"abcd")
    scene.report("a", 64, gained=range(100))
    shares = Counter(scene.submit(range(100)).worker_id for _ in range(64))
    assert shares.most_common(1)[0][0] == "a"
    assert min(shares[name] for name in "abcd") >= 4


async def test_a_short_common_prefix_does_not_draw_a_quiet_clusters_every_request(make):
    await (scene := make()).join("a", "b")
    scene.report("a", 64, gained=[0])
    shares = Counter(scene.finish(scene.submit([0, *range(n, n + 19)])) for n in range(100, 10_100, 100))
    assert shares["b"] >= 35


async def test_work_waits_in_the_queue_and_goes_to_the_most_room(make):
    scene = make()
    await scene.join("small", slots=1)
    await scene.join("large", slots=3)
    jobs = [scene.submit() for _ in range(6)]
    assert jobs[0].worker_id == "large"
    assert Counter(each.worker_id for each in jobs) == {"large": 3, "small": 1, None: 2}
    await scene.join("late")
    assert [each.worker_id for each in jobs[4:]] == ["late", "late"]


async def test_arrivals_gather_into_one_batch_until_the_worker_has_started_the_last(make):
    await (scene := make(max_concurrent_batches=1)).join("a")
    orders = scene.fleet.workers["a"].channel.orders
    scene.submit()
    assert [each.WhichOneof("kind") for each in await orders.take()] == ["job", "batch_end"]
    jobs = [scene.submit() for _ in range(3)]
    await asyncio.sleep(0.01)
    scene.finish(jobs[1])
    scene.report("a", 63, started=1)
    assert [each.job.id or -each.batch_end for each in await orders.take()] == [2, 4, -2]


async def test_the_queue_is_bounded_in_tokens_but_not_for_a_resumed_or_a_lone_request(make):
    scene = make(max_queue_tokens=100)
    assert scene.submit(prompt_tokens=500)
    assert not scene.submit()
    assert scene.submit(resumed=True)
    [failure] = await scene.failures()
    assert (failure.code, failure.retry_after_seconds > 0) == (Code.RESOURCE_EXHAUSTED, True)


async def test_in_a_full_queue_a_higher_priority_displaces_the_last_of_the_lowest_without_output(make):
    scene = make(max_queue=4, ageing=10)
    aged, first = scene.submit(priority=-1, age_seconds=100), scene.submit()
    last, streaming = scene.submit(), scene.submit(priority=-2, resumed=True, weights_fingerprint="c")
    assert not scene.submit()
    await scene.failures()
    urgent = scene.submit(priority=1)
    assert list(scene.dispatcher.queue.jobs) == [aged, first, streaming, urgent]
    [failure] = await scene.failures()
    assert (failure.id, failure.reason, failure.retry_after_seconds > 0) == (last.id, "QUEUE_FULL", True)
    assert [bool(scene.submit(priority=1)) for _ in range(2)] == [True, False]


async def test_a_long_request_displaces_several_or_else_none(make):
    scene = make(max_queue_tokens=40)
    kept = [scene.submit(priority=1), scene.submit()]
    dropped = [scene.submit(), scene.submit()]
    assert not scene.submit(priority=1, prompt_tokens=31)
    assert list(scene.dispatcher.queue.jobs) == kept + dropped
    long = scene.submit(priority=1, prompt_tokens=20)
    assert list(scene.dispatcher.queue.jobs) == [*kept, long]


async def test_low_priority_ages_past_later_arrivals_but_never_preempts(make):
    await (scene := make(ageing=10)).join("a", slots=2)
    scene.report("a", 1)
    running = scene.submit()
    young, old = scene.submit(), scene.submit(priority=-1, age_seconds=11)
    assert (scene.dispatcher.queue.by_rank.first(), old.worker_id, young.worker_id) == (old, None, None)
    assert scene.submit(priority=-1, age_seconds=9).rank > young.rank
    scene.finish(running)
    assert old.worker_id == "a"


@pytest.mark.parametrize("wait", ["queued_at", "displaced_at"])
async def test_a_request_that_has_waited_long_is_not_preempted_again(make, wait):
    await (scene := make(ageing=10)).join("a", slots=2)
    scene.report("a", 1)
    first = scene.submit(priority=int(wait == "queued_at"))
    second = scene.submit(priority=int(wait == "displaced_at"))
    low, high = (second, first) if wait == "queued_at" else (first, second)
    setattr(low, wait, getattr(low, wait) - 11)
    scene.finish(high)
    assert low.worker_id == "a"
    assert (scene.submit(priority=1).worker_id, scene.submit(priority=2).worker_id) == (None, "a")


async def test_a_resumed_request_stays_with_its_weights(make):
    await (scene := make()).join("new", "old")
    scene.fleet.workers["old"].target_weights = WeightsRef("", "f0", "")
    assert {scene.submit(resumed=True, weights_fingerprint="f0").worker_id for _ in range(5)} == {"old"}


async def test_an_isolated_request_gets_the_emptiest_worker_to_itself_until_it_has_made_a_token(make):
    await (scene := make()).join("a", "b")
    jobs = [scene.submit() for _ in range(3)]
    [(fuller, _), (emptier, _)] = Counter(each.worker_id for each in jobs).most_common()
    isolated = scene.submit(alone=True, resumed=True)
    assert list(scene.fleet.workers[emptier].channel.jobs.values()) == [isolated]
    assert {scene.submit().worker_id for _ in range(5)} == {fuller}
    scene.dispatcher.end_isolation(isolated.id)
    assert scene.submit().worker_id == emptier


async def test_a_request_that_only_a_large_worker_can_hold_waits_for_one_and_blocks_nobody(make):
    scene = make(worker_wait=0.01)
    await scene.join("small", context=100)
    await scene.join("large", slots=1)
    running, waiting = scene.submit(max_tokens=1000), scene.submit(max_tokens=1000)
    assert (running.worker_id, waiting.worker_id, scene.submit().worker_id) == ("large", None, "small")
    scene.fleet.remove(scene.fleet.workers["large"])
    resumed = scene.submit(id=running.id, max_tokens=1000, resumed=True)
    assert (await scene.failures(), scene.submit().worker_id) == ([], "small")
    await scene.join("again", slots=1)
    assert {resumed.worker_id, waiting.worker_id} == {"again", None}

    scene.fleet.remove(scene.fleet.workers["again"])
    while not (failures := await scene.failures()):
        pass
    assert (failures[0].code, "that can hold 1,010 tokens" in failures[0].message) == (Code.UNAVAILABLE, True)


async def test_a_request_that_has_aged_to_the_front_holds_up_no_preemption(make):
    await (scene := make(ageing=10)).join("a", slots=2)
    scene.report("a", 1)
    scene.submit()
    assert (scene.submit(age_seconds=400).worker_id, scene.submit(priority=5).worker_id) == (None, "a")


async def test_after_a_restart_another_model_cannot_take_the_cluster_before_its_own_workers_are_back(
    make, tmp_path
):
    with closing(StateFile(tmp_path)) as file:
        desired = replace(INITIAL_STATE, checkpoint="c", weights=WeightsRef("/new", "f", "v3"))
        file.write(saved := ClusterState(pools=(PoolState("m", NamedBy.TOKENIZER, desired),)))
    scene = make()
    with pytest.raises(SetupError, match="not the one that the others started from"):
        await scene.join("other model", checkpoint="x")
    await scene.join("own")
    assert scene.file.read() == saved


async def test_what_can_never_run_fails_when_the_first_worker_comes_and_blocks_nothing(make):
    scene = make()
    scene.submit(prompt_tokens=4000, max_tokens=97)
    scene.submit(seconds_left=0)
    kept = scene.submit()
    await scene.join("a")
    assert [each.code for each in await scene.failures()] == [Code.INVALID_ARGUMENT, Code.DEADLINE_EXCEEDED]
    assert list(scene.dispatcher.jobs.values()) == [kept]


async def test_a_tokenizer_with_another_vocabulary_gets_no_worker(make):
    await (scene := make()).join("a", vocabulary="other")
    assert not scene.submit()
    assert "different vocabularies" in (await scene.failures())[0].message


async def test_the_wait_for_a_worker_does_not_run_during_a_pause(make):
    scene = make(worker_wait=0)
    scene.dispatcher.paused = True
    job = scene.submit()
    await asyncio.sleep(0.01)
    assert list(scene.dispatcher.queue.jobs) == [job]
    scene.dispatcher.paused = False
    scene.dispatcher.dispatch()
    assert [each.reason for each in await scene.failures()] == ["NO_WORKER"]
