"""Loading and unloading adapters, their lifetime, and the routing of their requests."""

import asyncio
import functools

import pytest

from shoal.common.errors import Code
from shoal.scheduler.control import adapters
from shoal.v1.inference_pb2 import MODEL_KIND_EMBEDDER
from tests.scheduler.several_models import Refused, on_a_site, settle


async def pair(site):
    site.adapters.update({"/sql": "f1", "/law": "f2"})
    return await site.tokenizer("a"), await site.worker("a"), await site.worker("a")


def held(worker):
    return [each.fingerprint for each in worker.desired.adapters]


@on_a_site
async def test_an_adapter_is_served_when_the_call_returns_and_outlasts_updates_and_restarts(site):
    tokenizer, one, two = await pair(site)
    response = await site.ok("LoadAdapter", source="/sql", name="sql")
    assert response.message == "has the adapter sql (f1) | has the adapter sql (f1)"
    assert (tokenizer.adapters, held(one), held(two)) == ({"sql": "f1"}, ["f1"], ["f1"])
    await site.ok("UpdateWeights", source="trained")
    site.restart()
    late = await site.worker("a")
    await asyncio.sleep(1_000)
    assert (tokenizer.adapters, held(one), held(late)) == ({"sql": "f1"}, ["f1"], ["f1"])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"adapters": {}}, "finds no adapter there"),
        ({"adapters": {"/law": "other"}}, "see different files at /law"),
        ({"problems": {"f2": "no space left"}}, "no space left"),
        ({"fetching": {"f2"}}, "still fetching"),
        ({"stuck_on": {"check_adapter"}}, "did not answer"),
        ({"stuck_on": {"become"}}, "did not answer"),
    ],
)
@on_a_site
async def test_a_load_that_one_worker_fails_leaves_the_name_as_it_was(site, fault, cause):
    tokenizer, one, two = await pair(site)
    await site.ok("LoadAdapter", source="/sql", name="sql")
    vars(two).update(fault)
    response = await site.call("LoadAdapter", source="/law", name="sql", timeout=5)
    assert (response.success, cause in response.message) == (False, True)
    assert all(each.message.endswith("nothing changed") for each in response.results)
    await asyncio.sleep(200)
    assert (tokenizer.adapters, held(one)) == ({"sql": "f1"}, ["f1"])


@on_a_site
async def test_requests_flow_while_a_load_waits_for_a_worker_and_a_restart_then_undoes_it(site):
    site.adapters["/sql"] = "f1"
    tokenizer, worker = await site.tokenizer("a"), await site.worker("a")
    worker.stuck_on = {"become"}
    load = site.start("LoadAdapter", source="/sql", name="sql")
    await settle()
    assert (load.done(), tokenizer.submit("a").worker_id) == (False, worker.name)
    site.restart()
    worker.stuck_on = set()
    await asyncio.sleep(200)
    assert (tokenizer.adapters, held(worker)) == ({}, [])


@pytest.mark.parametrize("method", ["LoadAdapter", "UnloadAdapter"])
@on_a_site
async def test_an_adapter_without_a_name_stays_until_a_while_after_its_last_request(site, method):
    tokenizer, worker, _ = await pair(site)
    await site.ok("LoadAdapter", source="/sql", name="sql")
    await asyncio.sleep(1_000)
    await site.ok(method, name="sql", **{"source": "/law"} if method == "LoadAdapter" else {})
    assert tokenizer.adapters == ({"sql": "f2"} if method == "LoadAdapter" else {})
    await asyncio.sleep(100)
    job = tokenizer.submit("a", "f1")
    await asyncio.sleep(1_000)
    site.restart()
    await asyncio.sleep(1_000)
    assert tokenizer.finish(site.cluster.first.dispatcher.jobs[job.id])
    await asyncio.sleep(170)
    assert "f1" in held(worker)
    await asyncio.sleep(20)
    assert "f1" not in held(worker)
    assert not tokenizer.submit("a", "f1")
    assert [each.code for each in await tokenizer.notices("a", "failure")] == [Code.NOT_FOUND]


@on_a_site
async def test_two_names_for_the_same_contents_are_one_adapter_to_a_worker(site):
    tokenizer, worker, _ = await pair(site)
    for name in ("one", "two", "two"):
        await site.ok("LoadAdapter", source="/sql", name=name)
    await site.ok("UnloadAdapter", name="one")
    await asyncio.sleep(1_000)
    assert (tokenizer.adapters, held(worker)) == ({"two": "f1"}, ["f1"])


@on_a_site
async def test_a_tokenizer_that_does_not_follow_is_named(site):
    tokenizer, *_ = await pair(site)
    tokenizer.frozen = True
    response = await site.call("LoadAdapter", source="/sql", name="sql")
    assert not response.success
    assert response.message.endswith("is saved, but the tokenizer at tokenizer did not follow within 30 s")


