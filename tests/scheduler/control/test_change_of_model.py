"""MoveName and RetireModel."""

import asyncio

import pytest

from shoal.v1.inference_pb2 import MODEL_KIND_EMBEDDER
from tests.scheduler.several_models import Refused, on_a_site, settle


async def old_and_new(site):
    return await site.tokenizer(old="chat"), await site.worker("old"), await site.worker("new", pool="v2")


@on_a_site
async def test_a_name_moves_and_the_old_pool_goes_when_its_requests_have_ended(site):
    tokenizer, old, new = await old_and_new(site)
    running = tokenizer.submit("old")
    with pytest.raises(Refused, match=r"FAILED_PRECONDITION: callers still reach old as chat; .*move-name"):
        await site.call("RetireModel", "old")
    await site.ok("MoveName", "v2", name="chat")
    assert list(tokenizer.names.items()) == [("chat", "v2"), ("v2", "v2")]
    assert list(await site.pools()) == ["v2", "old"]

    retiring = site.start("RetireModel", "old")
    await asyncio.sleep(100)
    assert (retiring.done(), [each.name for each in tokenizer.catalog.pools]) == (False, ["old", "v2"])
    assert tokenizer.finish(running) == old.name
    assert (await retiring).success
    for _ in range(2):
        await settle()
        assert ("the pool old is retired" in old.refusal, new.pool.name) == (True, "v2")
        assert ([each.name for each in tokenizer.catalog.pools], list(await site.pools())) == (["v2"], ["v2"])
        site.restart()
    assert "is retired" in (await site.worker("/elsewhere", checkpoint="old")).refusal

    # The tokenizers' flags follow later, and a worker then needs no --pool.
    later, plain = await site.tokenizer(new="chat"), await site.worker("new")
    assert (later.names, later.submit("v2").worker_id is not None) == ({"chat": "v2"}, True)
    assert (plain.pool.name, list(await site.pools())) == ("v2", ["v2"])
    assert [each.catalog.pools[0].listed_as for each in (tokenizer, later)] == ["", "new"]


async def after_a_change(site):
    """The flags have followed: nothing has a --pool any more, and v2 goes by the --model `new`."""
    tokenizer, old, new = await old_and_new(site)
    await site.ok("MoveName", "v2", name="chat")
    await site.ok("RetireModel", "old")
    following = await site.tokenizer(new="chat"), await site.worker("new")
    for each in (tokenizer, old, new):
        await each.stop()
    return following


@on_a_site
async def test_a_second_change_of_model_survives_restarts_of_the_scheduler(site):
    tokenizer, worker = await after_a_change(site)
    await site.ok("UpdateWeights", source="trained")
    await site.worker("third", pool="v3")
    await site.ok("MoveName", "v3", name="chat")
    site.restart()
    await settle()
    assert (list(await site.pools()), worker.desired.weights.version) == (["v3", "v2"], "trained")

    await site.ok("RetireModel", "v2")
    site.restart()
    await settle()
    assert (list(await site.pools()), "the pool v2 is retired" in worker.refusal) == (["v3"], True)
    await site.ok("MoveName", "v2", name="chat")
    site.restart()
    await settle()
    assert (tokenizer.names["chat"], worker.pool.name) == ("v2", "v2")


@on_a_site
async def test_a_moved_name_that_hides_a_later_model_is_reported_with_the_way_out(site, caplog):
    for each in await after_a_change(site):
        await each.stop()
    assert "has been moved" not in caplog.text
    site.restart()
    tokenizer, _ = await site.tokenizer(third="chat"), await site.worker("third")
    assert "`shoal admin move-name chat --model third`" in caplog.text
    await site.ok("MoveName", "third", name="chat")
    assert tokenizer.names["chat"] == "third"


@on_a_site
async def test_a_pools_own_name_can_move_and_a_repeated_retirement_spares_its_new_pool(site):
    tokenizer, _, _ = (
        await site.tokenizer("old"),
        await site.worker("old"),
        await site.worker("new", pool="v2"),
    )
    with pytest.raises(Refused, match="still reach old as old"):
        await site.call("RetireModel", "old")
    await site.ok("MoveName", "v2", name="old")
    await site.ok("RetireModel", "old")
    assert (await site.ok("RetireModel", "old")).message == "old is retired already"
    assert list(tokenizer.names.items()) == [("old", "v2"), ("v2", "v2")]
    await site.ok("Pause", "old")
    with pytest.raises(Refused, match="only model"):
        await site.call("RetireModel", "v2")


@on_a_site
async def test_a_name_moves_only_when_every_tokenizer_has_opened_the_pool(site):
    tokenizer, *_ = await old_and_new(site)
    slow = await site.tokenizer(old="chat")
    slow.problems = {"v2": "no such folder"}
    await settle()
    response = await site.call("MoveName", "v2", name="chat")
    assert (response.success, "cannot open v2: no such folder" in response.message) == (False, True)

    slow.problems, slow.slow_pools = {}, {"v2"}
    await settle()
    assert "more than 5 s" in (await site.call("MoveName", "v2", name="chat", timeout=5)).message
    overtaken = site.start("MoveName", "v2", name="chat")
    await settle()
    await site.ok("MoveName", "old", name="chat")
    slow.slow_pools = set()
    assert "a later call" in (await overtaken).message
    assert tokenizer.names["chat"] == "old"


