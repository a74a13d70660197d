"""ListRequests' pages, with no sockets."""

import asyncio
from contextlib import closing
from functools import partial

import pytest

from shoal.common.errors import Code, RequestError
from shoal.common.moves import Move
from shoal.scheduler.control import request_listing
from shoal.scheduler.control.request_listing import RequestListing
from shoal.scheduler.dispatch import recalls
from shoal.v1 import admin_pb2 as pb
from shoal.v1.cluster_pb2 import Census, Report
from tests.scheduler.scene import Scene


@pytest.fixture
async def scene(tmp_path):
    scene = Scene(tmp_path)
    scene.page = partial(RequestListing().page, [scene.dispatcher])
    with closing(scene.file):
        yield scene


def ids(page):
    return [each.request_id for each in page.requests]


async def test_each_request_has_its_state_its_worker_and_its_tokens_so_far(scene):
    await scene.join("w", slots=3)
    worker = scene.fleet.workers["w"]
    running = scene.submit(age_seconds=40, priority=2)
    scene.submit(age_seconds=30, attempt=2, output_tokens=4, finished_tokens=3)
    moving = scene.submit(age_seconds=20)
    scene.submit(age_seconds=10)
    recalls.recall(worker, Move.DRAIN, [moving])
    jobs = [
        {"id": 1, "state": pb.REQUEST_STATE_RUNNING, "output_tokens": 9},
        {"id": 2, "attempt": 1, "state": pb.REQUEST_STATE_RUNNING},  # of an earlier attempt
    ]
    worker.channel.report(Report(census=Census(jobs=jobs)))
    listed = (await scene.page(0, "")).requests
    assert [(each.state, each.worker_id, each.output_tokens, each.priority) for each in listed] == [
        (pb.REQUEST_STATE_RUNNING, "w", 9, 2),
        (pb.REQUEST_STATE_STARTING, "w", 7, 0),
        (pb.REQUEST_STATE_MOVING, "", 0, 0),
        (pb.REQUEST_STATE_QUEUED, "", 0, 0),
    ]
    assert listed[0].age_seconds >= 40
    assert int(listed[0].trace_id, 16) == running.span.get_span_context().trace_id


async def test_a_request_is_on_one_page_while_others_come_go_and_move(scene, monkeypatch):
    monkeypatch.setattr(request_listing, "JOBS_AT_A_TIME", 2)
    jobs = {age: scene.submit(request_id=f"r{age}", age_seconds=age) for age in (30, 60, 10, 50, 20, 40)}
    first = await scene.page(2, "")
    assert ids(first) == ["r60", "r50"]

    scene.finish(jobs[60])
    scene.finish(jobs[30])
    scene.submit(request_id="late")
    # These two are sent again, and their arrivals are reckoned to lie on the other side of the page's end.
    scene.submit(id=jobs[50].id, request_id="r50", age_seconds=35, resumed=True)
    scene.submit(id=jobs[40].id, request_id="r40", age_seconds=55, resumed=True)
    second = await scene.page(2, first.next_page_token)
    last = await scene.page(2, second.next_page_token)
    assert (ids(second), ids(last), last.next_page_token) == (["r40", "r20"], ["r10"], "")


async def test_a_long_list_lets_the_loop_run_and_long_ids_make_shorter_pages(scene, monkeypatch):
    monkeypatch.setattr(request_listing, "JOBS_AT_A_TIME", 10)
    monkeypatch.setattr(request_listing, "MAX_PAGE_BYTES", 2_500)
    names = [scene.submit(request_id=f"{number:01000}").proto.request_id for number in range(50)]
    listing, turns = asyncio.create_task(scene.page(50, "")), 0
    while not listing.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns > 5
    assert ids(listing.result()) == names[:3]
    assert ids(await scene.page(1, listing.result().next_page_token)) == names[3:4]


async def test_a_bad_token_or_size_is_refused_by_name(scene):
    scene.submit(), scene.submit()
    token = (await scene.page(1, "")).next_page_token
    before_a_restart = (await RequestListing().page([scene.dispatcher], 1, "")).next_page_token
    for size, bad in [
        (1, "é"),
        (1, token[1:]),
        (1, token[:-1]),
        (1, before_a_restart),
        (-1, ""),
        (1_001, ""),
    ]:
        with pytest.raises(RequestError, match="page_token" if bad else "page_size") as refusal:
            await scene.page(size, bad)
        assert refusal.value.code is Code.INVALID_ARGUMENT


async def test_the_jobs_of_one_embedding_are_listed_once_though_they_come_and_go(scene):
    first, _ = (scene.submit(request_id="embed", longest_input=5, age_seconds=age) for age in (30, 10))
    scene.submit(request_id="other", age_seconds=20)
    page = await scene.page(1, "")
    scene.finish(first)
    assert (ids(page), ids(await scene.page(9, page.next_page_token))) == (["embed"], ["other"])
    assert ids(await scene.page(9, "")) == ["embed", "other"]