@on_a_site
async def test_names_are_checked_and_limited(site, monkeypatch):
    site.adapters.update({"/sql": "f1", "/law": "f2"})
    await site.tokenizer("b", "embed", a="chat")
    for model, identity in [("a", {}), ("b", {}), ("embed", {"kind": MODEL_KIND_EMBEDDER})]:
        await site.worker(model, **identity)
    await site.ok("LoadAdapter", "chat", source="/sql", name="sql")
    monkeypatch.setattr(adapters, "MAX_NAMED_ADAPTERS", 1)
    monkeypatch.setattr(adapters, "MAX_ADAPTERS", 2)
    await site.ok("LoadAdapter", "chat", source="/law", name="sql")
    for model, name, refusal in [
        ("", "new", "INVALID_ARGUMENT: .* one of b, a$"),
        ("embed", "new", "INVALID_ARGUMENT: .* embedder"),
        ("sql", "new", "NOT_FOUND: .* an adapter of a"),
        ("b", "sql", "ALREADY_EXISTS: .* an adapter of a"),
        *(("b", name, "ALREADY_EXISTS: .* a model's") for name in ("chat", "a")),
        *(("b", name, "INVALID_ARGUMENT: name") for name in ("", " x", "x\n", "x" * 257)),
        ("a", "new", "RESOURCE_EXHAUSTED: .* unload one"),
        ("a", "sql", "RESOURCE_EXHAUSTED: .* lately replaced"),
    ]:
        with pytest.raises(Refused, match=refusal):
            await site.call("LoadAdapter", model, source="/sql", name=name)
    assert "adapter of a" in (await site.worker("c", pool="sql")).refusal
    late = await site.tokenizer(b="sql")
    assert (late.names["sql"], late.adapters) == ("b", {})
    await site.ok("UnloadAdapter", name="sql")
    with pytest.raises(Refused, match="NOT_FOUND"):
        await site.call("UnloadAdapter", name="sql")


@on_a_site
async def test_a_worker_without_slots_gets_no_adapter_and_fails_a_load(site):
    tokenizer, *_ = await pair(site)
    await site.ok("LoadAdapter", source="/sql", name="sql")
    plain = await site.worker("a", adapter_slots=0)
    assert plain.name not in {tokenizer.submit("a", "f1").worker_id for _ in range(20)}
    assert (held(plain), tokenizer.submit("a").worker_id) == ([], plain.name)
    assert "--adapter-slots" in (await site.call("LoadAdapter", source="/law", name="law")).message


@on_a_site
async def test_an_adapter_that_no_worker_has_blocks_no_other_request_and_fails_once_none_can_get_it(site):
    tokenizer, one, two = await pair(site)
    await site.ok("LoadAdapter", source="/sql", name="sql")
    one.problems, two.fetching = {"f1": "no such folder"}, {"f1"}
    site.restart()
    await settle()
    new, resumed = tokenizer.submit("a", "f1"), tokenizer.submit("a", "f1", resumed=True)
    assert (new.worker_id, resumed.worker_id, bool(tokenizer.submit("a").worker_id)) == (None, None, True)

    two.problems, two.fetching = {"f1": "no space left"}, set()
    await settle()
    [failure] = await tokenizer.notices("a", "failure")
    assert (failure.id, failure.reason) == (new.id, "ADAPTER_UNAVAILABLE")
    assert ("no such folder" in failure.message, "no space left" in failure.message) == (True, True)
    [status] = (await site.pools())["a"].adapters
    assert status.problems == {one.name: "no such folder", two.name: "no space left"}

    two.problems = {}
    await asyncio.sleep(31)
    assert resumed.worker_id == two.name
    await site.ok("Drain", worker_ids=[two.name])
    assert resumed.worker_id == two.name  # No other worker could go on with it.
    waiting = tokenizer.submit("a", "f1")
    await asyncio.sleep(121)
    [failure] = await tokenizer.notices("a", "failure")
    assert (failure.id, "with the adapter F1" in failure.message) == (waiting.id, True)


@on_a_site
async def test_a_worker_that_loses_an_adapter_gets_none_of_its_requests_until_it_has_it_again(site):
    tokenizer, one, two = await pair(site)
    await site.ok("LoadAdapter", source="/sql", name="sql")
    one.report(slotted={"fingerprints": ["f1"]})
    job = tokenizer.submit("a", "f1")
    assert job.worker_id == one.name
    one.problems = two.problems = {"f1": "it has changed"}
    site.in_scheduler(functools.partial(one.report, lost_adapters=one.problems))
    [returned] = await tokenizer.notices("a", "returned")
    assert (returned.id, returned.reason) == (job.id, "adapter_lost")
    await asyncio.sleep(100)
    assert {tokenizer.submit("a", "f1").worker_id for _ in range(20)} == {two.name}

    site.in_scheduler(functools.partial(two.report, lost_adapters=two.problems))
    assert (await tokenizer.notices("a", "returned"), tokenizer.submit("a", "f1")) == ([], None)
    one.problems = {}
    await asyncio.sleep(31)
    assert tokenizer.submit("a", "f1").worker_id == one.name


@on_a_site
async def test_requests_go_where_their_adapter_is_in_a_slot_until_that_worker_is_much_busier(site):
    tokenizer, one, two = await pair(site)
    for name in ("sql", "law"):
        await site.ok("LoadAdapter", source=f"/{name}", name=name)
    one.report(slotted={"fingerprints": ["f2"]})
    two.report(slotted={"fingerprints": ["f1"]})
    routes = {(each, tokenizer.finish(tokenizer.submit("a", each))) for each in ["f1", "f1", "f2", "f2"] * 10}
    assert routes == {("f1", two.name), ("f2", one.name)}
    assert [each.slotted_worker_ids for each in (await site.pools())["a"].adapters] == [
        [one.name],
        [two.name],
    ]
    assert {tokenizer.submit("a", "f1").worker_id for _ in range(30)} == {one.name, two.name}
    assert {each.adapter for each in (await site.call("ListRequests")).requests} == {"F1"}
