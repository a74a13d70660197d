"""How workers and tokenizers find their pools, and what the tokenizers are told to serve."""

import asyncio
import itertools

import pytest

from shoal.common.errors import Code
from shoal.scheduler.pools import assignment
from shoal.v1.inference_pb2 import MODEL_KIND_EMBEDDER
from tests.scheduler.several_models import on_a_site, settle

FORMAT_1 = {
    "format": 1,
    "checkpoint": "a",
    "weights": {"source": "/trained", "fingerprint": "t", "version": "step-7"},
    "paused": False,
    "released": False,
    "limits": {},
}


@pytest.mark.parametrize("tokenizer_first", [True, False])
@on_a_site
async def test_one_model_is_one_pool_however_it_is_spelt(site, tokenizer_first):
    early = await site.tokenizer("org/a") if tokenizer_first else None
    workers = [await site.worker(spelling, checkpoint="a") for spelling in ("/a", "./a")]
    assert list(await site.pools()) == ["org/a" if tokenizer_first else "/a"]
    first, second = early or await site.tokenizer("org/a"), await site.tokenizer("/mnt/a")
    assert (list(await site.pools()), workers[0].pool) == (["org/a"], workers[1].pool)
    assert (first.names, second.names) == ({"org/a": "org/a"}, {"/mnt/a": "/mnt/a"})
    job = second.submit("/mnt/a")

    await first.stop()
    assert (list(await site.pools()), second.finish(job) is not None) == (["/mnt/a"], True)
    assert "check --model and --revision, or give it a --pool" in (await site.worker("b")).refusal


@on_a_site
async def test_an_empty_cluster_of_one_model_adopts_another_and_forgets_the_first_ones_adapters(site):
    tokenizer, worker = await site.tokenizer("a"), await site.worker("a")
    site.adapters["/sql"] = "f"
    await site.ok("LoadAdapter", source="/sql", name="sql")
    await worker.stop()
    other = await site.worker("b")
    assert other.refusal
    await asyncio.sleep(5)
    assert (other.pool.name, tokenizer.adapters) == ("a", {})
    assert tokenizer.catalog.pools[0].source.model == "/models/b"


@pytest.mark.parametrize("order", list(itertools.permutations("abt")), ids="".join)
@pytest.mark.parametrize("checkpoints", ["ab", "aa"])
@on_a_site
async def test_services_of_two_models_may_start_in_any_order(site, order, checkpoints):
    started, checkpoint_of = {}, dict(zip("ab", checkpoints, strict=True))
    for each in order:
        starting = (
            site.tokenizer("a", b="two") if each == "t" else site.worker(each, checkpoint=checkpoint_of[each])
        )
        started[each] = await starting
    for _ in range(2):
        assert [started[each].pool.name for each in "ab"] == list(await site.pools()) == ["a", "b"]
        assert list(started["t"].names.items()) == [("a", "a"), ("two", "b")]
        site.restart()
        await settle()


@on_a_site
async def test_a_worker_joins_by_its_pool_flag_then_its_model_flag_then_its_checkpoint(site):
    tokenizer = await site.tokenizer("a", "b")
    variant = await site.worker("a", pool="int8")
    by_name, by_checkpoint = await site.worker("a"), await site.worker("/elsewhere", checkpoint="a")
    assert [each.pool.name for each in (variant, by_name, by_checkpoint)] == ["int8", "a", "a"]
    assert list(tokenizer.names) == ["a", "b", "int8"]
    assert tokenizer.catalog.pools[2].source.model == "/models/a"

    stranger = await site.worker("c")
    assert "give this worker a --pool. The pools are a, b, int8" in stranger.refusal
    assert "--worker-id" in (await site.worker("b", name=variant.name)).refusal
    assert "printable" in (await site.worker("b", pool="two\nlines")).refusal
    await site.tokenizer("c")
    assert (stranger.pool.name, list(tokenizer.names)) == ("c", ["a", "b", "c", "int8"])


@on_a_site
async def test_a_pool_flag_that_comes_first_is_not_taken_for_the_tokenizers_model(site):
    beside = await site.worker("b", pool="v2")
    tokenizer, worker = await site.tokenizer("a"), await site.worker("a")
    assert (beside.pool.name, worker.pool.name, list(tokenizer.names)) == ("v2", "a", ["a", "v2"])