@on_a_site
async def test_a_move_that_would_break_callers_is_refused(site):
    tokenizer, _, new = await old_and_new(site)
    await site.worker("embed", pool="embed", kind=MODEL_KIND_EMBEDDER)
    await site.worker("odd", pool="odd", vocabulary="other")
    await site.worker("paused", pool="paused")
    await site.ok("Pause", "paused")
    site.adapters["/sql"] = "f"
    await site.ok("LoadAdapter", "old", source="/sql", name="sql")
    await site.ok("Drain", worker_ids=[new.name])
    for model, name, refusal in [
        ("", "chat", "INVALID_ARGUMENT: model"),
        ("v3", "chat", "NOT_FOUND"),
        ("old", "sql", "ALREADY_EXISTS"),
        ("v2", "chat", "no worker that takes requests"),
        ("embed", "chat", "kind generator, and embed of the kind embedder"),
        ("odd", "chat", "another vocabulary"),
        ("paused", "chat", "is paused"),
    ]:
        with pytest.raises(Refused, match=refusal):
            await site.call("MoveName", model, name=name)
    site.disk_is_full = True
    assert (await site.call("MoveName", "old", name="other")).message == "the disk is full; nothing changed"
    site.cluster.first.dispatcher.tokenizers.connect("words", follows_catalog=False)
    with pytest.raises(Refused, match="finish the upgrade"):
        await site.call("MoveName", "old", name="other")
    assert ("other" in tokenizer.names, tokenizer.names["chat"]) == (False, "old")


@on_a_site
async def test_a_name_leaves_a_pool_whose_calls_are_stuck(site):
    _, old, _ = await old_and_new(site)
    old.stuck_on = {"check_weights"}
    update = site.start("UpdateWeights", "old", source="trained")
    await site.ok("MoveName", "v2", name="chat")
    assert not update.done()


@pytest.mark.parametrize("seconds", [0, 0.3, 1, 2.2, 2.6, 3, 12])
@on_a_site
async def test_a_retirement_breaks_no_stream_whenever_the_scheduler_restarts(site, seconds):
    tokenizer, old, _ = await old_and_new(site)
    await site.ok("MoveName", "v2", name="chat")
    retiring = site.start("RetireModel", "old")
    await asyncio.sleep(min(seconds, 2.2) + 0.001)
    job = tokenizer.submit("old")  # A tokenizer bound it to the pool before the name moved.
    await asyncio.sleep(max(0, seconds - 2.2))
    site.restart()
    await asyncio.sleep(100)
    assert retiring.cancelled()
    assert tokenizer.finish(site.cluster.pools["old"].dispatcher.jobs[job.id]) == old.name
    await asyncio.sleep(5)
    assert ("retired" in old.refusal, [each["name"] for each in site.saved["retired"]]) == (True, ["old"])


@on_a_site
async def test_a_retirement_that_outlasts_its_call_says_why_and_ends_by_itself(site):
    tokenizer, *_ = await old_and_new(site)
    job = tokenizer.submit("old")
    await site.ok("MoveName", "v2", name="chat")
    await site.ok("Pause", "old")
    response = await site.call("RetireModel", "old", timeout=10)
    assert (response.success, "1 request(s), which cannot end while" in response.message) == (False, True)
    with pytest.raises(Refused, match="old is being retired"):
        await site.call("LoadAdapter", "old", source="/sql", name="sql")
    await site.ok("Resume", "old")
    site.disk_is_full = True
    tokenizer.finish(job)
    await asyncio.sleep(20)
    site.disk_is_full = False
    await asyncio.sleep(20)
    assert list(await site.pools()) == ["v2"]


@on_a_site
async def test_moving_a_name_to_a_retired_pool_brings_it_back_if_its_workers_are_there(site):
    tokenizer, old, new = await old_and_new(site)
    await site.ok("UpdateWeights", "old", source="trained")
    await site.ok("MoveName", "v2", name="chat")
    await site.ok("RetireModel", "old")
    await site.ok("MoveName", "old", name="chat")
    assert (tokenizer.names["chat"], old.desired.weights.version) == ("old", "old")

    await new.stop()
    await site.ok("RetireModel", "v2")
    with pytest.raises(Refused, match="no worker"):
        await site.call("MoveName", "v2", name="chat")
    await asyncio.sleep(10)
    assert (tokenizer.names, "retired" in (await site.worker("new", pool="v2")).refusal) == (
        {"chat": "old"},
        True,
    )
    assert (await site.worker("newer", pool="v2")).pool.name == "v2"  # Another model may have the name.


@on_a_site
async def test_a_pool_without_workers_takes_its_names_with_it(site):
    tokenizer, _, new = await old_and_new(site)
    await site.ok("MoveName", "v2", name="beta")
    await new.stop()
    assert "beta" in tokenizer.names
    await site.ok("RetireModel", "beta")
    assert (tokenizer.names, site.saved["moved_names"]) == ({"chat": "old"}, {})
