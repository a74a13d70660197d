"""Control calls in a cluster of several pools."""

import asyncio

import pytest

from shoal.v1 import admin_pb2 as pb
from shoal.v1.inference_pb2 import MODEL_KIND_EMBEDDER
from tests.scheduler.several_models import Refused, on_a_site, settle


async def two_pools(site):
    await site.tokenizer(a="chat", b="b")
    return await site.worker("a", name="wa"), await site.worker("b", name="wb", kind=MODEL_KIND_EMBEDDER)


async def paused(site):
    return [name for name, pool in (await site.pools()).items() if pool.paused]


def asked(response):
    return [each.worker_id for each in response.results]


@on_a_site
async def test_a_call_goes_to_the_pool_that_it_names_or_else_to_all(site):
    await two_pools(site)
    assert (await site.ok("FlushCache")).message == "wa did | wb did"
    assert [asked(await site.ok("FlushCache", each)) for each in ("a", "chat", "b")] == [
        ["wa"],
        ["wa"],
        ["wb"],
    ]
    assert asked(await site.ok("PrepareGrammar", constraint={"regex": "a"})) == ["wa"]
    assert asked(await site.ok("Drain", worker_ids=["wb"])) == ["wb"]
    status = await site.call("GetCluster", "b")
    assert ([each.pool for each in status.workers], status.weights_version) == (["b"], "b")
    assert [each.served_names for each in (await site.pools()).values()] == [["chat"], ["b"]]
    for method, model, fields, refusal in [
        ("Pause", "c", {}, "NOT_FOUND: .* the pools are a, b"),
        ("Drain", "a", {"worker_ids": ["wb"]}, "NOT_FOUND: worker_ids"),
        ("UpdateWeights", "", {"source": "new"}, "INVALID_ARGUMENT: .* one of a, b"),
        ("PrepareGrammar", "b", {"constraint": {"regex": "a"}}, "INVALID_ARGUMENT: .* embedder"),
    ]:
        with pytest.raises(Refused, match=refusal):
            await site.call(method, model, **fields)


@on_a_site
async def test_an_update_is_ambiguous_while_the_other_pools_may_be_coming_back(site):
    tokenizer, _, b = await site.tokenizer("a", "b"), await site.worker("a"), await site.worker("b")
    await tokenizer.stop()
    await b.stop()
    site.restart()
    await settle()
    with pytest.raises(Refused, match="several models"):
        await site.call("UpdateWeights", source="new")


@on_a_site
async def test_an_empty_pool_is_mentioned_and_fails_no_call_for_all(site):
    tokenizer = await site.tokenizer("a", "b")
    tokenizer.submit("b")
    assert not (await site.call("FlushCache")).success
    assert "b: there are no workers; aborted 1" in (await site.ok("AbortRequests", all=True)).message
    await site.worker("a", name="wa")
    assert (await site.ok("FlushCache")).message == "wa did | b: there are no workers"


@on_a_site
async def test_a_stuck_pool_holds_up_only_its_own_part_of_a_call(site):
    a, b = await two_pools(site)
    a.stuck_on = {"check_weights"}
    update, pause = site.start("UpdateWeights", "a", source="new"), site.start("Pause", seconds=5)
    await settle()
    assert (await paused(site), b.desired.paused) == (["b"], True)
    await site.ok("Resume", "b")
    running = (await site.call("ListOperations")).operations[1]
    assert (running.state, asked(running)) == (pb.OPERATION_STATE_RUNNING, ["wb"])

    pause.cancel()  # It has begun, so it runs to its end, though its caller and its deadline are gone.
    await asyncio.sleep(10)
    a.stuck_on = set()
    assert (await update).success
    await settle()
    assert await paused(site) == ["a"]
    assert (await site.call("GetOperation", operation_id=running.operation_id)).success


@on_a_site
async def test_a_pause_and_limits_for_all_hold_for_a_later_pool_until_the_last_is_resumed(site):
    await two_pools(site)
    await site.ok("Configure", batching={"max_running": 3})
    await site.ok("Configure", "a", batching={"max_running": 5})
    await site.ok("Pause")
    await site.ok("ReleaseMemory")
    site.restart()
    assert site.cluster.is_released("v2", "c")
    late = await site.worker("c", pool="v2")
    assert (late.desired.released, late.desired.max_running) == (True, 3)

    await site.ok("Resume", "a")
    assert (site.cluster.is_released("", "a"), site.cluster.is_released("v3", "d")) == (False, True)
    for each in ("b", "v2"):
        await site.ok("Resume", each)
    await site.ok("Pause", "a")
    await site.worker("d", pool="v3")
    assert await paused(site) == ["a"]


@on_a_site
async def test_a_pause_for_all_reaches_a_pool_that_is_unused_for_the_moment(site):
    tokenizer, _, b = await site.tokenizer("a", "b"), await site.worker("a"), await site.worker("b")
    await tokenizer.stop()
    await b.stop()
    await site.ok("Pause")
    assert (await site.worker("b")).desired.paused


@on_a_site
async def test_a_pause_that_is_abandoned_before_its_turn_holds_for_no_later_pool(site):
    worker = await site.worker("a")
    worker.stuck_on = {"flush"}
    flush, pause = site.start("FlushCache"), site.start("Pause")
    await settle()
    pause.cancel()
    await flush
    await site.worker("b", pool="v2")
    assert await paused(site) == []


@on_a_site
async def test_a_call_that_one_pool_would_refuse_changes_none_and_a_late_refusal_is_a_failure(site):
    a, b = await two_pools(site)
    await site.ok("Pause", "a")
    with pytest.raises(Refused, match="FAILED_PRECONDITION: b: ReleaseMemory needs"):
        await site.call("ReleaseMemory")
    assert not a.desired.released

    b.stuck_on = {"flush"}
    flush, response = site.start("FlushCache", "b"), await site.call("ReleaseMemory")
    assert (response.success, a.desired.released, b.desired.released, flush.done()) == (
        False,
        True,
        False,
        True,
    )
    assert response.message.startswith("wa did | b: ReleaseMemory needs a paused cluster")
    assert (await site.call("ListOperations")).operations[-1].message.startswith("b: ReleaseMemory")