@pytest.mark.parametrize("worker_first", [True, False])
@on_a_site
async def test_a_cluster_of_format_1_that_grows_a_second_model_keeps_its_weights(site, worker_first):
    site.saved = FORMAT_1
    site.restart()
    first = await site.worker("a") if worker_first else None
    await site.tokenizer("a", "b")
    first, second = first or await site.worker("a"), await site.worker("b")
    assert (first.desired.weights.version, second.desired.weights.version) == ("step-7", "b")
    assert [each["name"] for each in site.saved["pools"]] == ["a", "b"]


@pytest.mark.parametrize("models", ["ab", "b"])
@on_a_site
async def test_a_worker_that_comes_before_any_tokenizer_costs_the_first_model_no_adapter(site, models):
    site.adapters["/sql"] = "f"
    earlier = await site.tokenizer("a"), await site.worker("a")
    await site.ok("LoadAdapter", source="/sql", name="sql")
    for each in earlier:
        await each.stop()
    worker = await site.worker("b")
    await asyncio.sleep(60)
    assert "start a tokenizer" in worker.refusal
    tokenizer = await site.tokenizer(*models)
    assert (worker.pool.name, tokenizer.adapters) == ("b", {"sql": "f"} if "a" in models else {})


@on_a_site
async def test_pools_that_nobody_uses_keep_their_state_unseen(site):
    tokenizer, a, b = await site.tokenizer("a", "b"), await site.worker("a"), await site.worker("b")
    await site.ok("UpdateWeights", "a", source="trained")
    for each in (tokenizer, a, b):
        await each.stop()
    site.restart()
    other, tokenizer = await site.worker("c"), await site.tokenizer("c")
    assert (list(await site.pools()), tokenizer.names, other.pool.name) == (["c"], {"c": "c"}, "c")
    await site.ok("UpdateWeights", source="other")
    assert (await site.worker("a")).desired.weights.version == "trained"


@on_a_site
async def test_pools_are_limited(site, monkeypatch):
    monkeypatch.setattr(assignment, "MAX_POOLS", 2)
    await site.tokenizer("a", "b")
    assert "has 2 pools already" in (await site.worker("c", pool="c")).refusal


@on_a_site
async def test_a_full_disk_keeps_no_tokenizer_from_serving(site):
    await site.worker("a")
    site.disk_is_full = True
    assert list((await site.tokenizer("a", "b")).names) == ["a", "b"]


@on_a_site
async def test_a_pool_that_is_empty_and_full_delays_no_other(site):
    site.settings["max_queue"] = 1
    site.restart()
    tokenizer, worker = await site.tokenizer("empty", "b"), await site.worker("b")
    assert [bool(tokenizer.submit("empty")) for _ in range(2)] == [True, False]
    assert tokenizer.submit("b").worker_id == worker.name


@on_a_site
async def test_only_one_tokenizers_jobs_of_inputs_share_an_id_and_an_abort_ends_them_all(site):
    tokenizer, other = await site.tokenizer("chat", "embed"), await site.tokenizer("chat", "embed")
    await site.worker("embed", kind=MODEL_KIND_EMBEDDER)
    inputs = {"request_id": "r", "longest_input": 100, "prompt_tokens": 800, "sequences": 8}
    jobs = [tokenizer.submit("embed", **inputs) for _ in range(3)]
    assert all(each.worker_id for each in jobs)
    assert not other.submit("embed", **inputs)
    assert not tokenizer.submit("chat", request_id="r")
    assert [each.code for each in await tokenizer.notices("chat", "failure")] == [Code.ALREADY_EXISTS]
    [listed] = (await site.call("ListRequests")).requests
    assert (listed.pool, (await site.call("ListRequests", "chat")).requests) == ("embed", [])

    assert site.cluster.abort("r")
    assert await tokenizer.notices("embed", "aborted") == [each.id for each in jobs]
    assert not site.cluster.request_ids.jobs
    assert not tokenizer.submit("embed", **inputs | {"longest_input": 101})
    assert "an input (101 tokens) exceeds the 100" in (await tokenizer.notices("embed", "failure"))[0].message
