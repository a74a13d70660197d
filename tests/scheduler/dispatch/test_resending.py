"""A running request that its tokenizer sends again unasked."""

import asyncio

from shoal.common.moves import Move

AGAIN = {"id": 1, "request_id": "1", "attempt": 2, "resumed": True, "output_tokens": 5, "longest_output": 5}


async def test_a_resent_request_keeps_its_worker_though_that_is_full_and_the_queue_too(make):
    await (scene := make(max_queue=1)).join("a", slots=1)
    scene.submit()
    waiting = scene.submit(priority=0)
    emptied = asyncio.create_task(scene.fleet.workers["a"].channel.empty.wait())  # as an update waits
    await asyncio.sleep(0)

    again = scene.submit(**AGAIN)
    await asyncio.sleep(0)
    assert (again.worker_id, waiting.worker_id, emptied.done()) == ("a", None, False)
    assert (scene.dispatcher.request_ids.jobs["1"], scene.dispatcher.moves.total()) == ([again], 0)
    emptied.cancel()


async def test_a_resent_request_moves_if_it_has_outgrown_its_worker(make):
    await (scene := make()).join("small", context=15)
    scene.submit()
    await scene.join("large")
    assert scene.submit(**AGAIN).worker_id == "large"
    assert scene.dispatcher.moves == {Move.OUTGROWN: 1}
